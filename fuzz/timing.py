"""Adding the target's speed to a result that passed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from moecheck.core.case import Case
from moecheck.core.stopwatch import time_layer
from moecheck.core.target import Target
from moecheck.core.tensors import map_tensors
from moecheck.files.building import build
from moecheck.fuzz.calling import Clock, Ended, in_target
from moecheck.fuzz.result import Result
from moecheck.fuzz.stages import stage_of
from moecheck.oracle import Verdict
from moecheck.oracle.sampled import expect_any_size


def timed(result: Result, target: Target, device: torch.device, clock: Clock) -> Result:
    """A split has no one time. Nor does a call get one unless its own output passes."""
    case = result.case
    if result.status != "pass" or case.split or not case.tokens:
        return result
    problem, judge = _problem(case, target, device)
    given = map_tensors(problem, torch.clone)
    try:
        with in_target(device, clock, poisoned=False):
            timing, in_graph, output = time_layer(target.prepare(given), given, device)
    except Ended as ended:
        return replace(result, reason=f"Not timed: {ended.reason}")
    if (verdict := judge(output)).status == "fail" and not in_graph:  # a graph is more than the target promised
        reason = f"The first call was right, but not the last of those that were timed. {verdict.reason}"
        return replace(result, status="fail", reason=reason, signature=verdict.cause, budget_used=verdict.budget_used)
    if not verdict:
        return replace(result, reason=f"Not timed, since the output of the timed call is no pass: {verdict.reason}")
    figures = {"microseconds": round(timing.median, 1), "spread": round(timing.spread, 1), "in_graph": in_graph}
    return replace(result, timing=figures)


def _problem(case: Case, target: Target, device: torch.device) -> tuple[Any, Callable[[Any], Verdict]]:
    if case.stage == "layer":
        p = build(case, device)
        return p, lambda output: expect_any_size(p, target.precision).judge(output)
    stage = stage_of(target, case)
    problem = stage.problem(case, device)
    return problem, lambda output: stage.judge(problem, output, target.precision)
