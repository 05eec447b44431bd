"""Choosing a campaign's next case: by its number alone, or steered by what the cases before it did."""

import contextlib
import hashlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moecheck.core.case import FLAGS, LISTED, Case
from moecheck.core.errors import InputError
from moecheck.fuzz.search.features import Coverage
from moecheck.fuzz.search.space import Space
from moecheck.records.result import Result

Choices = dict[str, Any]

# For each scale: its share of the time, and a first guess at the seconds that a case takes.
_SCHEDULES = {
    "small": {"tiny": (0.5, 0.3), "small": (0.5, 1)},
    "large": {"tiny": (0.3, 0.3), "small": (0.3, 1), "medium": (0.15, 2), "model": (0.1, 6), "huge": (0.15, 8)},
}
# Either size has thin cases too: with this schedule when steered, and else as this share of the cases.
_THIN_SCHEDULE, _THIN_SHARE = (0.06, 1), 0.01
_FREELY_CHOSEN = ("model", "huge", "thin")  # these are few and dear, so none is a variation of another case
SIZES = tuple(_SCHEDULES)
# Triton compiles anew when one of these changes. Cases that share them cost no compilation.
_COMPILED_IN = (*LISTED, *FLAGS, "hidden", "intermediate", "top_k", "rank")
FAMILY, _CANDIDATES, _KEPT = 4, 6, 8
SURVEYED = 400


class _Picker:
    """Each choice is a hash of a key and the choice's name, so it is the same under any Python."""

    def __init__(self, key: str, kept: Choices | None = None) -> None:
        self._key, self._kept = key, kept or {}
        self.choices: Choices = {}

    def __call__(self, name: str, options: Sequence[Any]) -> Any:
        if name in self._kept and self._kept[name] in options:
            self.choices[name] = self._kept[name]
        else:
            self.choices[name] = options[int(self.chance(name) * len(options))]
        return self.choices[name]

    def chance(self, name: str) -> float:
        return int.from_bytes(hashlib.blake2b(f"{self._key}/{name}".encode(), digest_size=6).digest()) / 2**48


def _compiled_in(choices: Choices) -> Choices:
    return {name: choices[name] for name in _COMPILED_IN if name in choices}


def numbered_case(space: Space, size: str, seed: int, index: int) -> Case:
    """The case of an unsteered campaign. Runs of four share what kernels are compiled for."""
    if (own := _Picker(f"{seed}/{index}")).chance("thin") < _THIN_SHARE:
        return space.draw(own, "thin")
    first = _Picker(f"{seed}/{index - index % FAMILY}")
    rates = {scale: share / seconds for scale, (share, seconds) in _SCHEDULES[size].items()}
    scale = first("scale", [scale for scale, rate in rates.items() for _ in range(round(rate * 100))])
    case = space.draw(first, scale)
    return space.draw(_Picker(f"{seed}/{index}", _compiled_in(first.choices)), scale) if index % FAMILY else case


def case_of_scale(space: Space, scale: str, seed: int) -> Case:
    return space.draw(_Picker(f"{scale}/{seed}"), scale)


def survey(space: Space, size: str, count: int | None = None) -> Iterator[Case]:
    """Cases that show what the space holds. None of them is run."""
    scales = [*_SCHEDULES[size]] * 8 + ["thin"]
    return (space.draw(_Picker(f"survey/{n}"), scales[n % len(scales)]) for n in range(count or SURVEYED))


