"""False alarms on quantized weights and inputs, and on the activations with parameters.

python benchmarks/quantized_alarms.py [--cases N] [--seed S] [--rule NAME]

Each case is a campaign's, and a third have an I of at most 8, or of one block. Five correct kernels answer it: four
models that quantize in different arithmetic, and stock PyTorch. Marginal alarms count.
"""

import argparse
import functools
from collections import Counter
from dataclasses import replace

import torch

from moecheck import Case, InputError, Supports
from moecheck.core.input_quantization import RULES
from moecheck.core.pins import Pins
from moecheck.fuzz.faults.catalog import as_target
from moecheck.fuzz.faults.quantizers import QUANTIZERS
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import case_of_scale
from moecheck.harness.run_case import prepare_check, try_case
from moecheck.targets.stock import LINEAR

KERNELS = {name: as_target(layer) for name, layer in QUANTIZERS.items()}
KERNELS["stock-linear"] = LINEAR


@functools.cache
def space(rule: str) -> Space:
    pins = Pins.of(input_quantization=rule) if rule in RULES else Pins.of(weight_format=rule)
    return Space(Supports.everything(), pins)


def draw(seed: int, kinds: list[str]) -> Case:
    own = space(kinds[seed % len(kinds)])
    case = replace(case_of_scale(own, "small" if seed % 5 == 0 else "tiny", seed), past_limit=False)
    try:
        return own.aligned(case, {"intermediate": 1 + seed // 3 % 8}) if seed % 3 == 0 else case
    except InputError:
        return case


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rule", action="append", help="only this input rule; repeatable")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    kinds = options.rule or [*RULES, "int4", "int8", "nf4", "fnuz-block"]
    counts: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.cases):
        case = draw(seed, kinds)
        make_check = functools.cache(functools.partial(prepare_check, device=options.device, detail="status"))
        for name, target in KERNELS.items():
            result = try_case(case, target, make_check)
            status = "marginal" if result.code == "marginal" else result.status
            counts[status] += 1
            if status not in ("pass", "skip", "inconclusive"):
                print(seed, name, status, result.budget_used, case, result.reason[:200], sep=" | ", flush=True)
    print(dict(counts))


if __name__ == "__main__":
    main()
