"""Before and after: one run against a baseline, case by case."""

import statistics
from collections import defaultdict
from typing import Any

from moecheck.reports.drift import accuracy_changes
from moecheck.reports.failures import grouped, unsaved
from moecheck.reports.rows import Row, Run
from moecheck.reports.summary import describe, incompleteness

_OUTCOMES = ("newly_failing", "no_longer_judged", "fixed", "still_failing", "bit_identical", "changed", "not_compared")
_MOST_LISTED = 100


def compare(run: Run, baseline: Run) -> dict[str, Any]:
    before, after = _by_case(baseline), _by_case(run)
    old_bugs = {(row.status, row.signature, row.target) for row in baseline.rows if row.is_failure}
    outcomes: dict[str, list[Row]] = defaultdict(list)
    for key, row in after.items():
        outcomes[_outcome(before.get(key), row, old_bugs)].append(row)
    passing = [(before[row.id, row.target], row) for row in (*outcomes["bit_identical"], *outcomes["changed"])]
    counts: dict[str, Any] = {name: len(outcomes[name]) for name in _OUTCOMES}
    counts |= {"only_in_baseline": len(before.keys() - after.keys()), "only_in_run": len(after.keys() - before.keys())}
    accuracy = accuracy_changes(passing)

    doubts = [
        f"{name}: {gap}" for name, each in (("After", run), ("Before", baseline)) if (gap := incompleteness(each))
    ]
    if not passing and not counts["fixed"]:
        doubts.append("No case passes in both runs.")
    if stale := _stale_code(run, baseline):
        doubts.append(stale)
        counts["not_compared"] += counts["bit_identical"]
        counts["bit_identical"] = None
    less_accurate = any(each["change"] == "less accurate" for each in accuracy)
    worse = counts["newly_failing"] or counts["no_longer_judged"] or less_accurate
    lost = outcomes["no_longer_judged"][:_MOST_LISTED]
    return {
        "status": "regression" if worse else "not compared" if doubts else "no regression",
        "baseline": describe(baseline),
        "warnings": doubts + _differences(run, baseline, counts),
        "counts": counts,
        "newly_failing": _listed(outcomes["newly_failing"], run),
        "fixed": _listed([before[row.id, row.target] for row in outcomes["fixed"]], baseline),
        "no_longer_judged": [{"label": str(row.case), "status": row.status, "reason": row.reason} for row in lost],
        "accuracy": accuracy,
        "speed": _speed(passing),
    }


def _by_case(run: Run) -> dict[tuple[str, str | None], Row]:
    """Of a case that ran more than once, a failure counts first, and then a pass."""
    found: dict[tuple[str, str | None], Row] = {}
    for row in run.rows:
        if (held := found.get((row.id, row.target))) is None or row.is_failure or not held.is_judged:
            found[row.id, row.target] = row
    return found


def _outcome(old: Row | None, new: Row, old_bugs: set[tuple[str, str, str | None]]) -> str:
    if new.is_failure:
        if old is not None and old.is_judged:
            return "still_failing" if old.is_failure else "newly_failing"
        # With no earlier verdict on this case, it is new unless the baseline or a ledger has that bug.
        is_old = new.known is not None or (new.status, new.signature, new.target) in old_bugs
        return "not_compared" if is_old else "newly_failing"
    if old is None or not old.is_judged:
        return "not_compared"
    if not new.is_judged:
        return "not_compared" if old.is_failure else "no_longer_judged"
    if old.is_failure:
        return "fixed"
    if old.digest is None or new.digest is None:
        return "not_compared"
    return "bit_identical" if old.digest == new.digest else "changed"


def _listed(rows: list[Row], run: Run) -> list[dict[str, Any]]:
    return [unsaved(group, run.text("target") or "") for group in grouped(rows)[:_MOST_LISTED]]


def _stale_code(run: Run, baseline: Run) -> str:
    """A run may load a few files more, as it needs them. But code that differs has a file that each lacks."""
    ours, theirs = ({str(digest) for digest in each.table("code").values()} for each in (run, baseline))
    revisions = [each.text("revision") or each.text("commit") for each in (run, baseline)]
    if None in revisions or revisions[0] == revisions[1] or run.text("target") != baseline.text("target"):
        return ""
    if ours <= theirs or theirs <= ours:
        return (
            "The revisions differ, but the code that was loaded has the same hashes, so the change was not checked. "
            "Either it touches nothing that the target loads, or both loaded one copy, as from an editable install."
        )
    if strays := [*run.texts("outside_revision"), *baseline.texts("outside_revision")]:
        return f"{strays[0]} was loaded from the work tree, not from the revisions, as with an editable install."
    return ""


def _differences(run: Run, baseline: Run, counts: dict[str, Any]) -> list[str]:
    found = []
    if counts["only_in_run"] or counts["only_in_baseline"]:
        numbers = f"{counts['only_in_baseline']:,} ran only before, and {counts['only_in_run']:,} only after"
        found.append(f"The runs differ in their cases: {numbers}. `check` and `fuzz --no-steer` repeat theirs.")
    if run.text("device") != baseline.text("device"):
        found.append(f"The runs differ in their device: {baseline.text('device')} before, {run.text('device')} after.")
    old, new = baseline.table("versions"), run.table("versions")
    if changed := [f"{name} {old.get(name)} to {new[name]}" for name in new if old.get(name) != new[name]]:
        found.append(f"The runs differ in their libraries: {', '.join(changed)}.")
    return found


def _speed(passing: list[tuple[Row, Row]]) -> dict[str, Any] | None:
    timed = sorted(((old, new) for old, new in passing if old.timing and new.timing), key=lambda pair: pair[1].sizes)
    if not timed:
        return None
    cases = []
    for old, new in timed[:_MOST_LISTED]:
        (before, old_spread, old_graph), (after, new_spread, new_graph) = old.timing, new.timing
        clear = abs(after - before) > max(old_spread + new_spread, 0.02 * before)
        change = "within noise" if not clear else "slower" if after > before else "faster"
        cases.append({"label": str(new.case), "before": before, "after": after, "change": change})
        cases[-1]["in_graph"] = [old_graph, new_graph]
    ratio = statistics.geometric_mean(new.timing[0] / old.timing[0] for old, new in timed)
    return {"timed": len(timed), "ratio": ratio, "cases": cases}
