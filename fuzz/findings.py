"""From many failures to one finding for each bug.

A finding has conditions, which set its cases apart from passing ones. A failure that meets one of them belongs to it.
Any other waits to be investigated, which shrinks it and gives it a condition and perhaps a cause of its own. It is
then a new finding, or adds its condition to one that is evidently the same bug.
"""

from dataclasses import replace

from moecheck.core.case import FLAGS, Case
from moecheck.core.conditions import Condition, holds
from moecheck.fuzz.diagnosing import without_cause
from moecheck.fuzz.separating import kinds_in, met_by
from moecheck.fuzz.wording import in_words
from moecheck.records.finding import SYMPTOMS, Finding
from moecheck.records.result import Result

_MOST_WAITING, _MOST_MEMBERS, _MOST_CONDITIONS = 64, 1000, 16
# One bug can be reached through any size of a family: a block fills with more tokens, or with a larger top-k.
_FAMILIES = {
    **dict.fromkeys(("tokens", "experts", "top_k", "routing", "assignment", "block_size"), "load"),
    **dict.fromkeys(("hidden", "intermediate", "either_width"), "width"),
    "rank": "rank",
    "dtype": "dtype",
    "values": "values",
}


def _explains(finding: Finding, failure: Result) -> bool:
    """A crash goes by its line. A wrong output that shows a cause new to this finding may be another bug's."""
    if failure.kind != finding.result.kind:
        return False
    if failure.kind != ("fail", ""):
        return True
    if not finding.conditions:
        return failure.signature == finding.result.signature
    return finding.covers(failure.case) and failure.signature in ("", finding.result.signature, *finding.seen_as)


def _is_same_bug(finding: Finding, other: Finding) -> bool:
    """Of two that were investigated, or that come from different shards."""
    if finding.result.kind != other.result.kind:
        return False
    if finding.result.kind != ("fail", "") or (finding.cause and other.cause):
        return finding.cause == other.cause
    if not finding.conditions or not other.conditions:
        return finding.result.signature == other.result.signature
    named, unnamed = (finding, other) if finding.cause else (other, finding)
    if named.cause and not any(holds(kinds_in(each), unnamed.result.case) for each in named.conditions):
        return False
    if finding.covers(other.result.case) or other.covers(finding.result.case):
        return True
    return any(_are_akin(mine, theirs) for mine in finding.conditions for theirs in other.conditions)


def _joined(finding: Finding, other: Finding) -> Finding:
    """Its conditions grow to hold for the other's cases too."""
    conditions = finding.conditions
    if conditions:
        conditions = _fewest((*conditions, *other.conditions))
        if not any(holds(each, other.original) for each in conditions):
            conditions = _fewest((*conditions, max((met_by(each, other.original) for each in conditions), key=len)))
    leader = other if other.investigated and other.cause and not finding.cause else finding
    return replace(
        leader,
        cases=finding.cases + other.cases,
        members=(*finding.members, *other.members)[:_MOST_MEMBERS],
        conditions=conditions,
        condition=in_words(conditions),
        seen_as=tuple(dict.fromkeys((*finding.seen_as, *other.seen_as))),
    )


def _are_akin(first: Condition, second: Condition) -> bool:
    """Whether they ask for the same features, and for sizes of the same families."""

    def outline(condition: Condition) -> dict[str, object]:
        # The tokens that a bug needs for showing at all, such as a second one, are no part of it.
        kept = {name: wanted for name, wanted in condition.items() if not _is_slight(name, wanted)}
        return {_FAMILIES.get(name, name): name in _FAMILIES or name == "slots" or kept[name] for name in kept}

    return outline(first) == outline(second)


def _is_slight(name: str, wanted: object) -> bool:
    if name in ("routing", "assignment"):
        return True
    return name in _FAMILIES and isinstance(wanted, dict) and wanted.keys() == {"min"} and wanted["min"] <= 4


