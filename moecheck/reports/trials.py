"""Trying planted faults against tolerances, in a process that imports torch while the report reads its run."""

import gc
import json
import os
import subprocess
import sys
from dataclasses import replace
from typing import Any, Self

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.system.spawning import module_command

# The model of a kernel gathers a weight for each pair, so T·k·H·I is its cost.
_TRIAL_PRODUCTS, _TRIAL_WIDTH = 2**18, 160

Cases = list[tuple[Case, float | None]]  # each with the rms of its outputs in the run


class Trials:
    """Use it in a `with` block."""

    def __enter__(self) -> Self:
        pipe, environment = subprocess.PIPE, os.environ | {"OMP_NUM_THREADS": "1"}
        self._process = subprocess.Popen(module_command(__name__), stdin=pipe, stdout=pipe, env=environment, text=True)
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()

    def missed(self, cases: Cases, tolerances: list[tuple[float, float]]) -> list[dict[str, Any]]:
        """For each `(atol, rtol)`, the faults that were tried and those that it lets through."""
        assert self._process.stdin
        assert self._process.stdout
        request = {"cases": [(_cut_down(case).to_dict(), size) for case, size in cases], "tolerances": tolerances}
        try:
            self._process.stdin.write(json.dumps(request) + "\n")
            self._process.stdin.flush()
            return json.loads(self._process.stdout.readline())
        except (BrokenPipeError, ValueError):
            raise InputError("the planted faults could not be tried; --no-planted leaves them out") from None


def _cut_down(case: Case) -> Case:
    """Small enough for a CPU, with the same tails in tiles of 32, and with the plain formula on generated values."""
    H, I = (_narrowed(size, case.size_step(1)) for size in (case.hidden, case.intermediate // case.tp))
    k = min(case.top_k, 8)
    experts, ranks = min(case.experts, max(8, 2 * k)), tuple(min(rank, 80) for rank in case.ranks[:6])
    kept = (
        "dtype",
        "weight_format",
        "activation",
        "bias",
        "assignment",
        "routing",
        "values",
        "fp8_activations",
        "group_size",
        "zero_points",
        "activation_parameters",
        "input_quantization",
        "seed",
    )
    small = Case(1, H, I, experts, k, ranks=ranks, **{name: getattr(case, name) for name in kept})
    return replace(
        small,
        tokens=min(case.tokens, 64, max(len(ranks) + 1, _TRIAL_PRODUCTS // (k * H * I))),
        disabled=tuple(slot for slot in case.disabled if slot < len(ranks)),
        local_experts=tuple(range(experts // 2, experts)) if case.has_expert_map else None,
    )


def _narrowed(size: int, step: int) -> int:
    narrow = size if size <= _TRIAL_WIDTH else _TRIAL_WIDTH - -size % 128
    return max(step, narrow - narrow % step)


def _serve() -> None:
    gc.disable()  # this process is short-lived
    from moecheck.fuzz.faults.missed import Trial, missed
    from moecheck.inputs.generate import generate

    for request in map(json.loads, sys.stdin):
        trials = [Trial(generate(Case.from_dict(case), "cpu"), size) for case, size in request["cases"]]
        sys.stdout.write(json.dumps([missed(trials, *pair) for pair in request["tolerances"]]) + "\n")


if __name__ == "__main__":
    _serve()
