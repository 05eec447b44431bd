"""Judging each rank's part of a split case, and then their sum against the whole layer."""

from dataclasses import replace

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


class SplitCheck:
    def __init__(
        self, case: Case, whole: Problem, device: torch.device, clock: Clock, processes: RankProcesses | None
    ) -> None:
        self._case, self._whole, self._device, self._clock, self._processes = case, whole, device, clock, processes

    def nudged(self) -> "SplitCheck":
        """Its ranks run in turn, since processes build their own inputs."""
        assert self._case.split is not None
        case = replace(self._case, split=replace(self._case.split, transport="in-turn"))
        return SplitCheck(case, nudged(self._whole), self._device, self._clock, None)

    def run(self, target: Target) -> Verdict:
        split, whole = self._case.split, self._whole
        assert split is not None
        if split.transport == "in-turn":
            outputs, total = run_in_turn(target, whole, split, self._device, self._clock)
        elif self._processes is None:
            raise InputError(f"split.transport {split.transport} needs processes, which load the target by its name")
        else:
            outputs, total = self._processes.run(self._case, whole.x.device, self._clock)

        ranks, verdicts = Ranks(whole, target.precision, split.tp if split.sharded_adapters else 1), []
        for rank, output in enumerate(outputs):
            verdicts.append(ranks.judge_part(owed_by(whole, split, rank), output))
            if verdicts[-1].status == "fail":
                where = describe_rank(whole.experts, split, rank)
                return replace(verdicts[-1], reason=f"{where}: {verdicts[-1].reason}")
        verdict = ranks.expect_sum().judge(total)
        if verdict.status == "fail":
            return replace(verdict, reason=f"Each rank's part passes, but not their sum. {verdict.reason}")
        nearest = max([verdict, *verdicts], key=lambda each: (not each, each.budget_used or 0))
        return replace(nearest, accuracy=verdict.accuracy, profile=verdict.profile, digest=digest(list(outputs)))
