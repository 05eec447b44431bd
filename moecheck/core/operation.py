"""An operation: anything that a target can implement, with named outputs. The layer is one, and so is each stage."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from moecheck.core.case import Case
from moecheck.core.precision import Precision


@dataclass(frozen=True)
class Output:
    name: str
    axes: tuple[str, ...]  # such as token, pair, expert, slot and column
    is_unique: bool = True  # not if right answers may differ in their order, so that its bits mean nothing

    def __str__(self) -> str:
        return f"{self.name} [{', '.join(self.axes)}]"


@dataclass(frozen=True)
class Batching:
    """How a problem is made of some of its tokens, and where their results then are."""

    select: Callable[[Any, torch.Tensor], Any]  # takes ascending indices, which may repeat
    rows: Callable[[Any, Any], list[torch.Tensor]]  # from a problem and a right output to what is judged, as [T, ...]


@dataclass(frozen=True)
class Operation:
    name: str
    outputs: tuple[Output, ...]  # in the order in which a target returns them; none if its judge takes any object
    problem: Callable[[Case, torch.device], Any]
    # Works out all that needs no output. What it gives judges one, takes the options of `Expectation.judge`, and
    # returns a `Verdict`.
    expect: Callable[[Any, Precision], Callable[..., Any]]
    reference: str = ""  # the function of the reference that answers it
    batching: Batching | None = None  # None if tokens have no results of their own
    later_problem: Callable[[Case, Any, int], Any] | None = None  # of a stage that takes `Case.calls`

    def malformed(self, returned: Any) -> str:
        """A sentence, if several outputs are due and `returned` does not hold them. A judge checks their shapes."""
        if len(self.outputs) < 2:
            return ""
        if isinstance(returned, tuple | list) and len(returned) == len(self.outputs):
            if all(isinstance(each, torch.Tensor) for each in returned):
                return ""
        return f"The target must return {len(self.outputs)} tensors: {', '.join(map(str, self.outputs))}."

    def unique_part(self, returned: Any) -> Any:
        """That in which all right answers of one kernel agree. Counts may have any shape and width."""
        if all(each.is_unique for each in self.outputs):
            return returned
        return [value.long().flatten() for each, value in zip(self.outputs, returned, strict=True) if each.is_unique]
