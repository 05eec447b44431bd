"""The code under test, and what it may say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.supports import Supports


class Layer(Protocol):
    """For diagnosis it may also have `intermediates(p)`, giving any of gate, up, hidden and down as [T, k, width]."""

    def __call__(self, p: Problem) -> Tensor:
        """The output for the tokens, routing and slots of `p`, with the weights that the layer holds."""

    def set_adapters(self, p: Problem) -> None:
        """Take the adapters of `p` for the calls that follow."""


@runtime_checkable
class Target(Protocol):
    """It may also have `memory(case)`: the most bytes that it allocates for that case."""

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

    function: Callable[[Problem], Tensor]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None

    def prepare(self, p: Problem) -> Layer:
        return self

    def __call__(self, p: Problem) -> Tensor:
        return self.function(p)

    def set_adapters(self, p: Problem) -> None:
        """Nothing is held: each call brings its adapters."""


@dataclass(frozen=True)
class PreparedTarget:
    """A target made of a `prepare` function, such as a layer's class."""

    prepare: Callable[[Problem], Layer]
    supports: Supports = Supports()
    precision: Precision = Precision()
    deterministic: bool = False
    memory: Callable[[Case], int] | None = None
