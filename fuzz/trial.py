"""One case against one target, in this process, with whatever happens turned into a result."""

import contextlib
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.errors import Unsupported
from moecheck.core.memory import MemoryBudget, TooLarge
from moecheck.core.target import Target
from moecheck.files.building import build
from moecheck.fuzz.examination import Clock, Examination, TargetRaised
from moecheck.fuzz.result import Result
from moecheck.fuzz.sizes import peak_bytes

# A limit is at least 6σ for one verdict in a million. At 1.5 times that, chance is no longer a candidate.
MARGINAL = 1.5
_FRESH_DRAWS = 3


def run_case(
    case: Case,
    target: Target,
    device: torch.device,
    budget: MemoryBudget | None = None,
    clock: Clock = contextlib.nullcontext,
) -> Result:
    """`clock` is entered whenever the target's own code runs."""
    if device.type == "cpu":
        interpreter.enable()

    def examination(of: Case) -> Examination:
        return Examination(build(of, device), of.relations, clock)

    needed = 0 if target.supports.refusal(case) else peak_bytes(case, device.type)
    try:
        with (budget or MemoryBudget.of(device)).reserve(needed):
            start = time.perf_counter()
            return replace(try_case(case, target, examination), seconds=time.perf_counter() - start)
    except TooLarge as error:
        return Result(case, "skip", str(error))


def try_case(case: Case, target: Target, examination: Callable[[Case], Examination]) -> Result:
    """A marginal alarm is reported only if one of a few fresh draws of the same shape raises one too.

    One that is not confirmed is no pass either: it is inconclusive.
    """
    if refusal := target.supports.refusal(case):
        return Result(case, "skip", refusal, declined=True)
    result = _attempt(case, target, examination)
    if result.status != "fail" or result.budget_used is None or result.budget_used > MARGINAL:
        return result
    for draw in range(1, _FRESH_DRAWS + 1):
        fresh = replace(case, seed=(case.seed + draw * 2**32) % 2**63)
        if _attempt(fresh, target, examination).is_failure:
            return replace(result, reason=f"{result.reason} Confirmed on fresh values.")
    reason = f"a marginal alarm did not recur on {_FRESH_DRAWS} fresh draws of values: {result.reason}"
    return replace(result, status="inconclusive", reason=reason, signature="")


def _attempt(case: Case, target: Target, examination: Callable[[Case], Examination]) -> Result:
    try:
        verdict = examination(case).run(target)
    except (torch.OutOfMemoryError, MemoryError) as error:
        return Result(case, "oom", str(error).split(". GPU")[0])
    except TargetRaised as raised:
        return _from_exception(case, raised.args[0])
    return Result(
        *(case, verdict.status, verdict.reason),
        signature=verdict.cause,
        wrong_tokens=len(verdict.tokens),
        max_z=verdict.max_z,
        rms_z=verdict.rms_z,
        budget_used=verdict.budget_used,
    )


def _from_exception(case: Case, error: BaseException) -> Result:
    if isinstance(error, Unsupported):
        return Result(case, "skip", str(error), declined=True)
    if isinstance(error, interpreter.OutOfBounds):
        return Result(case, "fail", f"Out of bounds at {error}.", signature="out of bounds")
    while type(error).__name__ == "InterpreterError" and error.__cause__:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    ours = ("site-packages", "fuzz/hostile.py", "moecheck/interpreter/")
    frame = ([each for each in frames if not any(part in each.filename for part in ours)] or frames)[-1]
    place = f"{Path(frame.filename).name}:{frame.lineno}"
    reason = f"{type(error).__name__} at {place}: {str(error).strip()[:2000]}"
    return Result(case, "crash", reason, signature=f"{type(error).__name__} at {place}")
