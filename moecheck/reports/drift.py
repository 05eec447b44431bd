"""Whether cases that pass in two runs became less accurate: a sign test on the same tokens' errors."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from moecheck.reports.rows import Row

FALSE_ALARM_RATE = 1e-3  # for one comparison, divided among its groups
# One more rounding among n of like size makes the error √(1 + 1/n) times as large: 4% for the dozen of an eager layer.
_LEAST_CHANGE = 1.02
# In float32 the error is that of the sums themselves, and grows as the root of their length. So merely adding 1,024
# terms one by one, and not in 16 runs of 64, makes it nearly 4 times as large.
_LEAST_CHANGE_IN_FLOAT32 = 4


def accuracy_changes(passing: list[tuple[Row, Row]]) -> list[dict[str, Any]]:
    """An entry for each dtype in which any error moved, and for each other group whose accuracy changed."""
    pairs: dict[tuple[str, bool], list[tuple[float, float]]] = defaultdict(list)
    cases: dict[tuple[str, bool], int] = defaultdict(int)
    for old, new in passing:
        if old.by_group == new.by_group or len(old.by_group) != len(new.by_group):
            continue
        kind = new.kind
        groups = [(kind.precision, True)]
        if kind.dtype != "float32":
            adapters = "no adapters" if kind.adapters == "none" else "adapters"
            groups += [(name, False) for name in ("16-bit", f"16-bit, {kind.weight_format}", f"16-bit, {adapters}")]
        moved = set(zip(old.by_group, new.by_group, strict=True))  # equal tokens err alike, and count once
        for group in groups:
            pairs[group] += moved
            cases[group] += 1
    tested = [
        (always, _test(name, pairs[name, always], cases[name, always], len(pairs))) for name, always in sorted(pairs)
    ]
    shown = [entry for always, entry in tested if always]
    for entry in (entry for always, entry in tested if not always and entry["change"] != "no change"):
        if not any((each["pairs"], each["ratio"]) == (entry["pairs"], entry["ratio"]) for each in shown):
            shown.append(entry)
    return shown


def _test(name: str, pairs: list[tuple[float, float]], cases: int, groups: int) -> dict[str, Any]:
    old, new = np.array(pairs, dtype=np.float64).clip(1e-30, 1e30).T
    ratios = (new / old)[new != old]
    worse, total = int((ratios > 1).sum()), len(ratios)
    ratio, chance = float(np.exp(np.median(np.log(ratios)))) if total else 1.0, _tail(max(worse, total - worse), total)
    least = _LEAST_CHANGE_IN_FLOAT32 if name == "float32" else _LEAST_CHANGE
    change = "no change"
    if chance < FALSE_ALARM_RATE / groups and not 1 / least < ratio < least:
        change = "less accurate" if ratio > 1 else "more accurate"
    return {
        "group": name,
        "cases": cases,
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
