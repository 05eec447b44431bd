"""A differential suite for one target, as a parametrized test.

Its ids follow from the arguments alone. What the target supports is asked only when a test runs, so that collecting
loads neither the target nor torch.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pytest

from moecheck.core.case import BACKWARD_FLAGS, Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.fuzz.campaign.scheduler import unsteered_space
from moecheck.fuzz.campaign.settings import UNSTEERED_MEMORY
from moecheck.fuzz.search.steering import numbered_case
from moecheck.records.ledger import SHIPPED, Ledger
from moecheck.runs.declared import declared_cases
from moecheck.runs.planning import moved_standard_cases
from moecheck.runs.standard import STANDARD_CASES, standard_cases
from moecheck.system.host import parse_bytes

_MOST_FUZZED = 100_000
_DECLARED_TESTS = 8  # how many cases a target's declaration implies is not known when tests are collected


@dataclass(frozen=True)
class Suite:
    target: str
    pins: Pins
    seed: int
    ledger: Ledger
    timeout: float

    def cases(self, test: Case | tuple[str, int], supports: Supports) -> Iterable[Case]:
        """Mostly one. The declared tests have several, as do pinned token counts and a stage's two projections."""
        if isinstance(test, Case):
            return [test]
        kind, number = test
        if kind == "standard":
            standard = standard_cases(supports.stage, self.pins.backward)
            return moved_standard_cases(standard[number :: len(STANDARD_CASES)], self.pins, supports)
        if kind == "declared":
            return declared_cases(supports, self.pins)[number::_DECLARED_TESTS]
        space = unsteered_space(supports, self.pins, parse_bytes(UNSTEERED_MEMORY))
        return [numbered_case(space, "small", self.seed, number)]


def suite(
    target: Any,
    *,
    fuzz: int = 0,
    cases: Iterable[Case] = (),
    standard: bool = True,
    seed: int = 0,
    ledger: str | Path | None = None,
    timeout: float = 300,
    **pins: Any,
) -> Callable[..., None]:
    """Assign the result to a name that starts with `test_`. `target` is a name as for `--target`, or the object."""
    if type(fuzz) is not int or not 0 <= fuzz <= _MOST_FUZZED:
        raise InputError(f"fuzz must be a number of cases from 0 to {_MOST_FUZZED:,}; got {fuzz!r:.60}")
    cases = list(cases)
    if not all(isinstance(case, Case) for case in cases):
        raise InputError("cases must hold only moecheck.Case")
    pinned = Pins.of(**pins)
    flags: dict[str, Any] = {name: True for name in BACKWARD_FLAGS if pinned.fields.get(name)}
    cases = [replace(case, **flags) for case in cases]
    caller = Path(sys._getframe(1).f_globals.get("__file__", "test")).resolve().parent
    name = _near(target, caller) if isinstance(target, str) else _name_of(target)
    known = Ledger.named(
        None if ledger is None else SHIPPED if ledger == SHIPPED else _found(str(ledger), caller), name
    )
    settings = Suite(name, pinned, seed, known, timeout)
    tests: dict[str, Any] = {f"standard-{n:02}": ("standard", n) for n in range(len(STANDARD_CASES) * standard)}
    tests |= {f"declared-{n}": ("declared", n) for n in range(_DECLARED_TESTS * standard)}
    tests |= {f"fuzz-{n:03}": ("fuzz", n) for n in range(fuzz)} | {f"case-{case.id}": case for case in cases}
    if not tests:
        raise InputError("this suite has no test: give it fuzz, cases or standard=True")

    @pytest.mark.moecheck
    @pytest.mark.parametrize("test", list(tests.values()), ids=list(tests))
    def run(test: Any, moecheck_judge: Any) -> None:
        if not isinstance(target, str) and name not in _names_of(target):
            pytest.fail(f"{name} has since been given to another object. Give each target its own name.", pytrace=False)
        moecheck_judge.run(settings, test)

    return run


def _near(target: str, caller: Path) -> str:
    place, _, attribute = target.rpartition(":")
    return f"{_found(place, caller)}:{attribute}" if place.endswith(".py") else target


def _found(path: str, caller: Path) -> str:
    """A path may be given from here, or from the test's folder or any above it."""
    places = (folder / path for folder in (Path.cwd(), caller, *caller.parents))
    return _short(next((place for place in places if place.is_file()), Path(path)))


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _name_of(target: Any) -> str:
    """The target runs in another process, which must be able to import it."""
    if name := next(_names_of(target), None):
        return name
    raise InputError("a suite's target must be a name, or an object at the top level of a module")


def _names_of(target: Any) -> Iterator[str]:
    """The module that defines it comes first."""
    for module in (getattr(target, "__module__", ""), *list(sys.modules)):
        members = getattr(sys.modules.get(module), "__dict__", {})
        if isinstance(file := members.get("__file__"), str):
            for attribute in [attribute for attribute, value in members.items() if value is target]:
                yield f"{module}:{attribute}" if "." in module else f"{_short(Path(file))}:{attribute}"
