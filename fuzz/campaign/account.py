"""All that is known of a campaign's results, and the exit status that follows."""

from typing import Any

from moecheck.fuzz.campaign.settings import Limits
from moecheck.fuzz.findings import Findings
from moecheck.fuzz.search.features import Coverage
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.tally import Tally


class Account:
    """It takes results from workers, from a run that is resumed and from shards alike, and does not grow with them."""

    def __init__(self, ledger: Ledger, limits: Limits) -> None:
        self.ledger, self.limits = ledger, limits
        self.tally, self.coverage, self.findings = Tally(), Coverage(), Findings()
        self.gaps: list[str] = []  # reasons why the run is not whole

    def add(self, result: Result) -> Result:
        """The result, marked if the ledger knows it."""
        result = self.ledger.note(result)
        self.tally.add(result)
        self.coverage.add(result.case, result.is_judged or (result.case.past_limit and result.declined))
        if result.is_failure and result.known is None:
            self.findings.offer(result)
        return result

    def complaints(self) -> list[str]:
        """Why a run with no failure is still no pass."""
        return [
            *self.gaps,
            *filter(None, [self.tally.shortfall(self.limits.min_judged)]),
            *self.tally.missing_kernels(self.limits.required_kernels),
            *(f"The known failure {each.name} looks fixed: remove it from the ledger." for each in self.ledger.fixed()),
        ]

    @property
    def exit_status(self) -> int:
        return 1 if self.tally.failures or self.findings.found else 2 if self.complaints() else 0

    def to_dict(self) -> dict[str, Any]:
        tally = self.tally
        return {
            "cases": tally.total,
            "counts": tally.counts,
            "known": dict(tally.known),
            "findings": [each.result.case.id for each in self.findings.found],
            "kernels": dict(tally.kernels),
            "configs": tally.configs,
            "undeclared_limits": tally.limits,
            "notes": tally.notes(),
            "coverage": self.coverage.summary(),
            "peak_bytes": tally.peak_bytes,
            "complaints": self.complaints(),
            "exit_status": self.exit_status,
        }
