"""How long one case takes to build, run and judge once its kernels are compiled, at ten times the tokens each.

python benchmarks/checking_time.py [PRESET [TARGET [TOKENS ...]]]
"""

import statistics
import sys
from dataclasses import replace

from moecheck.harness.loading import load_target
from moecheck.harness.run_case import run_case
from moecheck.inputs.presets import require_preset
from moecheck.system.device import describe_device, pick_device


def main(model: str = "gpt-oss-120b", target_name: str = "optimized", *tokens: str) -> None:
    device, target, before = pick_device(), load_target(target_name), None
    print(f"{target_name} on {model} with six adapters of rank 16, {describe_device(device)}: the median of three")
    for count in map(int, tokens or (102, 1024, 10240)):
        case = require_preset(model).case(count, ranks=(16,) * 6)
        if before is None:
            run_case(case, target, device)
        results = [run_case(replace(case, seed=seed), target, device) for seed in range(3)]
        seconds = statistics.median(each.seconds for each in results)
        growth = f", {seconds / before:.1f}× the last" if before else ""
        print(f"{count:>6} tokens: {seconds:.2f} s{growth};", *{each.status for each in results})
        before = seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
