"""The code under test, and what it may say about itself."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from moecheck.core.case import ACTIVATIONS, DTYPES, Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem


@dataclass(frozen=True)
class Supports:
    """A target's limits. A case outside them is skipped. The defaults are what a plain function gets."""

    dtypes: tuple[str, ...] = tuple(DTYPES)
    weight_formats: tuple[str, ...] = ("plain", "mxfp4")
    activations: tuple[str, ...] = ACTIVATIONS
    bias: bool = True
    expert_map: bool = True
    hidden_multiple: int = 1
    intermediate_multiple: int = 1
    max_experts: int | None = None
    max_slots: int | None = None
    max_rank: int | None = None
    fp8_activations: bool = False
    indices: tuple[str, ...] = ("int32",)  # also "int64" and "strided"
    cuda_graphs: bool = False  # a call can be captured, and a replay sees `set_adapters`

    def refusal(self, case: Case) -> str | None:
        """Why the target does not take `case`, or None if it does."""
        for value, allowed in (
            (case.dtype, self.dtypes),
            (case.weight_format, self.weight_formats),
            (case.activation, self.activations),
        ):
            if value not in allowed:
                return f"{value} is not supported"
        if case.indices not in self.indices:
            return f"{case.indices} indices are not supported"
        if case.fp8_activations and not self.fp8_activations:
            return "FP8 activations are not supported"
        if case.bias and not self.bias:
            return "biases are not supported"
        if case.local_experts is not None and not self.expert_map:
            return "expert maps are not supported"
        for name, size, multiple in (
            ("H", case.hidden, self.hidden_multiple),
            ("I", case.intermediate // case.tp_size, self.intermediate_multiple),
        ):
            if size % multiple:
                return f"{name} must be a multiple of {multiple}"
        for name, size, limit in (
            ("experts", case.experts, self.max_experts),
            ("slots", case.slots, self.max_slots),
            ("rank", max(case.ranks, default=0), self.max_rank),
        ):
            if limit is not None and size > limit:
                return f"the limit on {name} is {limit}"
        return None


class Layer(Protocol):
    """For diagnosis it may also have `intermediates(p)`, giving any of gate, up, hidden and down as [T, k, width]."""

    def __call__(self, p: Problem) -> Tensor:
        """The output for the tokens, routing and slots of `p`, with the weights that the layer holds."""

    def set_adapters(self, p: Problem) -> None:
        """Take the adapters of `p` for the calls that follow."""


@runtime_checkable
class Target(Protocol):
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
