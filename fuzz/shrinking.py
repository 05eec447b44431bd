"""Making a failing case smaller, one field at a time, for as long as it fails in the same way."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from moecheck.core.case import OPT_INS, Case, Split, unused_fields
from moecheck.core.errors import InputError
from moecheck.core.supports import Supports
from moecheck.fuzz.result import Result

_PLAIN = Case(1, 32, 32, 1, 1)
_OF_THE_LAYER = ("bias", "weight_format", "activation", "dtype")
_KINDS = (
    "relations",
    "past_limit",
    *OPT_INS,
    "values",
    "routing",
    "assignment",
    "indices",
    "router",
    "projection",
    "block_size",
    *_OF_THE_LAYER,
)
_WIDTHS = (32, 64, 33, 128, 65, 256)  # the plainest first; narrower ones leave too little for a diagnosis

Changes = dict[str, Any]


def shrink(
    failure: Result,
    run: Callable[[Case], Result],
    seconds: float,
    supports: Supports | None = None,
    tries: int = 1,
    known: Collection[str] = (),
) -> Result:
    """The smallest such failure found in that time. One with no known cause may gain one on the way.

    It keeps clear of `known` causes, to bring out another bug behind them, and falls back on one if it finds none.
    A flaky failure needs several `tries` before a case counts as right.
    """
    supports = supports or replace(Supports.everything(), stage=failure.case.stage)
    shrinker = _Shrinker(failure, run, time.monotonic() + seconds, supports, tries, known)
    before = None
    while before != shrinker.case:
        before = shrinker.case
        shrinker.go_round()
    return shrinker.best if shrinker.best.signature else shrinker.familiar or shrinker.best


def contains(case: Case, minimal: Case) -> bool:
    """Whether `case` has all that the shrunk case `minimal` was found to need."""
    if any(getattr(minimal, name) not in (getattr(_PLAIN, name), getattr(case, name)) for name in _KINDS):
        return False
    if not minimal.tokens and case.tokens:
        return False
    return all(
        has >= needs or needs <= plain
        for has, needs, plain in zip(*map(_amounts, (case, minimal, _PLAIN)), strict=True)
    )


def _amounts(case: Case) -> tuple[int, ...]:
    split = case.split or Split()
    sizes = (case.tokens, case.experts, case.top_k, case.hidden, case.intermediate, case.tp, case.slots)
    has = (case.disabled, case.calls, case.shared_intermediate, split.sharded_adapters, split.transport != "in-turn")
    return (*sizes, case.rank, case.has_expert_map, *map(bool, has))


class _Shrinker:
    def __init__(
        self,
        best: Result,
        run: Callable[[Case], Result],
        deadline: float,
        supports: Supports,
        tries: int,
        known: Collection[str],
    ) -> None:
        self.best, self._run, self._deadline, self._supports, self._tries = best, run, deadline, supports, tries
        self._tried, self._known = {best.case}, known
        self.familiar: Result | None = None  # the last failure met that had a known cause

    @property
    def case(self) -> Case:
        return self.best.case

    def go_round(self) -> None:
        """What makes a run quick comes first. A failing run may cost a new process, so long steps precede short."""
        case = self.case
        generated = case.source is None and not case.adapters  # else the layer's sizes and kinds are the files'
        plain = {name: getattr(_PLAIN, name) for name in _KINDS if generated or name not in _OF_THE_LAYER}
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
        self._lower(lambda c: c.slots, 0, self._with_slots)
        if generated:
            self._lower(lambda c: c.experts, 1, self._with_experts)
            self._lower(lambda c: c.top_k, 1, lambda k: {"top_k": k})
        self._first({"shared_intermediate": 0}, {"shared_intermediate": min(32, self.case.shared_intermediate)})
        self._first({"disabled": ()})
        for name, value in plain.items():
            self._first({name: value})
        for name in ("hidden", "intermediate") * generated:
            now = getattr(self.case, name)
            plainer = _WIDTHS[: _WIDTHS.index(now)] if now in _WIDTHS else [w for w in _WIDTHS if w < max(now, 34)]
            self._first(*({name: width} for width in plainer), *([{name: now // 2}] if now > 2 * _WIDTHS[-1] else ()))
        if not case.adapters:
            self._lower(lambda c: c.rank, 1, lambda R: {"ranks": [min(R, r) for r in self.case.ranks]})
        self._first(*self._simpler_splits())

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

    def _with_slots(self, slots: int) -> Changes:
        ranks = self.case.ranks[:slots]
        if self.case.adapters:
            return {"ranks": ranks, "adapters": self.case.adapters[:slots], "disabled": ()}
        ranks = (*ranks[:-1], self.case.rank) if ranks else ()
        return {"ranks": ranks, "disabled": (slots - 1,) if self.case.disabled and slots else ()}

    def _with_experts(self, experts: int) -> Changes:
        """Those kept are spread over the old ones, so that a placement keeps its pattern or its ends."""
        case, split = self.case, self.case.split
        changes: Changes = {"experts": experts, "top_k": min(case.top_k, experts)}
        if case.local_experts:
            changes["local_experts"] = tuple(dict.fromkeys(e * experts // case.experts for e in case.local_experts))[
                : max(1, experts - 1)
            ]
        if split and split.owners:
            changes["split"] = replace(split, owners=split.owners[:experts])
        return changes

    def _lower(self, size: Callable[[Case], int], least: int, changes: Callable[[int], Changes]) -> None:
        """Try the few smallest sizes, with other values too since those may matter; then bisect for a threshold."""
        for small in range(least, 5):
            if small >= size(self.case) or self._attempt(changes(small)):
                return
        if self._first(*(changes(4) | {"seed": seed} for seed in (1, 2, 3))):
            return
        passes = 4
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
            for _ in range(self._tries):
                if time.monotonic() > self._deadline:
                    return False
                result = self._run(case)
                if result.status == self.best.status and self.best.signature in ("", result.signature):
                    if not self.best.signature and result.signature in self._known:
                        self.familiar = result
                        return False
                    self.best = result
                    return True
        return False
