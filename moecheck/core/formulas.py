"""The built-in activations, each a plain torch function of gate and up. docs/extending.md says how to add one.

They import torch only when called: cases name them, and the command line and reports need no torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

UNGATED_SUFFIX = "_no_mul"


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Tensor]  # of gate, up, and its parameters by name
    parameters: tuple[str, ...] = ()  # fields of `Activation`
    gated: bool = True  # whether it is offered under its own name
    ungated: bool = True  # whether under its name with "_no_mul": gate is then the one projection, and up is 1
    clamps: bool = False  # generated weights then have a few loud rows, which pass the limit
    holds_exact_probes: bool = False  # whether it is exactly gate·up in float32 for a gate of 0, and from 24 on
    # Likely mistakes, for a diagnosis. Each name completes "The activation …".
    misreadings: Mapping[str, Callable[..., Tensor]] = field(default_factory=dict)


def silu(gate: Tensor, up: Tensor) -> Tensor:
    from torch.nn import functional

    return functional.silu(gate) * up


def gelu(gate: Tensor, up: Tensor) -> Tensor:
    from torch.nn import functional

    return functional.gelu(gate) * up


def gelu_tanh(gate: Tensor, up: Tensor) -> Tensor:
    from torch.nn import functional

    return functional.gelu(gate, approximate="tanh") * up


def relu2(gate: Tensor, up: Tensor) -> Tensor:
    return gate.relu().square() * up


def swiglu_oai(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    gate = gate.clamp(max=limit)
    up = up.clamp(-limit, limit)
    return (up + 1) * (gate * (alpha * gate).sigmoid())


FORMULAS = {
    "silu": Formula(silu, holds_exact_probes=True),
    "gelu": Formula(gelu, holds_exact_probes=True, misreadings={"is GELU's tanh approximation": gelu_tanh}),
    "swiglu_oai": Formula(
        swiglu_oai,
        parameters=("alpha", "limit"),
        ungated=False,
        clamps=True,
        misreadings={
            "has no clamp": lambda gate, up, alpha, limit: swiglu_oai(gate, up, alpha, math.inf),
            "has no alpha": lambda gate, up, alpha, limit: swiglu_oai(gate, up, 1.0, limit),
            "multiplies by up, not by up + 1": lambda gate, up, alpha, limit: (
                swiglu_oai(gate, up, alpha, limit) - swiglu_oai(gate, 0 * up, alpha, limit)
            ),
        },
    ),
    "relu2": Formula(relu2, gated=False),
    "gelu_tanh": Formula(gelu_tanh),
}
GATED_ACTIVATIONS = tuple(name for name, formula in FORMULAS.items() if formula.gated)
UNGATED_ACTIVATIONS = tuple(name + UNGATED_SUFFIX for name, formula in FORMULAS.items() if formula.ungated)
ALL_ACTIVATIONS = (*GATED_ACTIVATIONS, *UNGATED_ACTIVATIONS)
