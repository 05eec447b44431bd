"""A case with a backward pass: its calls on each rank."""

import functools
from dataclasses import dataclass, replace

import torch

from moecheck.core.case import Case
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.harness.advising import nudged
from moecheck.harness.backward_calls import BackwardCalls, nearest
from moecheck.harness.calling import Clock
from moecheck.harness.digest import joined
from moecheck.harness.parallel.parts import describe_rank, owed_by
from moecheck.inputs.generate import backward_problem, later_call
from moecheck.oracle import Verdict
from moecheck.records.result import Detail


@dataclass
class BackwardCheck:
    """A split's ranks run in turn. Each owes the gradients of its own part, which add up to the layer's."""

    case: Case
    problem: Problem
    device: torch.device
    clock: Clock
    detail: Detail

    def nudged(self) -> "BackwardCheck":
        return replace(self, problem=nudged(self.problem), detail="cause")

    def run(self, target: Target) -> Verdict:
        verdicts = []
        for rank, calls in enumerate(self._ranks):
            verdicts.append(verdict := calls.run(target))
            if verdict.status == "fail" and self.case.split:
                where = describe_rank(self.problem.experts, self.case.split, rank)
                return replace(verdict, reason=f"{where}: {verdict.reason}")
        return replace(nearest(verdicts), digest=joined(each.digest for each in verdicts))

    @functools.cached_property
    def _ranks(self) -> list[BackwardCalls]:
        case, p = self.case, self.problem
        if case.split is None:
            ranks = [[p, *(later_call(case, p, number) for number in range(len(case.calls)))]]
        else:
            ranks = [[owed_by(p, case.split, rank)] for rank in range(case.split.world)]
        problems = ([backward_problem(case, layer, number) for number, layer in enumerate(each)] for each in ranks)
        return [BackwardCalls(each, self.device, self.clock, self.detail) for each in problems]
