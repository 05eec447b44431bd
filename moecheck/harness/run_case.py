"""One case against one target, in this process, with whatever happens turned into a result."""

import contextlib
import functools
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from moecheck import interpreter
from moecheck.core.case import Case
from moecheck.core.chunks import CHUNK_TOKENS
from moecheck.core.operation import Operation
from moecheck.core.target import Target, with_tactic
from moecheck.harness.advising import with_advice
from moecheck.harness.autotuning import sweep
from moecheck.harness.backward_check import BackwardCheck
from moecheck.harness.batch_invariance import why_unchecked
from moecheck.harness.calling import REFUSED, Clock, Ended, out_of_memory, reference_calls
from moecheck.harness.digest import joined
from moecheck.harness.launches import launches
from moecheck.harness.layer_check import LayerCheck
from moecheck.harness.memory_estimate import is_light, peak_bytes
from moecheck.harness.operation_check import OperationCheck
from moecheck.harness.operations import operation_of
from moecheck.harness.parallel.processes import RankProcesses
from moecheck.harness.parallel.split_check import SplitCheck
from moecheck.records.result import PAST_A_LIMIT, Detail, Result, of_tactic
from moecheck.system.memory import MemoryBudget, TooLarge

# A limit is at least 6σ for one verdict in a million. At 1.5 times that, chance is no longer a candidate.
MARGINAL = 1.5
_FRESH_DRAWS = 3
_THIN_SECONDS = 10
_NEEDS_A_RESET = (
    "It is right until a trial launch comes first, as the autotuner makes them on a GPU. "
    "A kernel that reads what it writes needs reset_to_zero or restore_value."
)

Check = OperationCheck | SplitCheck | BackwardCheck
CheckMaker = Callable[[Case, Operation], Check]


def prepare_check(
    case: Case,
    operation: Operation,
    device: torch.device | str,
    clock: Clock = contextlib.nullcontext,
    processes: RankProcesses | None = None,
    detail: Detail = "cause",
) -> Check:
    device = torch.device(device)
    problem = operation.problem(case, torch.device("cpu") if is_light(case) else device)
    if case.backward:
        return BackwardCheck(case, problem, device, clock, detail)
    if case.split is not None:
        return SplitCheck(case, problem, device, clock, processes, all_witnesses=detail == "figures")
    kind = LayerCheck if case.stage == "layer" else OperationCheck
    return kind(operation, case, problem, device, clock, detail)


