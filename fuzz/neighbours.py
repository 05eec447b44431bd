"""Trying cases that differ a little from a failing one."""

import time
from collections.abc import Callable
from typing import Any

from moecheck.core.case import FROM_A_CHECKPOINT, FROM_AN_ADAPTER, Case, unused_fields
from moecheck.core.errors import InputError
from moecheck.core.resizing import Resizer
from moecheck.core.supports import Supports
from moecheck.records.result import Detail, Result

Run = Callable[[Case, Detail], Result]


class Neighbours:
    """Each case runs once. `failure` is the one that is being looked into."""

    def __init__(self, failure: Result, run: Run, supports: Supports, deadline: float, tries: int = 1) -> None:
        self.deadline = deadline
        self._kind, self._run, self._resizer, self._tries = failure.kind, run, Resizer(supports), tries
        self._first, self._results = failure.case, {failure.case: failure}

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def result(self, case: Case) -> Result:
        """The first of its tries that fails, or else the last."""
        if case not in self._results:
            for _ in range(self._tries):
                self._results[case] = self._run(case, "status")
                if self._results[case].is_failure:
                    break
        return self._results[case]

    def changed(self, case: Case, changes: dict[str, Any]) -> Case | None:
        """With its sizes raised as those changes need. None if that is no other case that the target takes."""
        unused = unused_fields(case.stage)
        try:
            other = self._resizer.aligned(case, {name: value for name, value in changes.items() if name not in unused})
        except InputError:
            return None
        if other == case or self._resizer.supports.refusal(other) or not self._fits_its_files(other):
            return None
        return other

    def fails(self, case: Case, changes: dict[str, Any]) -> bool:
        """In the same way."""
        result = self._outcome(case, changes)
        return result is not None and result.kind == self._kind

    def passes(self, case: Case, changes: dict[str, Any]) -> bool:
        """Both this and `fails` are false of a case that cannot be tried, or for which no time is left."""
        result = self._outcome(case, changes)
        return result is not None and result.status == "pass"

    def _fits_its_files(self, case: Case) -> bool:
        first = self._first
        if case.source and case.source.prompt is not None and case.tokens > first.tokens:
            return False
        if not set(zip(case.adapters, case.ranks, strict=False)) <= set(zip(first.adapters, first.ranks, strict=False)):
            return False
        fixed = FROM_A_CHECKPOINT if case.source else FROM_AN_ADAPTER if case.adapters else ()
        return all(getattr(case, name) == getattr(first, name) for name in fixed)

    def _outcome(self, case: Case, changes: dict[str, Any]) -> Result | None:
        other = self.changed(case, changes)
        if other is None or (other not in self._results and self.is_out_of_time):
            return None
        return self.result(other)
