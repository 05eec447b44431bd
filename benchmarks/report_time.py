"""How long a report of 100,000 cases takes, and how large it is. They are a real run's, repeated under new seeds.

python benchmarks/report_time.py RUN
"""

import itertools
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moecheck.records.run_folder import read_description, write_json

CASES = 100_000


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run = shutil.copytree(sys.argv[1], Path(scratch, "run"))
        lines = [json.loads(line) for line in (run / "results.jsonl").read_text().splitlines()]
        with (run / "results.jsonl").open("a") as file:
            for n, line in zip(range(len(lines), CASES), itertools.cycle(lines)):
                file.write(json.dumps(line | {"id": f"{n:010x}", "case": line["case"] | {"seed": n}}) + "\n")
        write_json(run / "run.json", read_description(run) | {"cases": CASES})
        for options in ([], ["--no-planted"], ["--baseline", run]):
            start = time.perf_counter()
            command = [sys.executable, "-m", "moecheck", "report", run, "--out", scratch, *options]
            subprocess.run(command, check=True, capture_output=True)
            sizes = ", ".join(f"{path.name} {path.stat().st_size:,}" for path in sorted(Path(scratch).glob("*.*")))
            print(f"{' '.join(options[:1]):<14}{time.perf_counter() - start:5.1f} s   bytes: {sizes}")


if __name__ == "__main__":
    main()
