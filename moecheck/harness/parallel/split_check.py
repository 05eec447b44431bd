"""Judging each rank's part of a split case, and then their sum against the whole layer."""

from dataclasses import dataclass, replace

import torch

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem
from moecheck.core.target import Target
from moecheck.harness.advising import nudged
from moecheck.harness.calling import Clock
from moecheck.harness.digest import digest
from moecheck.harness.parallel.in_turn import run_in_turn
from moecheck.harness.parallel.parts import describe_rank, owed_by
from moecheck.harness.parallel.processes import RankProcesses
from moecheck.oracle.ranks import Ranks
from moecheck.oracle.verdict import Verdict


@dataclass(frozen=True)
class SplitCheck:
    case: Case
    whole: Problem
    device: torch.device
    clock: Clock
    processes: RankProcesses | None
    all_witnesses: bool = False  # for the sum, whose figures a report shows

    def nudged(self) -> "SplitCheck":
        """Its ranks run in turn, since processes build their own inputs."""
        assert self.case.split is not None
        case = replace(self.case, split=replace(self.case.split, transport="in-turn"))
        return SplitCheck(case, nudged(self.whole), self.device, self.clock, None)

    def run(self, target: Target) -> Verdict:
        split, whole = self.case.split, self.whole
        assert split is not None
        if split.transport == "in-turn":
            outputs, total = run_in_turn(target, whole, split, self.device, self.clock)
        elif self.processes is None:
            raise InputError(f"split.transport {split.transport} needs processes, which load the target by its name")
        else:
            outputs, total = self.processes.run(self.case, whole.x.device, self.clock)

        ranks, verdicts = Ranks(whole, target.precision, split.tp if split.sharded_adapters else 1), []
        for rank, output in enumerate(outputs):
            verdicts.append(ranks.judge_part(owed_by(whole, split, rank), output))
            if verdicts[-1].status == "fail":
                where = describe_rank(whole.experts, split, rank)
                return replace(verdicts[-1], reason=f"{where}: {verdicts[-1].reason}")
        verdict = ranks.expect_sum().judge(total, all_witnesses=self.all_witnesses)
        if verdict.status == "fail":
            return replace(verdict, reason=f"Each rank's part passes, but not their sum. {verdict.reason}")
        nearest = max([verdict, *verdicts], key=lambda each: (not each, each.budget_used or 0))
        return replace(nearest, accuracy=verdict.accuracy, profile=verdict.profile, digest=digest(list(outputs)))
