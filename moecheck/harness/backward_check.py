"""A forward and a backward pass in guarded memory, and the verdicts on the output and on the gradients."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import Layer, Target
from moecheck.harness.advising import nudged
from moecheck.harness.calling import Clock, Ended, in_target, kept, require_intact
from moecheck.harness.digest import digest, joined
from moecheck.harness.guards import Guarded
from moecheck.harness.parallel.parts import describe_rank, owed_by
from moecheck.inputs.generate import backward_problem, later_call
from moecheck.oracle import Verdict
from moecheck.oracle.gradients import expect_gradients
from moecheck.oracle.sampled import expect_any_size
from moecheck.records.result import Detail

_OVERWRITTEN = "It is right if no other call comes before its backward pass: something that it saved is overwritten."


class _Outcome(NamedTuple):
    output: Any
    gradients: dict[str, Tensor | None]

    @property
    def digest(self) -> str | None:
        return digest([self.output, *self.gradients.values()])


@dataclass
class BackwardCheck:
    """A split's ranks run in turn. Each owes the gradients of its own part, which add up to the layer's."""

    case: Case
    problem: Problem
    device: torch.device
    clock: Clock
    detail: Detail
    _expected: dict[tuple[BackwardProblem, Precision], tuple[Any, Any]] = field(default_factory=dict, init=False)

    def nudged(self) -> "BackwardCheck":
        return replace(self, problem=nudged(self.problem), detail="cause")

    def run(self, target: Target) -> Verdict:
        verdicts = []
        for where, calls in self._ranks:
            verdicts.append(self._on_one_rank(target, calls))
            if verdicts[-1].status == "fail":
                return replace(verdicts[-1], reason=where + verdicts[-1].reason)
        return replace(_nearest(verdicts), digest=joined(each.digest for each in verdicts))

    @functools.cached_property
    def _ranks(self) -> list[tuple[str, list[BackwardProblem]]]:
        case, p = self.case, self.problem
        if case.split is None:
            layers = [p, *(later_call(case, p, number) for number in range(len(case.calls)))]
            return [("", [backward_problem(case, layer, number) for number, layer in enumerate(layers)])]
        split = case.split
        return [
            (f"{describe_rank(p.experts, split, rank)}: ", [backward_problem(case, owed_by(p, split, rank))])
            for rank in range(split.world)
        ]

    def _on_one_rank(self, target: Target, calls: list[BackwardProblem]) -> Verdict:
        layer, guards = self._prepared(target, calls)
        outcomes = self._passes(layer, guards)
        verdicts = []
        for number, (b, outcome) in enumerate(zip(calls, outcomes, strict=True)):
            verdicts.append(self._judged(target, b, outcome))
            if verdicts[-1].status == "fail":
                failure = self._among_calls(verdicts[-1], target, number, b) if calls[1:] else verdicts[-1]
                return replace(failure, digest=outcome.digest)
        if self.device.type == "cuda" or target.deterministic:
            if (again := self._passes(layer, guards[:1])[0]).digest != outcomes[0].digest:
                if (other := self._judged(target, calls[0], again)).status == "fail":
                    return replace(other, reason=f"The first call was right, but not a repeat of it. {other.reason}")
                if target.deterministic:
                    raise Ended("fail", "The target promises equal bits, but a repeat changed some.", "not repeatable")
        return replace(_nearest(verdicts), digest=joined(each.digest for each in outcomes))

    def _prepared(self, target: Target, calls: list[BackwardProblem]) -> tuple[Layer, list[Guarded[BackwardProblem]]]:
        """All calls have the first's weights and adapters, since the layer may hold on to those."""
        guards = [Guarded(each, self.device) for each in calls]
        first = guards[0].problem.layer
        for guarded in guards:
            layer = guarded.problem.layer.with_projections(lambda name, _: first.projections[name])
            guarded.problem = replace(guarded.problem, layer=layer)
            for leaf in guarded.problem.leaves.values():
                leaf.requires_grad_()
        with in_target(self.device, self.clock), torch.enable_grad():
            return target.prepare(first), guards

    def _passes(self, layer: Layer, guards: list[Guarded[BackwardProblem]]) -> list[_Outcome]:
        """All forward passes and then the backward ones from the last, as in a model of several layers."""
        with in_target(self.device, self.clock), torch.enable_grad():
            outputs = [(output := layer(each.problem.layer), kept(output, each)) for each in guards]
            outcomes = []
            for guarded, (output, copy) in zip(guards[::-1], outputs[::-1], strict=True):
                gradients = guarded.problem.pulled_back(output)
                outcomes.append(_Outcome(copy, {name: kept(each, guarded) for name, each in gradients.items()}))
        for guarded in guards:
            require_intact(guarded)
        return outcomes[::-1]

    def _judged(self, target: Target, b: BackwardProblem, outcome: _Outcome) -> Verdict:
        key, diagnose = (b, target.precision), self.detail != "status"
        if key not in self._expected:
            self._expected[key] = expect_any_size(b.layer, target.precision), expect_gradients(b, target.precision)
        of_output, of_gradients = self._expected[key]
        forward = of_output.judge(outcome.output, diagnose=diagnose, all_witnesses=self.detail == "figures")
        if forward.status == "fail":
            return replace(forward, reason=f"The forward pass is wrong. {forward.reason}")
        backward = of_gradients.judge(outcome.gradients, diagnose)
        if backward.status == "fail":
            return backward
        return replace(_nearest([forward, backward]), accuracy=forward.accuracy, profile=forward.profile)

    def _among_calls(self, failure: Verdict, target: Target, number: int, b: BackwardProblem) -> Verdict:
        reason = f"In call {number + 1} of {len(self.case.calls) + 1}: {failure.reason}"
        failure = replace(failure, reason=reason, looser_contract="")
        try:
            alone = self._judged(target, b, self._passes(*self._prepared(target, [b]))[0])
        except Ended:  # the failure stands, whatever becomes of its diagnosis
            return failure
        if alone.status == "fail":
            return failure
        reason = f"{reason.removesuffix(failure.explanation).strip()} {_OVERWRITTEN}"
        return replace(failure, reason=reason, cause="stale state", explanation=_OVERWRITTEN)


def _nearest(verdicts: list[Verdict]) -> Verdict:
    """One that is inconclusive, or else the one that came nearest to failing."""
    return max(verdicts, key=lambda each: (not each, each.budget_used or 0))
