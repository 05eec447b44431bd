"""Putting a target that implements one stage through a case."""

from dataclasses import replace
from typing import Any

import torch

from moecheck import oracle
from moecheck.core.alignment import AlignProblem
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.stages import RouteProblem, Stage
from moecheck.core.target import Target
from moecheck.core.tensors import named_tensors
from moecheck.harness.advising import nudged
from moecheck.harness.calling import Clock, Ended, in_target, kept, require_intact
from moecheck.harness.digest import digest
from moecheck.harness.guards import Guarded
from moecheck.inputs import stage_inputs
from moecheck.oracle import Verdict


def _tensors(output: Any, count: int) -> bool:
    is_sequence = isinstance(output, tuple | list) and len(output) == count
    return is_sequence and all(isinstance(each, torch.Tensor) for each in output)


def _judge_route(p: RouteProblem, output: Any, precision: Precision) -> Verdict:
    if not _tensors(output, 2):
        return Verdict("fail", "The target must return two tensors: topk_ids and topk_weights.", "form")
    dtype = p.logits.dtype if "routing_weight" in precision.rounds else torch.float32
    verdict = oracle.judge_routing(p.router, p.logits, output[0], output[1], p.bias, dtype)
    return replace(verdict, cause=verdict.test and f"router {verdict.test}")


def _judge_align(p: AlignProblem, output: Any, _: Precision) -> Verdict:
    if not _tensors(output, 3):
        return Verdict("fail", "The target must return three tensors: sorted ids, block experts and count.", "form")
    return oracle.judge_alignment(p, output)


STAGES = {
    stage.name: stage
    for stage in (
        Stage("route", stage_inputs.route_problem, _judge_route),
        Stage("align", stage_inputs.align_problem, _judge_align),
        Stage("lora", stage_inputs.lora_problem, oracle.judge_lora),
        Stage("project", stage_inputs.project_problem, oracle.judge_projection),
        Stage("activate", stage_inputs.activate_problem, oracle.judge_activation),
        Stage("combine", stage_inputs.combine_problem, oracle.judge_combination),
    )
}


def stage_of(target: Target, case: Case) -> Stage:
    own = getattr(target, "stage", None)
    return own if isinstance(own, Stage) else STAGES[case.stage]


class StageCheck:
    def __init__(self, case: Case, home: torch.device, device: torch.device, clock: Clock, nudge: bool = False) -> None:
        """The target runs on `device`, and the oracle on `home`."""
        self._case, self._home, self._device, self._clock = case, home, device, clock
        self._nudge = nudge

    def nudged(self) -> "StageCheck":
        return StageCheck(self._case, self._home, self._device, self._clock, nudge=True)

    def run(self, target: Target) -> Verdict:
        stage = stage_of(target, self._case)
        problem = stage.problem(self._case, self._home)
        if self._nudge:
            problem = nudged(problem)
        guarded = Guarded(problem, self._device)
        with in_target(self._device, self._clock):
            layer = target.prepare(guarded.problem)
            # On a GPU a repeat costs nothing, and may show a race.
            calls = 2 if self._device.type == "cuda" or target.deterministic else 1
            first, *others = [kept(layer(guarded.problem), guarded) for _ in range(calls)]
        require_intact(guarded)
        verdict = _judged(stage, problem, first, target)
        # Two right alignments differ only where they are free to, so their counts stand for them.
        verdict = replace(
            verdict, digest=digest(first[2].long().flatten() if stage.name == "align" and verdict else first)
        )
        if verdict.status == "fail" or not others or _same_bits(first, others[0]):
            return verdict
        if (again := _judged(stage, problem, others[0], target)).status == "fail":
            return replace(again, reason=f"The first call was right, but not a repeat of it. {again.reason}")
        if target.deterministic and stage.name != "align":  # whose order within a group is free
            raise Ended("fail", "The target promises equal bits, but a repeat changed some.", "not repeatable")
        return verdict


def _judged(stage: Stage, problem: Any, output: Any, target: Target) -> Verdict:
    verdict = stage.judge(problem, output, target.precision)
    if not isinstance(verdict, Verdict):
        raise InputError(f"the judge of the {stage.name} stage must return a moecheck.Verdict; got {verdict!r:.60}")
    return verdict


def _same_bits(first: Any, second: Any) -> bool:
    ours, theirs = dict(named_tensors(first)), dict(named_tensors(second))
    return ours.keys() == theirs.keys() and all(
        (a.shape, a.dtype) == (b.shape, b.dtype) and bool(((a == b) | (a.isnan() & b.isnan())).all())
        for a, b in zip(ours.values(), theirs.values(), strict=True)
    )
