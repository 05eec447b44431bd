"""What a run's results add up to."""

from collections import Counter
from collections.abc import Sequence

from moecheck.fuzz.result import STATUSES, Result


def exit_status(results: Sequence[Result], min_judged: float) -> int:
    """1 for any failure; 2 if too little was judged for a pass to mean much; else 0."""
    if any(result.is_failure for result in results):
        return 1
    passed, accepted = judged_of_accepted(results)
    return 2 if not passed or passed < min_judged * accepted else 0


def judged_of_accepted(results: Sequence[Result]) -> tuple[int, int]:
    judged = sum(result.status == "pass" or result.is_failure for result in results)
    return judged, sum(not result.declined for result in results)


def counts(results: Sequence[Result]) -> dict[str, int]:
    found = Counter(result.status for result in results)
    return {status: found[status] for status in STATUSES if found[status]}


def distinct_failures(results: Sequence[Result]) -> list[list[Result]]:
    """Failures that look like one bug, together, with the smallest case of each group first."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in sorted((result for result in results if result.is_failure), key=_work):
        groups.setdefault((result.status, result.signature), []).append(result)
    return list(groups.values())


def _work(result: Result) -> int:
    case = result.case
    return (case.tokens * case.top_k + case.experts) * case.hidden * case.intermediate
