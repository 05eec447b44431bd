"""Whether cases that pass in two runs became less accurate: a sign test on the same tokens' errors."""

import functools
import itertools
import math
from collections import defaultdict
from typing import Any

import numpy as np

from moecheck.reports.rows import Kind, Row

FALSE_ALARM_RATE = 1e-3  # for one comparison, divided among its groups
# One more rounding among n of like size makes the error √(1 + 1/n) times as large: 4% for the dozen of an eager layer.
_LEAST_CHANGE = 1.02
# In float32 the error is that of the sums themselves, and grows as the root of their length. So merely adding 1,024
# terms one by one, and not in 16 runs of 64, makes it nearly 4 times as large.
_LEAST_CHANGE_IN_FLOAT32 = 4
# A single case has errors of its own that any reordering moves, so by itself it must have grown by much more.
_LEAST_CHANGE_OF_FEW = 1.25
_ENOUGH_PAIRS, _MOST_SINGLE_CASES = 16, 10
TOO_FEW = "too few to tell"

_Pairs = list[tuple[float, float]]


def accuracy_changes(passing: list[tuple[Row, Row]]) -> list[dict[str, Any]]:
    """An entry for each dtype in which any error moved, and for any other group or case whose accuracy changed."""
    # Equal tokens err alike, and count once.
    errors = [(old.by_group, new.by_group, new) for old, new in passing]
    moved = [
        (row, list(set(zip(old, new, strict=True)))) for old, new, row in errors if old != new and len(old) == len(new)
    ]
    groups: dict[tuple[bool, str], list[_Pairs]] = defaultdict(list)
    for row, pairs in moved:
        for group in _groups(row.kind):
            groups[group].append(pairs)
    few, shown = sum(len(new) for _, new, _ in errors) < _ENOUGH_PAIRS, list[dict[str, Any]]()
    for (is_extra, name), cases in sorted(groups.items(), key=lambda group: group[0]):
        least = _LEAST_CHANGE_IN_FLOAT32 if name == "float32" else _LEAST_CHANGE
        entry = _test(name, cases, FALSE_ALARM_RATE / 2 / len(groups), least)
        if (
            not is_extra
            and few
            and entry["change"] == "no change"
            and entry["ratio"] > max(least, _LEAST_CHANGE_OF_FEW)
        ):
            entry["change"] = TOO_FEW
        is_repeat = any((each["pairs"], each["ratio"]) == (entry["pairs"], entry["ratio"]) for each in shown)
        if not is_extra or (entry["change"] != "no change" and not is_repeat):
            shown.append(entry)
    return shown if any(each["change"] == "less accurate" for each in shown) else shown + _single_cases(moved)


@functools.cache
def _groups(kind: Kind) -> list[tuple[bool, str]]:
    """A change in one path of a kernel would be lost among the cases that do not take it."""
    if kind.dtype == "float32":
        return [(False, kind.precision)]
    paths = [kind.weight_format, kind.activation, "no adapters" if kind.adapters == "none" else "adapters"]
    paths += ["biases"] * kind.bias + ["splits"] * (kind.split != "none")
    return [(False, kind.precision), (True, "16-bit"), *((True, f"16-bit, {path}") for path in paths)]


def _single_cases(moved: list[tuple[Row, _Pairs]]) -> list[dict[str, Any]]:
    suspects = [
        (row, pairs)
        for row, pairs in moved
        if row.kind.dtype != "float32" and row.kind.values == "unit" and all(new > old for old, new in pairs)
    ]
    tested = (
        (row, _test("", [pairs], FALSE_ALARM_RATE / 2 / len(moved), _LEAST_CHANGE_OF_FEW)) for row, pairs in suspects
    )
    found = (entry | {"group": str(row.case)} for row, entry in tested if entry["change"] != "no change")
    return list(itertools.islice(found, _MOST_SINGLE_CASES))


def _test(name: str, cases: list[_Pairs], rate: float, least: float) -> dict[str, Any]:
    old, new = np.array([pair for pairs in cases for pair in pairs], dtype=np.float64).clip(1e-30, 1e30).T
    ratios = (new / old)[new != old]
    worse, total = int((ratios > 1).sum()), len(ratios)
    ratio, chance = float(np.exp(np.median(np.log(ratios)))) if total else 1.0, _tail(max(worse, total - worse), total)
    change = "no change"
    if chance < rate and not 1 / least < ratio < least:
        change = "less accurate" if ratio > 1 else "more accurate"
    return {
        "group": name,
        "cases": len(cases),
        "pairs": total,
        "worse": worse,
        "ratio": ratio,
        "p": chance,
        "change": change,
    }


def _tail(heads: int, tosses: int) -> float:
    """A bound on the chance of that many heads or more, for at least half: a geometric series over the first term."""
    log_first = (
        math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1) - tosses * math.log(2)
    )
    return min(1.0, math.exp(log_first) / (1 - (tosses - heads) / (heads + 1)))
