"""A finding: the failures that come from one bug."""

from dataclasses import dataclass

from moecheck.core.case import Case
from moecheck.core.conditions import Condition, holds
from moecheck.records.result import Result

SYMPTOMS = ("not finite", "out of bounds")  # seen and not inferred, and possible beside any cause


@dataclass(frozen=True)
class Finding:
    result: Result  # of the smallest case found, with the cause that larger ones confirmed
    original: Case
    cases: int = 1  # how many failed in this way
    runs: int = 1  # of the smallest case, of which `failed` did
    failed: int = 1
    investigated: bool = False  # not if the campaign was stopped first
    condition: str = ""  # `conditions` in words, such as "fails only with adapters"
    members: tuple[str, ...] = ()  # the ids of the first of its cases
    conditions: tuple[Condition, ...] = ()  # each of its cases meets one; none if they were not looked for
    seen_as: tuple[str, ...] = ()  # the causes that single cases of it were given

    @classmethod
    def of(cls, failure: Result) -> "Finding":
        return cls(failure, failure.case, members=(failure.case.id,), seen_as=(failure.signature,))

    @property
    def flaky(self) -> bool:
        return self.failed < self.runs

    @property
    def cause(self) -> str:
        return "" if self.result.signature in SYMPTOMS else self.result.signature

    def covers(self, case: Case) -> bool:
        return any(holds(condition, case) for condition in self.conditions)
