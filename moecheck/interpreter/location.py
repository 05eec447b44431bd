"""Which line of the user's code the interpreter is running."""

import sys
from pathlib import Path

import torch
import triton

from moecheck.interpreter.errors import CannotInterpret

_NOT_THE_KERNEL = tuple(f"{Path(file).parent}/" for file in (triton.__file__, torch.__file__, __file__))


def source_line() -> str:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_KERNEL):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"


def cannot_interpret(feature: str, where: str | None = None) -> CannotInterpret:
    """The error for a feature that is met at the current line, or `where`."""
    return CannotInterpret(f"{feature} at {where or source_line()} cannot run in the interpreter")
