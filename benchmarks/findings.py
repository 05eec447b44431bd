"""How many findings a campaign makes of one planted fault, and whether it names a true cause.

python benchmarks/findings.py [FAULT …]

By default the faults of unseen.py, which were written after the grouping and the diagnosis. Each gets a minute.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moecheck.fuzz.faults import FAULTS


def findings_of(name: str, seed: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "moecheck", "fuzz", "--target", f"moecheck.fuzz.faults.targets:{name}"]
        command += ["--device", "cpu", "--workers", "1", "--max-time", "60s", "--seed", str(seed), "--out", folder]
        subprocess.run(command, capture_output=True, check=False, env=os.environ | {"OMP_NUM_THREADS": "1"})
        return [json.loads(path.read_text()) for path in Path(folder).glob("failures/*.json")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    names = options.faults or [name for name, fault in FAULTS.items() if fault.layer.__module__.endswith("unseen")]
    found = total = named = false = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        for name, findings in zip(names, pool.map(lambda name: findings_of(name, options.seed), names), strict=True):
            print(f"{name}: {len(findings)}", flush=True)
            found += bool(findings)
            for finding in findings:
                cause = finding["signature"]
                is_false = bool(cause) and cause not in FAULTS[name].causes
                total, named, false = total + 1, named + bool(cause), false + is_false
                print(f"  ×{finding['cases']} {finding['condition']}; cause: {cause or 'none'}{' (FALSE)' * is_false}")
                print(f"    {finding['explanation']}", flush=True)
    print(f"{found} of {len(names)} faults found, in {total} findings. {named} name a cause, {false} a false one.")


main()
