"""From many failures to a few findings, each shrunk, and marked if it is flaky."""

import math
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from moecheck.core.case import Case
from moecheck.core.supports import Supports
from moecheck.fuzz.result import Result
from moecheck.fuzz.shrinking import contains, shrink

_MOST_WAITING = 8  # failures of one status with no known cause; each might be a bug of its own
_REPEATS, _FLAKY_REPEATS = 8, 24


@dataclass(frozen=True)
class Finding:
    result: Result  # of the smallest case found
    original: Case
    cases: int = 1  # how many failed in this way
    runs: int = 1  # of the smallest case, of which `failed` did
    failed: int = 1
    investigated: bool = False  # not if the campaign was stopped first
    condition: str = ""  # what sets its cases apart from passing ones, such as "fails only with adapters"
    members: tuple[str, ...] = ()  # the ids of the first of its cases

    @property
    def flaky(self) -> bool:
        return self.failed < self.runs

    def explains(self, failure: Result) -> bool:
        """Failures with a cause go by that. One without goes to a finding whose case it contains."""
        if failure.signature:
            return (failure.status, failure.signature) == (self.result.status, self.result.signature)
        return failure.status == self.result.status and contains(failure.case, self.result.case)


class Findings:
    """A failure that no finding explains waits here until someone investigates it."""

    def __init__(self) -> None:
        self.found: list[Finding] = []
        self.waiting: list[Finding] = []
        self._unnamed = 0

    @property
    def causes(self) -> frozenset[str]:
        return frozenset(each.result.signature for each in self.found) - {""}

    def offer(self, failure: Result) -> None:
        """Two bugs at once have no known cause. So the 1st, 2nd, 4th … such failure is looked into in any case."""
        if not failure.signature and self.causes:
            self._unnamed += 1
            if self._unnamed.bit_count() == 1:
                self.waiting.append(Finding(failure, failure.case))
                return
        self._place(Finding(failure, failure.case))

    def settle(self, investigated: Finding) -> None:
        """Of the first that waits, which stayed there meanwhile so that more of its kind could join it."""
        new, others, self.waiting = replace(investigated, cases=self.waiting[0].cases), self.waiting[1:], []
        if not self._join(self.found, new):
            unnamed = [each for each in self.found if not each.result.signature and new.explains(each.result)]
            self.found = [each for each in self.found if each not in unnamed]
            self.found.append(replace(new, cases=new.cases + sum(each.cases for each in unnamed)))
        for each in others:
            self._place(each)

    def settle_unshrunk(self) -> None:
        while self.waiting:
            self.settle(self.waiting[0])

    def _place(self, new: Finding) -> None:
        if self._join(self.found, new) or self._join(self.waiting, new):
            return
        alike = [
            n
            for n, each in enumerate(self.waiting)
            if (each.result.status, each.result.signature) == (new.result.status, "")
        ]
        if not new.result.signature and len(alike) >= _MOST_WAITING:
            self.waiting[alike[-1]] = replace(self.waiting[alike[-1]], cases=self.waiting[alike[-1]].cases + new.cases)
        else:
            self.waiting.append(new)

    @staticmethod
    def _join(among: list[Finding], new: Finding) -> bool:
        for n, each in enumerate(among):
            if each.explains(new.result):
                among[n] = replace(each, cases=each.cases + new.cases)
                return True
        return False


def investigate(
    finding: Finding, run: Callable[[Case], Result], seconds: float, supports: Supports, known: Collection[str] = ()
) -> Finding:
    """Shrink it, and repeat the result to see whether it fails every time."""
    finding = replace(finding, investigated=True)
    deadline, failure = time.monotonic() + seconds, finding.result

    def repeat(result: Result, times: int, until: float) -> tuple[int, int]:
        runs = failed = 1
        while runs < times and time.monotonic() < until:
            runs, failed = runs + 1, failed + run(result.case).is_failure
        return runs, failed

    runs, failed = repeat(failure, 2, deadline)
    if failed < runs:
        runs, failed = repeat(failure, _FLAKY_REPEATS, deadline - seconds / 2)
        runs += 1
        if failed == 1:  # it needs luck, or the cases that its process ran before
            return replace(finding, runs=runs, failed=1)
    tries = 1 if failed == runs else min(8, math.ceil(3 * runs / failed))
    shrunk = shrink(failure, run, deadline - time.monotonic() - seconds / 10, supports, tries, known)
    if shrunk is not failure or failed == runs:
        again = repeat(
            shrunk, _REPEATS if failed == runs else _FLAKY_REPEATS, min(deadline, time.monotonic() + seconds / 10)
        )
        runs, failed = again if failed == runs or again[1] < again[0] else (runs, failed)
    return replace(finding, result=shrunk, runs=runs, failed=failed)


def findings_among(
    results: Iterable[Result], run: Callable[[Case], Result], supports: Supports, seconds: float
) -> list[Finding]:
    """Group the failures that no ledger knows, and share `seconds` among the groups for shrinking."""

    def work(result: Result) -> tuple[bool, int]:  # failures with a cause first, so that the others can join them
        case = result.case
        return not result.signature, (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate

    findings = Findings()
    for failure in sorted((each for each in results if each.is_failure and each.known is None), key=work):
        findings.offer(failure)
    deadline = time.monotonic() + seconds
    while findings.waiting:
        first = findings.waiting[0]
        kinds = len({each.result.signature for each in findings.waiting})
        share = 0 if first.result.status == "timeout" else (deadline - time.monotonic()) / kinds
        findings.settle(investigate(first, run, share, supports, findings.causes))
    return findings.found
