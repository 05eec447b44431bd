"""Calling a target, and telling its failures from our own."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moecheck import interpreter
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.core.tensors import map_tensors
from moecheck.fuzz.hostile import Guarded, PoisonedAllocations
from moecheck.oracle.layer import wrong_form

Clock = Callable[[], contextlib.AbstractContextManager[None]]

_REFUSALS = (ValueError, AssertionError, RuntimeError)
_NOT_THE_TARGETS = (
    "site-packages",
    "dist-packages",
    "<string>",
    "fuzz/hostile.py",
    "fuzz/launches.py",
    "moecheck/interpreter/",
)


class Ended(Exception):
    """The case ends here, with no output to judge."""

    def __init__(self, status: str, reason: str, signature: str = "", refusal: bool = False) -> None:
        super().__init__(status, reason, signature, refusal)
        self.status, self.reason, self.signature = status, reason, signature
        self.refusal = refusal  # whether it was an error of the kind that a check of arguments raises


@contextlib.contextmanager
def in_target(device: torch.device, clock: Clock = contextlib.nullcontext, poisoned: bool = True) -> Iterator[None]:
    """Around the target's own code. What that raises becomes `Ended`."""
    try:
        with clock(), PoisonedAllocations() if poisoned else contextlib.nullcontext():
            yield
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    except Ended:
        raise
    except (Exception, SystemExit) as error:
        raise _ending(error) from None


def one_call(target: Target, p: Problem, device: torch.device, clock: Clock = contextlib.nullcontext) -> Tensor:
    """A newly prepared layer's output for a guarded copy of `p`, if it is well formed and damaged nothing."""
    guarded = Guarded(p, device)
    with in_target(device, clock):
        output = kept(target.prepare(guarded.problem)(guarded.problem), guarded)
    require_intact(guarded)
    if fault := wrong_form(output, p.x):
        raise Ended("fail", fault, "form")
    return output


def require_intact(guarded: Guarded) -> None:
    if damage := guarded.damage():
        raise Ended("fail", damage[1], damage[0])


def kept(output: Any, guarded: Guarded) -> Any:
    """A copy for the oracle, since a target may return a buffer that its next call overwrites."""

    def fetch(tensor: Tensor) -> Tensor:
        if tensor.device.type != guarded.device.type or guarded.device.index not in (None, tensor.device.index):
            reason = f"The output's device is {tensor.device}; it must be that of the inputs, {guarded.device}."
            raise Ended("fail", reason, "form")
        return tensor.detach().to(guarded.home, copy=True)

    return map_tensors(output, fetch)


def out_of_memory(error: BaseException) -> str | None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return str(error).split(". GPU")[0][:200] or "out of memory"
    words = ("can't allocate memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return next((each for each in words if isinstance(error, RuntimeError) and each in str(error)), None)


def _ending(error: BaseException) -> Ended:
    if isinstance(error, Unsupported):
        return Ended("skip", str(error)[:2000], refusal=True)
    if isinstance(error, interpreter.OutOfBounds):
        return Ended("fail", f"Out of bounds at {error}.", "out of bounds")
    if reason := out_of_memory(error):
        return Ended("oom", reason)
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    text = str(error).strip()[:2000]
    # A device's error surfaces at whichever line next waits for it, so that line does not identify the bug.
    for words in ("illegal memory access", "device-side assert", "misaligned address", "illegal instruction"):
        if words in text:
            return Ended("crash", f"The device reported: {words}.", words)
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if not any(part in each.filename for part in _NOT_THE_TARGETS)] or frames)[-1]
    signature = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    return Ended("crash", f"{signature}: {text}", signature, isinstance(error, _REFUSALS) and "CUDA" not in text)
