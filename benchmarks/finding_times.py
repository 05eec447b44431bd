"""How long a campaign takes to find each planted fault from a cold start, and how far it shrinks the case.

python benchmarks/finding_times.py [--device cuda] [--seed N] [FAULT ...]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from moecheck.fuzz.faults import FAULTS


def campaign(name: str, device: str, seed: int) -> tuple[float | None, dict | None]:
    """The seconds from starting the command to its first failure, and the finding."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-u", "-m", "moecheck", "fuzz", "--target", f"moecheck.fuzz.faults.targets:{name}"]
        command += ["--max-time", "60s", "--max-findings", "1", "--device", device, "--seed", str(seed), "--out", out]
        start, seconds = time.monotonic(), None
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if seconds is None and "shrinking:" in line:
                    seconds = time.monotonic() - start
        findings = [json.loads(path.read_text()) for path in Path(out).glob("failures/*.json")]
    return seconds, min(findings, key=lambda each: each["case"]["tokens"], default=None)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("faults", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    wanted = ("", "cpu") if options.device == "cpu" else ("cuda", "large")
    names = options.faults or [name for name, fault in FAULTS.items() if fault.needs in wanted]
    times, small = [], 0
    for number, name in enumerate(names):
        seconds, finding = campaign(name, options.device, options.seed + number)
        times.append(float("inf") if seconds is None else seconds)
        case = finding["case"] if finding else {"tokens": "-", "experts": "-"}
        small += bool(finding) and case["tokens"] <= 4 and case["experts"] <= 4
        cause = finding["signature"] if finding else "NOT FOUND"
        print(f"{name:<32}{times[-1]:6.1f} s  T={case['tokens']:<7}E={case['experts']:<5}{cause}", flush=True)
    found = sum(seconds <= 60 for seconds in times)
    print(f"{found} of {len(names)} within 60 s; median {statistics.median(times):.1f} s, most {max(times):.1f} s")
    print(f"{small} shrank to at most 4 tokens and 4 experts")


if __name__ == "__main__":
    main()
