"""An activation: a built-in formula or the user's own, with its parameters."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from moecheck.core.errors import InputError
from moecheck.core.formulas import ALL_ACTIVATIONS, FORMULAS, UNGATED_SUFFIX, Formula

if TYPE_CHECKING:
    from torch import Tensor

OWN_NAME = re.compile(r"own:\w{1,60}", re.ASCII)
# A case holds only the name of an activation. Loading the target that declares one's own puts it here.
_OWN: dict[str, Formula] = {}


@dataclass(frozen=True)
class Activation:
    """A callable `(gate, up) -> hidden`. A formula reads some of the parameters, whose defaults are its model's."""

    name: str = "silu"
    alpha: float = 1.702
    limit: float = 7.0
    beta: float = 1.0
    gate_cap: float = 4.0
    up_cap: float = 25.0
    own: Formula | None = field(default=None, repr=False, hash=False, kw_only=True)  # `Activation.of` sets it

    def __post_init__(self) -> None:
        if isinstance(self.name, str) and OWN_NAME.fullmatch(self.name):
            if self.own is None and self.name not in _OWN:
                raise InputError(f"the activation {self.name} is a target's own: load the target that declares it")
            object.__setattr__(self, "own", self.own or _OWN[self.name])
        elif self.name not in ALL_ACTIVATIONS:
            raise InputError(f"activation must be one of {', '.join(ALL_ACTIVATIONS)}; got {self.name!r:.60}")
        for each in fields(self):
            if each.type == "float" and getattr(self, each.name) != each.default:
                if each.name not in self.formula.parameters:
                    advice = "Give another formula as Activation.of(function)"
                    warnings.warn(f"{self.name} has no {each.name}, so that is ignored. {advice}", stacklevel=3)

    @classmethod
    def with_parameters(cls, name: str, values: Sequence[float]) -> Activation:
        """From `Case.activation_parameters`: all of the formula's in its order, or none."""
        names = cls(name).formula.parameters
        if values and len(values) != len(names):
            raise InputError(f"activation_parameters of {name} must be [{', '.join(names)}]; got {list(values)}")
        given: dict[str, Any] = dict(zip(names, values, strict=False))
        if min(given.get("limit", 1), given.get("gate_cap", 1)) <= 0 or given.get("up_cap", 0) < 0:
            raise InputError(f"the limit or cap of {name} must be above zero; got {given}")
        return cls(name, **given)

    @classmethod
    def of(cls, function: Callable[..., Any], gated: bool = True, name: str | None = None) -> Activation:
        """From an elementwise torch function of `(gate, up)`, or of one tensor.

        One of one tensor is applied to the gate and multiplied by up; or, if not `gated`, applied to up alone.
        """
        if not callable(function):
            raise InputError(f"an activation is a name, an Activation or a torch function; got {function!r:.60}")
        if (count := _required_arguments(function)) > 2:
            raise InputError(f"an activation takes (gate, up) or one tensor; this one needs {count} arguments")
        takes_both = count == 2
        if takes_both and not gated:
            raise InputError("an ungated activation is a function of one tensor")
        name = name or getattr(function, "__name__", type(function).__name__)
        name = re.sub(r"\W", "", str(name), flags=re.ASCII).removesuffix(UNGATED_SUFFIX)[:50] or "function"
        name = f"own:{name}" if gated else f"own:{name}{UNGATED_SUFFIX}"
        return cls(name, own=Formula(function if takes_both else lambda gate, up: function(gate) * up))

    @property
    def gated(self) -> bool:
        return is_gated(self.name)

    @property
    def curve(self) -> str:
        return self.name.removesuffix(UNGATED_SUFFIX)

    @property
    def formula(self) -> Formula:
        return FORMULAS.get(self.curve) or self.own or _OWN[self.name]

    @property
    def parameters(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in self.formula.parameters}

    @property
    def case_parameters(self) -> tuple[float, ...]:
        """As `Case.activation_parameters` has them: none if all are at their defaults."""
        is_default = all(value == getattr(Activation, name) for name, value in self.parameters.items())
        return () if is_default else tuple(map(float, self.parameters.values()))

    def __call__(self, gate: Tensor | None, up: Tensor) -> Tensor:
        """An ungated expert has no gate, and its curve is applied to `up`."""
        if gate is None or not self.gated:
            return self.gating(up, up.new_ones(up.shape))
        return self.gating(gate, up)

    def gating(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.formula.function(gate, up, **self.parameters)


def as_activation(given: Any, gated: bool = True) -> Activation:
    """From an `Activation`, its name, or a torch function."""
    if isinstance(given, Activation):
        return given
    return Activation(given) if isinstance(given, str) else Activation.of(given, gated)


def declare(given: Any) -> str:
    """The name that cases have for an activation. Other functions of the same name get a number, as in `own:act_2`."""
    f = as_activation(given)
    if f.own is None:
        return f.name
    suffix = f.name.removeprefix(f.curve)
    names = itertools.chain([f.name], (f"{f.curve}_{number}{suffix}" for number in itertools.count(2)))
    name = next(name for name in names if name not in _OWN or _agree(_OWN[name], f.own))
    _OWN[name] = f.own
    return name


def is_gated(name: str) -> bool:
    return not name.endswith(UNGATED_SUFFIX)


def _agree(one: Formula, other: Formula) -> bool:
    """By their values, since a file that is loaded again makes new functions."""
    import torch

    sizes = torch.logspace(-3, 5, 65, dtype=torch.float64)
    values = torch.cat([-sizes, sizes])
    gate, up = torch.cartesian_prod(values, values).unbind(1)
    return torch.allclose(one.function(gate, up), other.function(gate, up), rtol=0, atol=0, equal_nan=True)


def _required_arguments(function: Callable[..., Any]) -> int:
    with contextlib.suppress(ValueError):  # torch's built-in functions have no signature, and take one tensor
        parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters)
    return 1
