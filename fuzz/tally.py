"""What a run's results add up to, in a fixed amount of memory."""

from collections import Counter

from moecheck.fuzz.result import STATUSES, Result

_MOST_REASONS = 40


def reason_in_general(reason: str) -> str:
    """Why a case was not judged, without what is peculiar to that case."""
    if limit := reason.partition("; the memory budget is ")[2]:
        return f"needs more than the memory budget of {limit}"
    return reason.partition(" on tokens ")[0].partition(" of values: ")[0]


class Tally:
    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self.reasons: Counter[tuple[str, str]] = Counter()  # of the cases that were not judged
        self.known: Counter[str] = Counter()  # failures, by the entry of the ledger that excuses them
        self.kernels: Counter[str] = Counter()  # judged cases that launched each
        self.accepted = self.judged = self.failures = self.sampled = self.leaks = 0
        self.seconds = self.compile_seconds = 0.0
        self.peak_bytes = 0
        self._with_work = self._judged_with_work = 0

    def add(self, result: Result) -> None:
        self._statuses[result.status] += 1
        self.accepted += not result.declined
        self.judged += result.is_judged
        self.failures += result.is_failure and result.known is None
        self.sampled += result.sampled_tokens is not None
        self.leaks += result.leaked_bytes > 0
        self.seconds += result.seconds
        self.compile_seconds += result.compile_seconds
        self.peak_bytes = max(self.peak_bytes, result.peak_bytes or 0)
        has_work = result.case.tokens > 0 and result.case.local_experts != ()
        self._with_work += has_work
        self._judged_with_work += has_work and result.is_judged
        if result.known is not None:
            self.known[result.known] += 1
        if result.status in ("pass", "fail"):
            self.kernels.update(result.kernels)
        if not result.is_judged:
            key = result.status, reason_in_general(result.reason)
            self.reasons[
                key if key in self.reasons or len(self.reasons) < _MOST_REASONS else (result.status, "other reasons")
            ] += 1

    @property
    def total(self) -> int:
        return self._statuses.total()

    @property
    def counts(self) -> dict[str, int]:
        return {status: self._statuses[status] for status in STATUSES if self._statuses[status]}

    def shortfall(self, min_judged: float) -> str:
        """Why too little was judged for a pass to mean much; empty if enough was."""
        if not self.judged or self.judged < min_judged * self.accepted:
            needs = f"a pass needs {min_judged:.0%}, and at least one"
            return f"{self.judged} of the {self.accepted} cases accepted were judged; {needs}."
        return (
            "Only cases with nothing to compute were judged." if self._with_work and not self._judged_with_work else ""
        )

    def __str__(self) -> str:
        known = f" ({self.known.total()} of the failures known)" * bool(self.known)
        return (", ".join(f"{number} {status}" for status, number in self.counts.items()) or "no cases") + known
