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
from moecheck.harness.guards import Guarded, PoisonedAllocations
from moecheck.harness.launches import launches
from moecheck.oracle.verdict import wrong_form

Clock = Callable[[], contextlib.AbstractContextManager[None]]

_REFUSALS = (ValueError, AssertionError, RuntimeError)
REFUSED = "refused"  # the signature of a skip for which the target raised `Unsupported`
reference_calls: set[str] = set()  # the functions of the reference that targets have called, until it is cleared

_CHECKS = ("operation_check", "layer_check", "backward_calls")
# Frames that stand between the target's own, or around them.
_PLUMBING = (
    "contextlib.py",
    "/triton/runtime/",
    "/moecheck/interpreter/",
    "/core/target.py",
    "/core/backward.py",
    *(f"/harness/{name}.py" for name in ("autotuning", "calling", "guards", "launches", *_CHECKS)),
)
_LIBRARIES = ("site-packages", "dist-packages", "<string>")
_MOST_FRAMES = 8


class Ended(Exception):
    """The case ends here, with no output to judge."""

    def __init__(self, status: str, reason: str, signature: str = "", refusal: bool = False) -> None:
        super().__init__(status, reason, signature, refusal)
        self.status, self.reason, self.signature = status, reason, signature
        self.refusal = refusal  # whether it was an error of the kind that a check of arguments raises


@contextlib.contextmanager
def in_target(device: torch.device, clock: Clock = contextlib.nullcontext, poisoned: bool = True) -> Iterator[None]:
    """Around the target's own code. What that raises becomes `Ended`."""
    watch = launches()
    watch.stray_access = None
    try:
        with clock(), PoisonedAllocations(reference_calls) if poisoned else contextlib.nullcontext():
            yield
            if device.type == "cuda":
                torch.cuda.synchronize(device)
                _require_launched(device)
        if watch.stray_access:
            raise watch.stray_access
    except Ended:
        raise
    except (Exception, SystemExit) as error:
        raise _ending(watch.stray_access or error) from None


def _require_launched(device: torch.device) -> None:
    """CUDA keeps the error of a launch that it refused until someone asks, and torch asks after each of its own."""
    try:
        torch.ones((), device=device)
    except torch.AcceleratorError as error:
        words = str(error).splitlines()[0]
        reason = f"The target left an error unchecked ({words}), as a launch with a grid of no blocks does."
        raise Ended("crash", reason, "AcceleratorError left unchecked") from None


def one_call(target: Target, p: Problem, device: torch.device, clock: Clock = contextlib.nullcontext) -> Tensor:
    """A newly prepared layer's output for a guarded copy of `p`, if it is well formed and damaged nothing."""
    guarded = Guarded(p, device)
    with in_target(device, clock):
        output = kept(target.prepare(guarded.problem)(guarded.problem), guarded)
    require_intact(guarded)
    if (fault := wrong_form(output, p.x)) is not None:
        raise Ended("fail", fault.reason, fault.cause)
    return output


def require_intact(guarded: Guarded) -> None:
    if damage := guarded.damage():
        raise Ended("fail", damage[1], damage[0])


def kept(output: Any, guarded: Guarded) -> Any:
    """A copy for the oracle, since a target may return a buffer that its next call overwrites.

    The rows of padding tokens may hold anything, and something else each time. They become zeros.
    """
    padding = getattr(guarded.problem, "padding", None)
    if padding is not None and isinstance(output, Tensor) and output.shape == guarded.problem.x.shape:
        output = output.masked_fill(padding[..., None].to(output.device), 0)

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
        return Ended("skip", str(error)[:2000], REFUSED, refusal=True)
    if gpu_only := next((each for each in _chain(error) if isinstance(each, interpreter.CannotInterpret)), None):
        return Ended("skip", str(gpu_only))
    if isinstance(error, interpreter.OutOfBounds):
        return Ended("fail", f"Out of bounds at {error}.", "out of bounds")
    if reason := out_of_memory(error):
        return Ended("oom", reason)
    frames = list(traceback.extract_tb(error.__traceback__))
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    text = str(error).strip()[:2000]
    # A device's error surfaces at whichever line next waits for it, so that line does not identify the bug.
    for words in ("illegal memory access", "device-side assert", "misaligned address", "illegal instruction"):
        if words in text:
            return Ended("crash", f"The device reported: {words}.", words)
    shown = _without(frames, _PLUMBING)
    frame = _without(shown, _LIBRARIES)[-1]
    signature = f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
    trace = "".join(traceback.format_list(shown[-_MOST_FRAMES:])).rstrip()
    is_refusal = isinstance(error, _REFUSALS) and "CUDA" not in text
    return Ended("crash", f"{signature}: {text}\n{trace}", signature, is_refusal)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that it was raised from."""
    while error is not None:
        yield error
        error = error.__cause__


def _without(frames: list[traceback.FrameSummary], parts: tuple[str, ...]) -> list[traceback.FrameSummary]:
    """Those whose file has none of the `parts` in its path, or all if that leaves none."""
    return [each for each in frames if not any(part in each.filename for part in parts)] or frames
