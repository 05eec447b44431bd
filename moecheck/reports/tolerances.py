"""`atol` and `rtol` for those who must keep `torch.testing.assert_close`, and what such a test misses."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from moecheck.core.error_scales import EPSILON, RTOL_STEPS, rounded_up
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.reports.rows import Row
from moecheck.reports.trials import Trials

if TYPE_CHECKING:
    from moecheck.core.problem import Problem

_MOST_TRIED, _MOST_TRIALS, _MOST_CONSIDERED = 3, 3, 2000  # dtypes; cases of each; those to choose them from
# The model of a kernel gathers a weight for each pair, so T·k·H·I is its cost.
_OWN_PRODUCTS = 2**26


@dataclass(frozen=True)
class Tolerances:
    """`missed` names the planted faults that they let through; `present_missed` those that yours do."""

    atol: float
    rtol: float
    missed: tuple[str, ...]
    present_missed: tuple[str, ...] | None = None


def tolerances(
    p: "Problem", precision: Precision | None = None, atol: float | None = None, rtol: float | None = None
) -> Tolerances:
    """The tightest that correct rounding needs on your own tensors. `atol` and `rtol` are your present ones."""
    from moecheck.core.dtypes import dtype_name
    from moecheck.fuzz.faults.missed import Trial, missed
    from moecheck.oracle import expect

    present, expectation = present_tolerances(atol, rtol), expect(p, precision)
    verdict = expectation.judge(expectation.truth.to(p.x.dtype), all_witnesses=True)
    if not verdict.accuracy or None in verdict.accuracy["atol_needed"] or not expectation.sigma.isfinite().all():
        raise InputError(f"no tolerance follows from this problem: {verdict.reason or 'nothing in it rounds'}")
    if not verdict.accuracy["output_rms"]:
        raise InputError("no tolerance follows from this problem: its output is zero")
    derived = _tightest(verdict.accuracy["atol_needed"], dtype_name(p.x.dtype), verdict.accuracy["output_rms"])
    trials = [Trial(p.select(slice(max(1, _OWN_PRODUCTS // (p.top_k * p.hidden * p.intermediate)))))]

    def names(pair: tuple[float, float]) -> tuple[str, ...]:
        return tuple(fault["name"] for fault in missed(trials, *pair)["missed"])

    return Tolerances(*derived, names(derived), present and names(present))


def present_tolerances(atol: float | None, rtol: float | None) -> tuple[float, float] | None:
    if atol is None and rtol is None:
        return None
    if atol is None or rtol is None or not (0 <= atol < math.inf and 0 <= rtol < math.inf):
        raise InputError("atol and rtol go together, as in assert_close, and must be finite and not negative")
    return atol, rtol


def recorded_tolerances(
    rows: list[Row], present: tuple[float, float] | None, trials: Trials | None
) -> list[dict[str, Any]]:
    """One entry for each dtype. Ordinary values count if the run has any: no fixed `atol` suits hostile ones too."""
    groups: dict[tuple[str, str, str], list[Row]] = defaultdict(list)
    for row in rows:
        if row.output_rms and row.status in ("pass", "fail") and row.atol_needed:
            groups[row.kind.stage, row.kind.precision, row.kind.values].append(row)
    chosen = [key for key in groups if key[2] == "unit"] or sorted(groups, key=lambda key: -len(groups[key]))[:3]
    tried = sorted((key for key in chosen if key[0] == "layer"), key=lambda key: -len(groups[key]))[:_MOST_TRIED]
    return [_entry(groups[key], present, trials if key in tried else None) for key in sorted(chosen)]


def _entry(rows: list[Row], present: tuple[float, float] | None, trials: Trials | None) -> dict[str, Any]:
    kind, size = rows[0].kind, statistics.median(row.output_rms or 0 for row in rows)
    needed = list(map(max, zip(*(row.atol_needed for row in rows), strict=True)))
    used = list(map(max, zip(*filter(None, (row.atol_used for row in rows if row.status == "pass")), strict=True)))
    atol, rtol = _tightest(needed, kind.dtype, size)
    entry = {"precision": kind.precision, "stage": kind.stage, "values": kind.values, "cases": len(rows)}
    entry |= {
        "output_rms": size,
        "atol": atol,
        "rtol": rtol,
        "atol_used": _at(used, kind.dtype, rtol) if used else None,
    }
    theirs: dict[str, Any] | None = None
    if present:
        theirs = {
            "atol": present[0],
            "rtol": present[1],
            "atol_needed": _at(needed, kind.dtype, present[1]),
            "faults": None,
        }
    entry |= {"faults": None, "present": theirs}
    if trials:
        cases = [(row.case, row.output_rms) for row in _varied(rows)]
        entry["faults"], *others = trials.missed(cases, [(atol, rtol), *([present] if present else [])])
        if theirs:
            theirs["faults"] = others[0]
    return entry


def _tightest(needed: Sequence[float], dtype: str, size: float) -> tuple[float, float]:
    """Of the pairs that suffice, the one that allows least on an element of typical `size`."""
    pairs = [(atol, step * EPSILON[dtype]) for atol, step in zip(needed, RTOL_STEPS, strict=True)]
    atol, rtol = min(pairs, key=lambda pair: pair[0] + pair[1] * size)
    return rounded_up(atol, 2), rounded_up(rtol, 2)


def _at(atols: Sequence[float], dtype: str, rtol: float) -> float:
    """The need is convex in `rtol`, so a line between two recorded points lies above it."""
    return rounded_up(float(np.interp(rtol / EPSILON[dtype], RTOL_STEPS, atols)), 2)


def _varied(rows: list[Row]) -> list[Row]:
    """A few cases that between them have as many parts of the layer as possible, since most faults need one."""
    largest = {row.kind: row for row in sorted(rows[:_MOST_CONSIDERED], key=lambda row: min(row.sizes[0], 64))}
    chosen: list[Row] = []
    covered: set[tuple[str, Any]] = set()
    while largest and len(chosen) < _MOST_TRIALS:
        best = max(largest, key=lambda kind: (len(vars(kind).items() - covered), kind.adapters == "several"))
        covered |= vars(best).items()
        chosen.append(largest.pop(best))
    return chosen