def run_case(
    case: Case,
    target: Target,
    device: torch.device,
    budget: MemoryBudget | None = None,
    clock: Clock = contextlib.nullcontext,
    processes: RankProcesses | None = None,
    margin: float = 1,
    detail: Detail = "cause",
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
            make_check = functools.partial(
                prepare_check, device=device, clock=clock, processes=processes, detail=detail
            )
            result = try_case(case, target, make_check)
            return replace(result, seconds=time.perf_counter() - start, estimate_bytes=needed)
    except TooLarge as error:
        return Result(case, "skip", str(error), estimate_bytes=needed, code="too large")


def try_case(case: Case, target: Target, make_check: CheckMaker) -> Result:
    """A marginal alarm is reported only if one of a few fresh draws of the same shape raises one too.

    One that is not confirmed is no pass either: it is inconclusive.
    """
    if refusal := target.supports.refusal(case):
        return Result(case, "skip", refusal, declined=True)
    result = _attempt(case, target, make_check)
    if result.status != "fail" or result.budget_used is None or result.budget_used > MARGINAL:
        return result
    if case.saved_call is not None:  # it has no other values to draw
        return result
    for draw in range(1, _FRESH_DRAWS + 1):
        fresh = replace(case, seed=(case.seed + draw * 2**32) % 2**63)
        if _attempt(fresh, target, make_check).is_failure:
            return replace(result, reason=f"{result.reason} Confirmed on fresh values.")
    reason = f"a marginal alarm did not recur on {_FRESH_DRAWS} fresh draws of values: {result.reason}"
    return replace(result, status="inconclusive", reason=reason, signature="", code="marginal")


def is_refused(case: Case, target: Target, device: torch.device, clock: Clock = contextlib.nullcontext) -> bool:
    """Whether the target raises `Unsupported` for it."""
    try:
        prepare_check(case, operation_of(target, case), device, clock, detail="status").run(target)
    except Ended as ended:
        return ended.signature == REFUSED
    return False


def own_error(case: Case, error: Exception) -> Result:
    """An exception outside the target's code must not pass unseen, nor be laid at the target's door for certain."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    signature = f"{type(error).__name__} in moecheck at {Path(frame.filename).name}:{frame.lineno}"
    blame = "Either moecheck has a bug, or the target has damaged its process."
    return Result(case, "crash", f"{signature}: {str(error).strip()[:500]}\n{blame}", signature)


def _attempt(case: Case, target: Target, make_check: CheckMaker) -> Result:
    """As the target chooses, and then with each of its tactics up to the first that fails.

    A tactic may refuse a case, as a config may be pruned.
    """
    operation = operation_of(target, case)
    check = functools.cache(lambda: make_check(case, operation))
    own = _with_each_config(case, target, operation, check)
    if not getattr(target, "tactics", None) or own.status not in ("pass", "inconclusive"):
        return own
    if case.split is not None and case.split.transport != "in-turn":
        return replace(own, remarks=(*own.remarks, "Ranks that ran as processes took no tactic but their own choice"))
    results, statuses = [own], {}
    for name in target.tactics:  # type: ignore[attr-defined]
        with _announced(name):
            result = _with_each_config(case, with_tactic(target, name), operation, check)
        statuses[name] = result.status
        if result.status != "skip":
            results.append(
                result if result.status == "pass" else replace(result, reason=of_tactic(result.reason, name))
            )
        if result.is_failure or result.status == "oom":
            return replace(results[-1], tactics=statuses)
    configs: dict[str, list[str]] = {}
    for kernel, labels in (item for each in results for item in (each.configs or {}).items()):
        configs[kernel] = list(dict.fromkeys((*configs.get(kernel, ()), *labels)))
    return replace(
        max(results, key=_severity),
        tactics=statuses,
        configs=configs or None,
        remarks=tuple(dict.fromkeys(remark for each in results for remark in each.remarks)),
        digest=own.digest and joined(each.digest for each in results),
    )


@contextlib.contextmanager
def _announced(tactic: str) -> Iterator[None]:
    """So that a hang or a segfault can be laid at its door."""
    sweep().on_tactic(tactic)
    try:
        yield
    finally:
        sweep().on_tactic("")


def _severity(result: Result) -> tuple[bool, float]:
    return result.status != "pass", result.budget_used or 0


def _with_each_config(case: Case, target: Target, operation: Operation, check: Callable[[], Check]) -> Result:
    """With each autotune config in turn, up to the first that does not pass."""
    results: list[Result] = []
    judged: dict[str, dict[str, None]] = defaultdict(dict)
    reference_calls.clear()
    launches().raised.clear()
    with contextlib.closing(sweep().rounds(case.id)) as rounds:
        for _ in rounds:
            results.append(_one_round(case, target, check))
            configs, is_after_a_trial = sweep().in_round, sweep().is_after_a_trial
            if sweep().is_first_config:
                first_config_digest = results[-1].digest
            for kernel, labels in configs.items() if results[-1].is_judged else ():
                judged[kernel] |= dict.fromkeys(labels)
            if results[-1].status != "pass":
                break
    result = max(results, key=_severity)
    if result.is_failure and configs:
        used = "; ".join(f"{kernel} with {' and '.join(labels)}" for kernel, labels in configs.items())
        result = replace(result, reason=f"{result.reason}\nAutotune config: {used}.")
        if is_after_a_trial:
            result = result.explained_by("autotune trial", _NEEDS_A_RESET)
    if result.status == "pass":  # the first config's bits do not depend on which was the fastest
        result = replace(result, digest=first_config_digest, remarks=_remarks(case, target, operation))
    return replace(result, configs={kernel: list(labels) for kernel, labels in judged.items()} or None)


def _one_round(case: Case, target: Target, check: Callable[[], Check]) -> Result:
    try:
        with _interpreter_allowance(case):
            verdict = check().run(target)
            if verdict.looser_contract:
                verdict = with_advice(verdict, lambda: check().nudged().run(target))
    except Ended as ended:
        if ended.refusal and _limit_passed(case, target):
            return Result(case, "skip", "one past a declared limit, and refused cleanly", declined=True)
        return _past_limit(Result(case, ended.status, ended.reason, ended.signature), target)
    except (RuntimeError, MemoryError) as error:
        if reason := out_of_memory(error):
            return Result(case, "oom", reason)
        raise
    result = Result(
        case=case,
        status=verdict.status,
        reason=verdict.reason,
        code=verdict.code,
        output=verdict.output,
        signature=verdict.cause,
        explanation=verdict.explanation,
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
    return _past_limit(result, target)


def _interpreter_allowance(case: Case) -> contextlib.AbstractContextManager[None]:
    """A kernel with a program for each token would take minutes over a thin case, and be blamed for a hang."""
    if case.tokens <= min(CHUNK_TOKENS):
        return contextlib.nullcontext()
    excuse = f"a batch of over {min(CHUNK_TOKENS):,} tokens would take the interpreter too long; a GPU judges it"
    return launches().interpreting_within(_THIN_SECONDS, excuse)


def _limit_passed(case: Case, target: Target) -> str | None:
    return target.supports.refusal(replace(case, past_limit=False))


def _past_limit(result: Result, target: Target) -> Result:
    """A failure there is first of all a missing refusal."""
    if not result.is_failure or not (limit := _limit_passed(result.case, target)):
        return result
    rule = (
        f"This case is one past what the target declares ({limit}). There it must be right, or refuse: "
        "raise moecheck.Unsupported, ValueError, AssertionError or RuntimeError."
    )
    if result.status == "fail":
        return result.explained_by(PAST_A_LIMIT, rule)
    return replace(result, reason=f"{result.reason}\n{rule}")


def _remarks(case: Case, target: Target, operation: Operation) -> tuple[str, ...]:
    found = [
        f"A launch of {kernel} raised {error}, and the target carried on without it"
        for kernel, error in launches().raised.items()
    ]
    if (answer := operation.reference) in reference_calls:
        found.append(f"The target called moecheck.reference.{answer}, so the reference may be all that was judged")
    if getattr(target, "batch_invariant", False) and (remark := why_unchecked(case)):
        found.append(remark)
    return tuple(found)
