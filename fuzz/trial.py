"""One case against one target, in this process: build, run, judge."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.errors import Unsupported
from moecheck.core.memory import MemoryBudget, TooLarge
from moecheck.core.target import Target
from moecheck.files.building import build
from moecheck.fuzz.result import Result
from moecheck.fuzz.sizes import peak_bytes
from moecheck.oracle import Verdict, expect

Clock = Callable[[], contextlib.AbstractContextManager[None]]


class _TargetRaised(Exception):
    """Tells the target's exceptions, which are findings, from our own, which are not."""


def run_case(
    case: Case,
    target: Target,
    device: torch.device,
    budget: MemoryBudget | None = None,
    clock: Clock = contextlib.nullcontext,
) -> Result:
    """`clock` is entered whenever the target's own code runs."""
    if refusal := target.supports.refusal(case):
        return Result(case, "skip", refusal, declined=True)
    if device.type == "cpu":
        interpreter.enable()
    try:
        with (budget or MemoryBudget.of(device)).reserve(peak_bytes(case, device.type)):
            start = time.perf_counter()
            result = _attempt(case, target, device, clock)
            return replace(result, seconds=time.perf_counter() - start)
    except TooLarge as error:
        return Result(case, "skip", str(error))


def _attempt(case: Case, target: Target, device: torch.device, clock: Clock) -> Result:
    try:
        verdict = _examine(case, target, device, clock)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return Result(case, "oom", str(error).split(". GPU")[0])
    except _TargetRaised as raised:
        return _from_exception(case, raised.args[0])
    return Result(
        *(case, verdict.status, verdict.reason),
        signature=verdict.cause,
        wrong_tokens=len(verdict.tokens),
        max_z=verdict.max_z,
        rms_z=verdict.rms_z,
        budget_used=verdict.budget_used,
    )


def _examine(case: Case, target: Target, device: torch.device, clock: Clock) -> Verdict:
    @contextlib.contextmanager
    def in_target() -> Iterator[None]:
        try:
            with clock():
                yield
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise _TargetRaised(error) from error

    p = build(case, device)
    given = p.map(torch.clone)
    with in_target():
        output = target.prepare(given)(given)
    return expect(p, target.precision).judge(output)


def _from_exception(case: Case, error: BaseException) -> Result:
    if isinstance(error, Unsupported):
        return Result(case, "skip", str(error), declined=True)
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([each for each in frames if "site-packages" not in each.filename] or frames)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    reason = f"{type(error).__name__} at {place}: {str(error).strip()[:2000]}"
    return Result(case, "crash", reason, signature=f"{type(error).__name__} at {place}")
