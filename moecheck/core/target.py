"""The code under test, and what it may say about itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from moecheck.core.case import STAGES, Case
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.stages import Stage
from moecheck.core.supports import Supports

_OTHER_NAMES = {
    "router": "route",
    "alignment": "align",
    "matmul": "project",
    "activation": "activate",
    "sum": "combine",
}


class Layer(Protocol):
    """For diagnosis it may also have `intermediates(p)`, giving any of gate, up, hidden and down as [T, k, width]."""

    def __call__(self, p: Problem) -> Tensor:
        """The output for the tokens, routing and slots of `p`, with the weights that the layer holds."""

    def set_adapters(self, p: Problem) -> None:
        """Take the adapters of `p` for the calls that follow."""


@runtime_checkable
class Target(Protocol):
    """It may also have `memory(case)`, `stage`, `notes`, `devices` and `source`, as `PreparedTarget` has."""

    @property
    def supports(self) -> Supports: ...

    @property
    def precision(self) -> Precision: ...

    @property
    def deterministic(self) -> bool:
        """Whether two calls on one problem promise equal bits."""

    def prepare(self, p: Problem) -> Layer:
        """Pack the weights and adapters of `p`, once."""


@dataclass(frozen=True)
class FunctionTarget:
    """A plain function as a target. It keeps no state, so it is its own layer."""

    function: Callable[[Any], Any]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None
    stage: Stage | str = "layer"
    notes: tuple[str, ...] = ()
    devices: tuple[str, ...] = ("cpu", "cuda")
    source: str | None = None

    def __post_init__(self) -> None:
        _name_stage(self)

    def prepare(self, p: Problem) -> Layer:
        return self

    def __call__(self, p: Problem) -> Tensor:
        return self.function(p)

    def set_adapters(self, p: Problem) -> None:
        """Nothing is held: each call brings its adapters."""


@dataclass(frozen=True)
class PreparedTarget:
    """A target made of a `prepare` function, such as a layer's class."""

    prepare: Callable[[Any], Layer]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None  # the most bytes that it allocates for a case
    stage: Stage | str = "layer"  # what it implements
    notes: tuple[str, ...] = ()  # shown with its results: which library it calls, and what cannot run here
    devices: tuple[str, ...] = ("cpu", "cuda")  # on any other it is refused before a case runs
    source: str | None = None  # a file of the library that it wraps, whose commit a run then records

    def __post_init__(self) -> None:
        _name_stage(self)


def _name_stage(target: FunctionTarget | PreparedTarget) -> None:
    """Put the stage's name among what it supports, where those who draw cases look."""
    if isinstance(target.stage, Stage):
        name = target.stage.name
        if name in ("layer", *STAGES):
            raise InputError(f"{name!r} is a built-in stage; give yours another name")
    elif (name := _OTHER_NAMES.get(str(target.stage), target.stage)) not in ("layer", *STAGES):
        raise InputError(f"a target's stage must be a Stage, or one of {', '.join(STAGES)}; got {name!r:.60}")
    object.__setattr__(target, "supports", replace(target.supports, stage=name))