@dataclass
class Steering:
    """Towards pairs of features not yet judged, cases near their budget, and required kernels; away from known bugs."""

    space: Space
    size: str
    seed: int
    coverage: Coverage
    required_kernels: frozenset[str] = frozenset()
    _running: dict[int, Choices] = field(default_factory=dict)
    _seconds: Counter[str] = field(default_factory=Counter)  # by scale, with "compiling" apart
    _thin_runs: bool = True  # not if the interpreter takes too long over such cases
    _kernels: set[str] = field(default_factory=set)
    _near_budget: list[tuple[float, Choices]] = field(default_factory=list)
    _reaching: deque[Choices] = field(default_factory=lambda: deque(maxlen=_KEPT))
    _pioneers: deque[Choices] = field(default_factory=lambda: deque(maxlen=_KEPT))  # first to launch some kernel
    _compiled: deque[Choices] = field(default_factory=lambda: deque(maxlen=8 * _KEPT))

    def next(self, index: int, appeal: Callable[[Case], float]) -> Case:
        """The most novel of a few candidates, with `appeal` as a factor."""
        dice = _Picker(f"{self.seed}/{index}")
        parent, scale = self._parent(dice), self._neediest_scale()
        kept: Choices = {}
        if scale in _FREELY_CHOSEN:
            parent = None
        elif parent:
            scale = parent["scale"]
        elif self._compiled and dice.chance("reuse") < min(0.85, 2 * self._compiling_share()):
            kept = _compiled_in(dice("compiled", self._compiled))
        candidates = []
        # The most novel case is mostly an intricate one, so one time in four any will do.
        for number in range(1 if dice.chance("any") < 0.25 and scale != "huge" else _CANDIDATES):
            key = f"{self.seed}/{index}/{number}"
            if parent:
                kept = {name: value for name, value in parent.items() if _Picker(key).chance(f"keep {name}") < 0.8}
            picker = _Picker(key, {name: value for name, value in kept.items() if name != "seed"})
            case = self.space.draw(picker, scale)
            candidates.append((self.coverage.novelty(case) * appeal(case), case, picker.choices))
        _, case, choices = max(candidates, key=lambda each: each[0])
        self._running[index] = choices | {"scale": scale}
        return case

    def observe(self, result: Result) -> None:
        if result.status == "oom":
            self._distrust_estimate(result.case)
        if result.index not in self._running:
            return
        choices = self._running.pop(result.index)
        scale = choices["scale"]
        self._seconds[scale] += max(result.seconds - result.compile_seconds, 0.02)  # type: ignore[assignment]
        self._seconds["compiling"] += result.compile_seconds  # type: ignore[assignment]
        self._thin_runs &= not (scale == "thin" and result.status == "skip" and not result.declined)
        if result.status != "pass" or scale in _FREELY_CHOSEN:
            return
        if result.compile_seconds:
            self._compiled.append(choices)
        if self.required_kernels.intersection(result.kernels):
            self._reaching.append(choices)
        if not self._kernels.issuperset(result.kernels):
            self._kernels.update(result.kernels)
            self._pioneers.append(choices)
        # Each entry fades, or a few lucky cases would hold their places all night.
        faded = [(used * 0.995, each) for used, each in self._near_budget]
        self._near_budget = sorted([*faded, (result.budget_used or 0, choices)], key=lambda each: -each[0])[:_KEPT]

    def _parent(self, dice: _Picker) -> Choices | None:
        chance = dice.chance("parent")
        if self._reaching and chance < 0.6:
            return dice("reaching", self._reaching)
        if self.required_kernels - self._kernels and self._pioneers and chance > 0.8:
            return dice("pioneer", self._pioneers)
        if self._near_budget and 0.6 <= chance < 0.75:
            return dice("near budget", self._near_budget)[1]
        return None

    def _neediest_scale(self) -> str:
        running = Counter(choices["scale"] for choices in self._running.values())
        schedule = _SCHEDULES[self.size] | ({"thin": _THIN_SCHEDULE} if self._thin_runs else {})
        return min(schedule, key=lambda s: (self._seconds[s] + schedule[s][1] * (running[s] + 1)) / schedule[s][0])

    def _compiling_share(self) -> float:
        return self._seconds["compiling"] / max(1, self._seconds.total())

    def _distrust_estimate(self, case: Case) -> None:
        """Only a case that was large says that the estimate is too low. A small one met a leak."""
        if (estimate := self.space.bytes_for(case)) > self.space.memory / 2:
            smaller = replace(self.space, memory=int(0.8 * estimate))
            with contextlib.suppress(InputError):  # the pins may leave no smaller case
                self.space = smaller if smaller.smallest else self.space