def _fewest(conditions: tuple[Condition, ...]) -> tuple[Condition, ...]:
    """Without those that only add demands to another. Past a limit, only what all have in common is kept."""
    kept: list[Condition] = []
    for condition in conditions:
        if not any(_implies(condition, each) for each in kept):
            kept = [*(each for each in kept if not _implies(each, condition)), condition]
    if len(kept) > _MOST_CONDITIONS:
        return ({name: wanted for name, wanted in kept[0].items() if all(c.get(name) == wanted for c in kept)},)
    return tuple(kept)


def _implies(narrow: Condition, wide: Condition) -> bool:
    return all(
        name in narrow and (set(narrow[name]) <= set(wanted) if isinstance(wanted, list) else narrow[name] == wanted)
        for name, wanted in wide.items()
    )


class Findings:
    """A failure that no finding explains waits here until someone investigates it."""

    def __init__(self) -> None:
        self.found: list[Finding] = []
        self.waiting: list[Finding] = []
        self._unnamed = 0
        self._looked_into_anyway: set[Case] = set()

    def offer(self, failure: Result) -> None:
        """A wide condition can hide a second bug. So the 4th, 8th … failure with no cause is looked into anyway."""
        is_unnamed = failure.kind == ("fail", "") and not failure.signature
        self._unnamed += is_unnamed
        if is_unnamed and self._unnamed >= 4 and self._unnamed.bit_count() == 1 and len(self.waiting) < _MOST_WAITING:
            self.waiting.append(Finding.of(failure))
            self._looked_into_anyway.add(failure.case)
        else:
            self._place(Finding.of(failure))

    def settle(self, investigated: Finding) -> None:
        """Of the first that waits, which stayed there meanwhile so that more of its kind could join it."""
        first, *others = self.waiting
        self.waiting = []
        self.add(replace(investigated, cases=first.cases, members=first.members, seen_as=first.seen_as))
        for each in others:
            if each.original in self._looked_into_anyway and investigated.cause:
                self.waiting.append(each)
            else:
                self._place(each)

    def add(self, new: Finding) -> None:
        """One that was investigated. It may show that two earlier ones are the same bug."""
        same: list[Finding] = []
        for each in self.found:
            if _is_same_bug(each, new) and len({one.cause for one in (new, each, *same)} - {""}) <= 1:
                same.append(each)
        # A case that has two bugs at once is no reason to join them, so only a shared cause joins more than one.
        same = [each for each in same if each is same[0] or (new.cause and each.cause in ("", new.cause))]
        joined = (*same, new)[0]
        for each in (*same, new)[1:]:
            joined = _joined(joined, each)
        self.found = [each for each in self.found if not any(each is one for one in same)] + [joined]

    def settle_unshrunk(self) -> None:
        """With no time to investigate, a wrong output goes to the finding whose features it has, or with its cause."""
        waiting, self.waiting = self.waiting, []
        for new in waiting:
            fitting = [n for n, each in enumerate(self.found) if _may_hold(each, new.result)]
            if fitting:
                self.found[fitting[0]] = _joined(self.found[fitting[0]], new)
            else:
                self.found.append(replace(new, result=without_cause(new.result)))

    def _place(self, new: Finding) -> None:
        """Wrong outputs wait each by itself, since only a condition tells which belong together."""
        for n, each in enumerate(self.found):
            if _explains(each, new.result):
                self.found[n] = _joined(each, new)
                return
        alike = [n for n, each in enumerate(self.waiting) if each.result.kind == new.result.kind]
        if alike and (new.result.kind != ("fail", "") or len(alike) >= _MOST_WAITING):
            self.waiting[alike[-1]] = _joined(self.waiting[alike[-1]], new)
        else:
            self.waiting.append(new)


def _may_hold(finding: Finding, failure: Result) -> bool:
    if finding.result.kind != failure.kind:
        return False
    if failure.signature and failure.signature in (finding.result.signature, *finding.seen_as):
        return True
    # With no time left for a condition, the options that shrinking could not take away stand for one.
    is_shrunk = finding.result.case != finding.original
    kept: Condition = {name: True for name in FLAGS if is_shrunk and getattr(finding.result.case, name)}
    features = ({name: each[name] for name in each if name not in _FAMILIES} for each in finding.conditions or (kept,))
    return failure.signature in ("", *SYMPTOMS) and any(holds(each, failure.case) for each in features)
