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
    settings: tuple[tuple[float, ...], ...] = ()  # of those, which cases try beside the defaults
    gated: bool = True  # whether it is offered under its own name
    ungated: bool = True  # whether under its name with "_no_mul": gate is then the one projection, and up is 1
    clamps: bool = False  # generated weights then have a few loud rows, which pass the limit
    holds_exact_probes: bool = False  # whether it is exactly gate·up in float32 for a gate of 0, and from 24 on
    # Likely mistakes, for a diagnosis. Each name completes "The activation …", and may quote parameters.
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


def swiglu_oai(gate: Tensor, up: Tensor, alpha: float, limit: float, beta: float) -> Tensor:
    gate = gate.clamp(max=limit)
    up = up.clamp(-limit, limit)
    return (up + beta) * (gate * (alpha * gate).sigmoid())


def swiglu_clamped(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    return silu(gate.clamp(max=limit), up.clamp(-limit, limit))


def swiglu_step(gate: Tensor, up: Tensor, limit: float) -> Tensor:
    from torch.nn import functional

    return functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)


def situ(gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> Tensor:
    """An `up_cap` of 0 stands for none."""
    if up_cap:
        up = up_cap * (up / up_cap).tanh()
    return gate_cap * (gate / gate_cap).tanh() * gate.sigmoid() * up


def _with(function: Callable[..., Tensor], **wrong: float) -> Callable[..., Tensor]:
    return lambda gate, up, **parameters: function(gate, up, **parameters | wrong)


# SiLU is within 0.1% of its argument from 7 on. Only a low limit tells a clamp before it from one after it.
_LIMITS = ((1.5,), (10.0,), (3.0,))

FORMULAS = {
    "silu": Formula(silu, holds_exact_probes=True),
    "gelu": Formula(gelu, holds_exact_probes=True, misreadings={"is GELU's tanh approximation": gelu_tanh}),
    "swiglu_oai": Formula(
        swiglu_oai,
        parameters=("alpha", "limit", "beta"),
        settings=((1.25, 2.5, 0.5), (1.0, 10.0, 0.0), (1.702, 3.0, 1.0), (0.875, 7.0, -0.75)),
        ungated=False,
        clamps=True,
        misreadings={
            "has no clamp": _with(swiglu_oai, limit=math.inf),
            "has no alpha": _with(swiglu_oai, alpha=1.0),
            "multiplies by up, not by up + {beta:g}": _with(swiglu_oai, beta=0.0),
        },
    ),
    "relu2": Formula(relu2, gated=False),
    "gelu_tanh": Formula(gelu_tanh),
    "swiglu_clamped": Formula(
        swiglu_clamped,
        parameters=("limit",),
        settings=_LIMITS,
        ungated=False,
        clamps=True,
        misreadings={"has no clamp": _with(swiglu_clamped, limit=math.inf), "clamps after SiLU": swiglu_step},
    ),
    "swiglu_step": Formula(
        swiglu_step,
        parameters=("limit",),
        settings=_LIMITS,
        ungated=False,
        clamps=True,
        misreadings={"has no clamp": _with(swiglu_step, limit=math.inf), "clamps before SiLU": swiglu_clamped},
    ),
    "situ": Formula(
        situ,
        parameters=("gate_cap", "up_cap"),
        settings=((2.5, 6.0), (4.0, 0.0), (1.0, 12.0)),
        ungated=False,
        clamps=True,
        misreadings={"does not cap up": _with(situ, up_cap=0.0)},
    ),
}
GATED_ACTIVATIONS = tuple(name for name, formula in FORMULAS.items() if formula.gated)
UNGATED_ACTIVATIONS = tuple(name + UNGATED_SUFFIX for name, formula in FORMULAS.items() if formula.ungated)
ALL_ACTIVATIONS = (*GATED_ACTIVATIONS, *UNGATED_ACTIVATIONS)
