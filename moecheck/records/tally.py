"""What a run's results add up to, in a fixed amount of memory."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any

from moecheck.records.result import FAILURES, REASONS, STATUSES, Result

_MOST_REASONS = 40


class Tally:
    def __init__(self) -> None:
        self._statuses: Counter[str] = Counter()
        self.reasons: Counter[tuple[str, str]] = Counter()  # of the cases that were not judged
        self.known: Counter[str] = Counter()  # failures, by the entry of the ledger that excuses them
        self.kernels: Counter[str] = Counter()  # judged cases that launched each
        self.configs: dict[str, Counter[str]] = defaultdict(Counter)  # judged cases, by autotuned kernel and config
        self.tactics: Counter[str] = Counter()  # judged cases of each that was tried
        self.remarks: Counter[str] = Counter()
        self.limits: dict[str, Any] = {}  # fields of `Supports` that the target keeps to without declaring them
        self.accepted = self.judged = self.failures = self.sampled = self.leaks = 0
        self.seconds = self.compile_seconds = 0.0
        self.peak_bytes = 0
        self._with_work = self._passed_with_work = 0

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
        self._with_work += result.has_work
        self._passed_with_work += result.has_work and result.status == "pass"
        self.limits |= result.limits or {}
        self.remarks.update(
            each for each in result.remarks if each in self.remarks or len(self.remarks) < _MOST_REASONS
        )
        for kernel, labels in (result.configs or {}).items():
            self.configs[kernel].update(labels)
        for name, status in (result.tactics or {}).items():
            self.tactics[name] += status == "pass" or status in FAILURES
        if result.known is not None:
            self.known[result.known] += 1
        if result.status in ("pass", "fail"):
            self.kernels.update(result.kernels)
        if not result.is_judged:
            key = result.status, REASONS.get(result.code, result.reason)
            self.reasons[
                key if key in self.reasons or len(self.reasons) < _MOST_REASONS else (result.status, "other reasons")
            ] += 1

    @property
    def total(self) -> int:
        return self._statuses.total()

    @property
    def counts(self) -> dict[str, int]:
        return {status: self._statuses[status] for status in STATUSES if self._statuses[status]}

    def shortfall(self, min_judged: float, may_be_empty: bool = False) -> str:
        """Why too little was judged for a pass to mean much; empty if enough was.

        `may_be_empty` is for cases that the user gave one by one, such as a saved failure with no tokens.
        """
        if not self.judged or self.judged < min_judged * self.accepted:
            needs = f"a pass needs {min_judged:.0%}, and at least one"
            return f"{self.judged} of the {self.accepted} cases accepted were judged; {needs}."
        if self.failures or self._passed_with_work or (may_be_empty and not self._with_work and not self.known):
            return ""
        if self.known:
            return "No case with anything to compute passed: the ledger excuses all that were judged."
        return "Only cases with nothing to compute were judged."

    def missing_kernels(self, required: Collection[str]) -> list[str]:
        launched = ", ".join(sorted(self.kernels)) or "none"
        missing = sorted(set(required) - set(self.kernels))
        return [f"No judged case launched the kernel {name}. Those launched: {launched}." for name in missing]

    def notes(self) -> list[str]:
        """What a reader should know before trusting the verdict."""
        found = [f"{remark} ({cases} of the cases)." for remark, cases in self.remarks.items()]
        for kernel, cases in self.configs.items():
            if cases and 2 * (fewest := min(cases.values())) < (most := max(cases.values())):
                found.append(
                    f"Some of the {len(cases)} autotune configs of {kernel} were judged on only {fewest} of its {most} "
                    "cases. `check --all-configs` runs each on every case for which it is not pruned."
                )
        if judged := ", ".join(f"{name} ×{cases}" for name, cases in self.tactics.items() if cases):
            found.append(f"Tactics judged, beside the target's own choice: {judged}.")
        if unjudged := ", ".join(name for name, cases in self.tactics.items() if not cases):
            found.append(f"Tactics that no case judged: {unjudged}.")
        if self.limits:
            line = ", ".join(f"{name}={value!r}" for name, value in self.limits.items())
            found.append(f"The target refuses what these limits leave out. Add to its declaration: Supports({line})")
        return found

    def __str__(self) -> str:
        known = f" ({self.known.total()} of the failures known)" * bool(self.known)
        return (", ".join(f"{number} {status}" for status, number in self.counts.items()) or "no cases") + known
