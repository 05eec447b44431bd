"""Making a failing case smaller, one field at a time, for as long as it fails in the same way."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from moecheck.core.case import DEFAULTS, FIELDS, Case, unused_fields
from moecheck.core.errors import InputError
from moecheck.core.supports import Supports
from moecheck.records.result import Result

_ROLES = ("call", "data", "layer")
_WIDTHS = (32, 64, 33, 128, 65, 256)  # the plainest first; narrower ones leave too little for a diagnosis

_UNEQUAL_RANKS = ((1, 2), (2, 1))

Changes = dict[str, Any]


def shrink(failure: Result, run: Callable[[Case], Result], seconds: float, supports: Supports | None = None) -> Result:
    """The smallest failure of the same kind that is found in that time."""
    supports = supports or replace(Supports.everything(), stage=failure.case.stage)
    shrinker = _Shrinker(failure, run, time.monotonic() + seconds, supports)
    before = None
    while before != shrinker.case:
        before = shrinker.case
        shrinker.go_round()
    return shrinker.best


def with_slots(case: Case, slots: int) -> Changes:
    ranks = case.ranks[:slots]
    if case.adapters:
        return {"ranks": ranks, "adapters": case.adapters[:slots], "disabled": ()}
    ranks = (*ranks[:-1], case.rank) if ranks else ()
    return {"ranks": ranks, "disabled": (slots - 1,) if case.disabled and slots else ()}


def with_experts(case: Case, experts: int) -> Changes:
    """Those kept are spread over the old ones, so that a placement keeps its pattern or its ends."""
    changes: Changes = {"experts": experts, "top_k": min(case.top_k, experts)}
    if case.local_experts:
        spread = dict.fromkeys(e * experts // case.experts for e in case.local_experts)
        changes["local_experts"] = tuple(spread)[: max(1, experts - 1)]
    if case.split and case.split.owners:
        changes["split"] = replace(case.split, owners=(case.split.owners * experts)[:experts])
    return changes


class _Shrinker:
    def __init__(self, best: Result, run: Callable[[Case], Result], deadline: float, supports: Supports) -> None:
        self.best, self._run, self._deadline, self._supports = best, run, deadline, supports
        self._tried = {best.case}

    @property
    def case(self) -> Case:
        return self.best.case

    def go_round(self) -> None:
        """What makes a run quick comes first. A failing run may cost a new process, so long steps precede short."""
        case = self.case
        generated = case.source is None and not case.adapters  # else the layer's sizes and kinds are the files'
        roles = _ROLES if generated else _ROLES[:-1]
        plain = {name: DEFAULTS[name] for role in roles for name, each in FIELDS.items() if each.role == role}
        if self._supports.one_adapter:
            plain.pop("assignment")
        whole = {"split": None, "local_experts": None, "tp_size": 1, "tp_rank": 0}
        simple = plain | whole | {"calls": (), "shared_intermediate": 0, "disabled": ()}
        if generated:
            simple |= {"hidden": 32, "intermediate": 32, "experts": 1, "top_k": 1}
            simple |= unused_fields(case.stage)
            self._first(simple | {"ranks": ()}, simple | {"ranks": case.ranks and (1,)}, simple)
        self._first(whole, *self._simpler_splits())
        self._lower(lambda c: c.tokens, 1, lambda T: {"tokens": T})
        self._first({"calls": ()}, *({"calls": (T,)} for T in sorted(self.case.calls)))
        self._lower(lambda c: max(c.calls, default=0), 1, lambda T: {"calls": [min(T, n) for n in self.case.calls]})
        if len(case.adapters) > 1:
            files = zip(case.ranks, case.adapters, strict=True)
            self._first(*({"ranks": (rank,), "adapters": (file,), "disabled": ()} for rank, file in files))
        self._lower(lambda c: c.slots, 0, lambda slots: with_slots(self.case, slots))
        if generated:
            self._lower(lambda c: c.experts, 1, lambda experts: with_experts(self.case, experts))
            self._lower(lambda c: c.top_k, 1, lambda k: {"top_k": k})
        self._first({"shared_intermediate": 0}, {"shared_intermediate": min(32, self.case.shared_intermediate)})
        self._first({"disabled": ()})
        for name, value in plain.items():
            self._first({name: value})
        if generated:
            self._narrow("hidden")
            self._narrow("intermediate")
        if not case.adapters:
            if len(set(self.case.ranks)) > 1 and self.case.ranks not in _UNEQUAL_RANKS:
                self._first(*({"ranks": ranks} for ranks in ((1,), *_UNEQUAL_RANKS)))
            self._lower(lambda c: c.rank, 1, lambda R: {"ranks": [min(R, r) for r in self.case.ranks]})
        self._first(*self._simpler_splits())

    def _narrow(self, name: str) -> None:
        now = getattr(self.case, name)
        plainer = _WIDTHS[: _WIDTHS.index(now)] if now in _WIDTHS else [w for w in _WIDTHS if w < max(now, 34)]
        halved = [now // 2] if now > 2 * _WIDTHS[-1] else []
        self._first(*({name: width} for width in (*plainer, *halved)))

    def _simpler_splits(self) -> Iterator[Changes]:
        if self.case.tp_size > 1:
            yield {"tp_size": 1, "tp_rank": 0}
        if self.case.local_experts is not None:
            yield {"local_experts": None}
        if split := self.case.split:
            two = {"ep": min(2, split.ep), "owners": tuple(min(1, owner) for owner in split.owners)}
            for changes in (
                *({"transport": "in-turn"}, {"ep": 1, "owners": ()}, {"tp": 1, "sharded_adapters": False}),
                *({"sharded_adapters": False}, {"owners": ()}, two, {"tp": min(2, split.tp)}),
            ):
                yield {"split": replace(split, **changes)}

    def _lower(self, size: Callable[[Case], int], least: int, changes: Callable[[int], Changes]) -> None:
        """Try the few smallest sizes, with other values too since those may matter; then bisect for a threshold."""
        for small in range(least, 5):
            if small >= size(self.case) or self._attempt(changes(small)):
                return
        if self._first(*(changes(4) | {"seed": seed} for seed in (1, 2, 3))):
            return
        passes = 4
        for power in (2**n for n in range(size(self.case).bit_length() - 1, 5, -1)):  # thresholds mostly lie at one
            if power < size(self.case) and not self._attempt(changes(power)):
                passes = power
                self._first(*(changes(power + more) for more in (1, 4) if power + more < size(self.case)))
                break
        while size(self.case) - passes > 1:
            middle = (passes + size(self.case)) // 2
            if not self._attempt(changes(middle)):
                passes = middle

    def _first(self, *options: Changes) -> bool:
        return any(map(self._attempt, options))

    def _attempt(self, changes: Changes) -> bool:
        with contextlib.suppress(InputError):
            case = replace(self.case, **changes)
            if case in self._tried or self._supports.refusal(case):
                return False
            self._tried.add(case)
            if time.monotonic() > self._deadline:
                return False
            result = self._run(case)
            if (result.kind, result.output) == (self.best.kind, self.best.output):
                self.best = result
                return True
        return False
