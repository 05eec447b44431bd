"""Adding up the measurements."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from moecheck.fuzz.faults import Fault
from moecheck.fuzz.faults.measuring import BASELINES, DECLARED, ORACLE, Judge, Sighting
from moecheck.fuzz.faults.rules import RULES
from moecheck.records.result import Result


@dataclass(frozen=True)
class Detection:
    """How a fault fared on a set of cases."""

    failures: int
    right: int  # failures whose diagnosis names one of its causes
    wrong: tuple[str, ...]  # the other causes that were named

    @classmethod
    def of(cls, fault: Fault, results: Sequence[Result]) -> "Detection":
        named = Counter("crash" if each.status == "crash" else each.signature for each in results if each.is_failure)
        wrong = tuple(cause for cause in named if cause and cause not in fault.causes)
        return cls(named.total(), sum(named[cause] for cause in fault.causes), wrong)

    @property
    def diagnosed(self) -> bool:
        """At least half of its failures get the right cause, and none a wrong one."""
        return self.failures > 0 and 2 * self.right >= self.failures and not self.wrong


def best_judges(faulty: Sequence[Sighting]) -> dict[str, Judge]:
    """The oracle, and each rule with the baseline against which it catches the most."""
    catches = Counter(judge for sighting in faulty for judge in sighting.rejected_by)
    rules: dict[str, Judge] = {
        rule: max(((rule, each) for each in BASELINES), key=catches.__getitem__) for rule in RULES
    }
    return {ORACLE: ORACLE, DECLARED: DECLARED} | rules


def rejected_share(sightings: Sequence[Sighting], judge: Judge) -> float | None:
    return sum(judge in each.rejected_by for each in sightings) / len(sightings) if sightings else None
