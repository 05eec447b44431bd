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
from moecheck.core.memory import MemoryBudget, TooLarge
from moecheck.core.target import Target
from moecheck.files.building import build
from moecheck.fuzz.calling import Clock, Ended, out_of_memory
from moecheck.fuzz.examination import Examination
from moecheck.fuzz.parallel.examination import SplitExamination
from moecheck.fuzz.parallel.processes import RankProcesses
from moecheck.fuzz.result import Result
from moecheck.fuzz.sizes import is_light, peak_bytes
from moecheck.fuzz.stages import StageExamination

# A limit is at least 6σ for one verdict in a million. At 1.5 times that, chance is no longer a candidate.
MARGINAL = 1.5
_FRESH_DRAWS = 3

AnyExamination = Examination | SplitExamination | StageExamination
Examiner = Callable[[Case], AnyExamination]


def examine(
    case: Case,
    device: torch.device | str,
    clock: Clock = contextlib.nullcontext,
    processes: RankProcesses | None = None,
) -> AnyExamination:
    device = torch.device(device)
    home = torch.device("cpu") if is_light(case) else device
    if case.stage != "layer":
        return StageExamination(case, home, device, clock)
    p = build(case, home)
    if case.split is None:
        return Examination(case, p, device, clock)
    return SplitExamination(case, p, device, clock, processes)


def run_case(
    case: Case,
    target: Target,
    device: torch.device,
    budget: MemoryBudget | None = None,
    clock: Clock = contextlib.nullcontext,
    processes: RankProcesses | None = None,
    margin: float = 1,
) -> Result:
    """`clock` is entered whenever the target's own code runs. `margin` multiplies the memory that is reserved."""
    if refusal := target.supports.refusal(case):
        return Result(case, "skip", refusal, declined=True)
    if device.type == "cpu":
        interpreter.enable()
    budget = budget or MemoryBudget.of(device)
    needed = peak_bytes(case, device.type, getattr(target, "memory", None))
    try:
        with budget.reserve(max(needed, min(budget.limit, int(needed * margin)))):
            start = time.perf_counter()
            result = try_case(case, target, lambda of: examine(of, device, clock, processes))
            return replace(result, seconds=time.perf_counter() - start, estimate_bytes=needed)
    except TooLarge as error:
        return Result(case, "skip", str(error), estimate_bytes=needed)


def try_case(case: Case, target: Target, examiner: Examiner) -> Result:
    """A marginal alarm is reported only if one of a few fresh draws of the same shape raises one too.

    One that is not confirmed is no pass either: it is inconclusive.
    """
    if refusal := target.supports.refusal(case):
        return Result(case, "skip", refusal, declined=True)
    result = _attempt(case, target, examiner)
    if result.status != "fail" or result.budget_used is None or result.budget_used > MARGINAL:
        return result
    for draw in range(1, _FRESH_DRAWS + 1):
        fresh = replace(case, seed=(case.seed + draw * 2**32) % 2**63)
        if _attempt(fresh, target, examiner).is_failure:
            return replace(result, reason=f"{result.reason} Confirmed on fresh values.")
    reason = f"a marginal alarm did not recur on {_FRESH_DRAWS} fresh draws of values: {result.reason}"
    return replace(result, status="inconclusive", reason=reason, signature="")


def own_error(case: Case, error: Exception) -> Result:
    """An exception outside the target's code must not pass unseen, nor be laid at the target's door for certain."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    signature = f"{type(error).__name__} in moecheck at {Path(frame.filename).name}:{frame.lineno}"
    blame = "Either moecheck has a bug, or the target has damaged its process."
    return Result(case, "crash", f"{signature}: {str(error).strip()[:500]}\n{blame}", signature)


def _attempt(case: Case, target: Target, examiner: Examiner) -> Result:
    try:
        verdict = examiner(case).run(target)
    except Ended as ended:
        if ended.refusal and target.supports.refusal(replace(case, past_limit=False)):
            return Result(case, "skip", "one past a declared limit, and refused cleanly", declined=True)
        return Result(case, ended.status, ended.reason, ended.signature, declined=ended.status == "skip")
    except (RuntimeError, MemoryError) as error:
        if reason := out_of_memory(error):
            return Result(case, "oom", reason)
        raise
    return Result(
        *(case, verdict.status, verdict.reason),
        signature=verdict.cause,
        wrong_tokens=len(verdict.tokens),
        max_z=verdict.max_z,
        rms_z=verdict.rms_z,
        budget_used=verdict.budget_used,
        sampled_tokens=verdict.sampled,
        adapter_effects=verdict.adapter_effects if case.adapters else (),
        accuracy=verdict.accuracy,
        profile=verdict.profile,
        digest=verdict.digest,
    )
