"""Measured peaks beside estimates, for a finished campaign.

python benchmarks/memory_estimates.py RUN
"""

import statistics
import sys
from pathlib import Path

from moecheck.records.run_folder import read_results
from moecheck.system.host import format_bytes


def main() -> None:
    results = [each for each in read_results(Path(sys.argv[1])) if each.peak_bytes and each.estimate_bytes]
    print(f"{len(results)} cases measured; the largest took {format_bytes(max(each.peak_bytes for each in results))}")
    large = [each for each in results if max(each.peak_bytes, each.estimate_bytes) > 10**8 and each.is_judged]
    ratios = sorted((each.estimate_bytes / each.peak_bytes, str(each.case)) for each in large)
    if ratios:
        within = sum(1 / 1.5 <= ratio <= 1.5 for ratio, _ in ratios)
        median = statistics.median(ratio for ratio, _ in ratios)
        print(f"{len(large)} over 100 MB; the estimate is within 1.5× for {within}, with a median of {median:.2f}×")
        for ratio, case in ratios[:3] + ratios[-3:]:
            print(f"{ratio:6.2f}×  {case}")


if __name__ == "__main__":
    main()
