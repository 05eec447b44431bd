"""Random cases for measuring the oracle. A seed names one case, whatever the versions of Python and numpy."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from moecheck.core.case import Case
from moecheck.core.formats.fp8 import FP8_FORMATS
from moecheck.core.supports import DEFAULT_ACTIVATIONS

_T = TypeVar("_T")

ORDINARY = "ordinary"
HOSTILE = (
    "tiny",
    "rank 1",
    "outliers",
    "loud token",
    "underflow",
    "constant",
    "positive",
    "long float32",
    "top-16",
    "cancelling",
)
FAMILIES = (*[ORDINARY] * 5, *HOSTILE)  # in the shares that a search for false alarms gives them


class _Draws:
    def __init__(self, seed: int) -> None:
        self._state = np.random.RandomState(seed % 2**32)  # numpy keeps this stream frozen

    def between(self, low: int, high: int) -> int:
        return int(self._state.randint(low, high + 1))

    def chance(self, share: float) -> bool:
        return bool(self._state.uniform() < share)

    def among(self, *choices: _T) -> _T:
        return choices[self.between(0, len(choices) - 1)]


def random_case(seed: int, family: str = ORDINARY) -> Case:
    draw = _Draws(seed)
    case = _ordinary(draw, seed)
    return (
        case
        if family == ORDINARY
        else _hostile(draw, replace(case, weight_format="plain", fp8_activations=False), family)
    )


def _ordinary(draw: _Draws, seed: int) -> Case:
    weight_format = draw.among(*["plain"] * 6, *["mxfp4"] * 3, draw.among(*FP8_FORMATS))
    step = 32 if weight_format == "mxfp4" or draw.chance(0.5) else 1
    experts = draw.among(2, 4, 5, 8)
    ranks = tuple(draw.among(2, 4, 8, 16, 16, 32, 72) for _ in range(draw.among(0, 1, 2, 2, 3, 4)))
    first = draw.between(0, experts - 1)
    return Case(
        tokens=draw.among(1, 2, 4, 7, 12, 16, 24, 40),
        hidden=draw.between(32 // step, 192 // step) * step,
        intermediate=draw.between(32 // step, 160 // step) * step,
        experts=experts,
        top_k=min(experts, draw.among(1, 2, 2, 3, 4)),
        dtype=draw.among("bfloat16", "bfloat16", "bfloat16", "float16", "float16", "float32"),
        weight_format=weight_format,
        activation=draw.among("silu", *DEFAULT_ACTIVATIONS),
        bias=draw.chance(0.4),
        ranks=ranks,
        disabled=tuple(slot for slot in range(1, len(ranks)) if draw.chance(0.2)),
        routing=draw.among("uniform", "skewed"),
        local_experts=tuple(range(first, draw.between(first + 1, experts))) if draw.chance(0.2) else None,
        seed=seed,
        fp8_activations=weight_format in FP8_FORMATS and draw.chance(0.5),
        indices=draw.among("int32", "int32", "int64", "strided"),
    )


def _hostile(draw: _Draws, case: Case, family: str) -> Case:
    case = replace(case, tokens=min(case.tokens, 16))
    structure = draw.among("unit", "positive", "constant")
    if family == "tiny":
        hidden, intermediate = draw.among(
            (draw.between(1, 8), case.intermediate),
            (case.hidden, draw.between(1, 8)),
            (draw.between(1, 8), draw.between(1, 8)),
        )
        return replace(case, hidden=hidden, intermediate=intermediate)
    if family == "rank 1":
        return replace(case, ranks=(1,) * max(1, case.slots))
    if family == "underflow":
        return replace(case, dtype="float16", values="faint", bias=False)
    if family == "long float32":
        short = draw.between(4, 16)
        hidden, intermediate = draw.among((8192, short), (short, 8192))
        return Case(
            draw.between(1, 2),
            hidden,
            intermediate,
            2,
            1,
            "float32",
            activation=case.activation,
            bias=case.bias,
            ranks=case.ranks[:1] and (4,),
            values=structure,
            seed=case.seed,
        )
    if family == "top-16":
        small = replace(case, tokens=min(case.tokens, 4), intermediate=32, local_experts=None, values=structure)
        return replace(small, experts=draw.between(16, 20), top_k=16, dtype=draw.among("bfloat16", "float16"))
    return replace(case, values=family.replace(" ", "_"))
