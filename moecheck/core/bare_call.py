"""A target's call with none of moecheck in it, from which a script for a bug report is made."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class BareCall:
    """The functions are copied into the script. They may use `torch` and each other, and import all else themselves."""

    function: Callable[[dict[str, Tensor], dict[str, Any]], Tensor]  # from the tensors and the settings to the output
    tensors: dict[str, Tensor]  # in the engine's layout
    settings: dict[str, Any]  # Python literals
    helpers: tuple[Callable[..., Any], ...] = ()
    start: Callable[[], None] | None = None  # called once, first
    # Without a GPU: what makes the engine importable, so that the script can be tried in the interpreter.
    stand_ins: Callable[[], AbstractContextManager[None]] | None = None

    def __call__(self) -> Tensor:
        return self.function(self.tensors, self.settings)
