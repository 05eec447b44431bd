"""Looking into one failure: is it flaky, how small can it get, what sets it apart, and what is its cause?"""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from moecheck.core.conditions import holds
from moecheck.core.supports import Supports
from moecheck.fuzz.diagnosing import diagnosed, grown, with_that_cause, without_cause
from moecheck.fuzz.findings import Findings
from moecheck.fuzz.neighbours import Neighbours, Run
from moecheck.fuzz.separating import kinds_in, met_by, separating_condition, ways_out_of
from moecheck.fuzz.shrinking import shrink
from moecheck.fuzz.wording import in_words
from moecheck.records.finding import Finding
from moecheck.records.result import Result

_REPEATS, _FLAKY_REPEATS = 8, 24
# The shares of the time by which shrinking, growing again and repeating must be done. The condition gets the rest.
_SHRUNK_BY, _GROWN_BY, _REPEATED_BY = 0.5, 0.7, 0.8


def investigate(
    finding: Finding, run: Run, seconds: float, supports: Supports, known: Sequence[Finding] = ()
) -> Finding:
    """The few calls that confirm a cause are made even if they go past the time, unless there is none at all."""
    began, failure = time.monotonic(), finding.result
    finding = replace(finding, investigated=True)
    if seconds <= 0:
        return replace(finding, result=without_cause(failure))

    def repeat(result: Result, times: int, share: float) -> tuple[int, int]:
        runs = failed = 1
        while runs < times and time.monotonic() < began + share * seconds:
            runs, failed = runs + 1, failed + run(result.case, "status").is_failure
        return runs, failed

    runs, failed = repeat(failure, 2, 1)
    if failed < runs:
        runs, failed = repeat(failure, _FLAKY_REPEATS, _SHRUNK_BY / 2)
        runs += 1
        if failed == 1:  # it needs luck, or the cases that its process ran before
            return replace(finding, runs=runs, failed=1)
    is_steady = failed == runs
    tries = 1 if is_steady else min(8, math.ceil(3 * runs / failed))
    neighbours = Neighbours(failure, run, supports, began + _GROWN_BY * seconds, tries)
    failure = _past_known_bugs(failure, known, neighbours)
    shrunk = shrink(failure, neighbours.result, began + _SHRUNK_BY * seconds - time.monotonic(), supports)
    if shrunk is not failure and (described := run(shrunk.case, "cause")).kind == shrunk.kind:
        shrunk = described
    roomy = grown(shrunk.case, neighbours)
    result = diagnosed(shrunk, roomy, neighbours, run)

    again = repeat(shrunk, _REPEATS if is_steady else _FLAKY_REPEATS, _REPEATED_BY)
    if is_steady or again[1] < again[0]:
        runs, failed = again
    neighbours.deadline = began + seconds
    condition = separating_condition(shrunk, roomy, neighbours)
    if result.kind == ("fail", "") and (cause := replace(finding, result=result).cause):
        condition |= with_that_cause(kinds_in(condition), cause, roomy, neighbours, run)
    conditions = (met_by(condition, failure.case),)
    return replace(
        finding, result=result, runs=runs, failed=failed, conditions=conditions, condition=in_words(conditions)
    )


def _past_known_bugs(failure: Result, known: Sequence[Finding], neighbours: Neighbours) -> Result:
    """A case may have two bugs, and would shrink to the known one. If it also fails without that, it has a second."""
    case = failure.case
    for condition in (each for finding in known if finding.cause for each in finding.conditions if holds(each, case)):
        for changes in ways_out_of(condition, case):
            other = neighbours.changed(case, changes)
            if other and not any(each.covers(other) for each in known) and neighbours.fails(case, changes):
                return neighbours.result(other)
    return failure


def findings_among(results: Iterable[Result], run: Run, supports: Supports, seconds: float) -> list[Finding]:
    """Group the failures that no ledger knows. Each that is investigated may take half of the `seconds` left."""

    def work(result: Result) -> tuple[bool, int]:  # failures with a cause first: they have one bug and not two
        case = result.case
        return not result.signature, (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate

    findings = Findings()
    for failure in sorted((each for each in results if each.is_failure and each.known is None), key=work):
        findings.offer(failure)
    deadline = time.monotonic() + seconds
    while findings.waiting and (left := deadline - time.monotonic()) > seconds / 8:
        first = findings.waiting[0]
        share = 0 if first.result.status == "timeout" else left if len(findings.waiting) == 1 else left / 2
        findings.settle(investigate(first, run, share, supports, findings.found))
    findings.settle_unshrunk()
    return findings.found
