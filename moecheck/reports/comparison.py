"""Before and after: one run against a baseline, case by case."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from moecheck.core.errors import InputError
from moecheck.core.supports import Supports
from moecheck.records.code_hashes import target_hashes
from moecheck.reports.drift import TOO_FEW, accuracy_changes
from moecheck.reports.failures import failures, grouped, unsaved
from moecheck.reports.rows import Row, Run
from moecheck.reports.summary import describe, incompleteness

_OUTCOMES = ("newly_failing", "no_longer_judged", "fixed", "still_failing", "bit_identical", "changed", "not_compared")
_MOST_LISTED, _MOST_ABSENT = 100, 0.5


def compare(run: Run, baseline: Run) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The comparison, and the run's failures, each with the number of its cases that are newly failing."""
    by_target = any(row.target for each in (run, baseline) for row in each.rows[:1])
    before, after = _by_case(baseline, by_target), _by_case(run, by_target)
    earlier = {row: before[key] for key, row in after.items() if key in before}
    old_bugs = {_bug(row, baseline, by_target) for row in baseline.rows if row.is_failure}
    outcomes: dict[str, list[Row]] = defaultdict(list)
    for row in after.values():
        is_old_bug = row.is_failure and _bug(row, run, by_target) in old_bugs
        outcomes[_outcome(earlier.get(row), row, is_old_bug)].append(row)
    passing = [(earlier[row], row) for row in (*outcomes["bit_identical"], *outcomes["changed"])]
    absent = [row for key, row in before.items() if key not in after]
    has_same_limits = _limits(run) == _limits(baseline)
    lost = [(row, row.status, row.reason) for row in outcomes["no_longer_judged"]]
    lost += [] if has_same_limits else _given_up(absent, run)
    counts: dict[str, Any] = {name: len(outcomes[name]) for name in _OUTCOMES} | {"no_longer_judged": len(lost)}
    counts |= {"only_in_baseline": len(absent), "only_in_run": len(after.keys() - before.keys())}
    accuracy = accuracy_changes(passing)

    doubts = list(_doubts(run, baseline, bool(passing or counts["fixed"]), accuracy))
    # Other limits move the cases, and what those lose is counted above.
    if has_same_limits and passing and len(absent) > _MOST_ABSENT * len(before):
        doubts.append(f"Only {len(before) - len(absent):,} of the baseline's {len(before):,} cases ran again.")
    if stale := _stale_code(run, baseline):
        doubts.append(stale)
        counts["not_compared"] += counts["bit_identical"]
        counts["bit_identical"] = None
    looser = _looser_contracts(run, baseline)
    found = failures(run, outcomes["newly_failing"])
    new = [each | {"cases": each["newly_failing"]} for each in found if each["newly_failing"]]
    excused = _listed([row for row in outcomes["newly_failing"] if row.known is not None], run)
    new += [each | {"newly_failing": each["cases"], "in_ledger": True} for each in excused]
    worse = counts["newly_failing"] or lost or looser or any(each["change"] == "less accurate" for each in accuracy)
    same = ["Both runs loaded the same code."] * (not stale and _is_same_code(run, baseline))
    comparison = {
        "status": "regression" if worse else "not compared" if doubts else "no regression",
        "baseline": describe(baseline),
        "warnings": doubts + same + _differences(run, baseline, counts),
        "counts": counts,
        "newly_failing": new[:_MOST_LISTED],
        "looser_contract": looser,
        "fixed": _listed([earlier[row] for row in outcomes["fixed"]], baseline),
        "no_longer_judged": [
            {"label": str(row.case), "status": status, "reason": reason} for row, status, reason in lost[:_MOST_LISTED]
        ],
        "accuracy": accuracy,
        "speed": _speed(passing),
    }
    return comparison, found


def _looser_contracts(run: Run, baseline: Run) -> list[str]:
    """A pass under a looser contract says less. Two runs of one target each are paired, whatever their names."""
    ours, theirs = run.contracts(), baseline.contracts()
    if len(ours) == len(theirs) == 1:
        return next(iter(ours.values())).looser_than(*theirs.values())
    return [f"{name}: {way}" for name in ours if name in theirs for way in ours[name].looser_than(theirs[name])]


def _doubts(run: Run, baseline: Run, has_pairs: bool, accuracy: list[dict[str, Any]]) -> Iterator[str]:
    """Why finding no regression would not mean that there is none."""
    for name, each in (("After", run), ("Before", baseline)):
        yield from (f"{name}: {gap}" for gap in (*each.texts("complaints"), incompleteness(each)) if gap)
    if not has_pairs:
        yield "No case passes in both runs."
    if any(each["change"] == TOO_FEW for each in accuracy):
        yield "The error grew, but on too few tokens to tell that from chance. Use more cases or tokens."


def _limits(run: Run) -> Supports | None:
    """Those that an older run does not list have their defaults."""
    try:
        return Supports(**run.table("supports")) if run.table("supports") else None
    except (TypeError, InputError) as error:
        raise InputError(f"supports in {run.folder / 'run.json'} is malformed: {error}") from None


def _given_up(absent: list[Row], run: Run) -> list[tuple[Row, str, str]]:
    """Cases are drawn within a target's limits. So narrower limits show as passes that the later run lacks."""
    if not (supports := _limits(run)):
        return []
    return [(row, "skip", why) for row in absent if row.status == "pass" and (why := supports.refusal(row.case))]


def _bug(row: Row, run: Run, by_target: bool) -> tuple[str, str, str | None]:
    """Without the line of a crash, which any edit may move."""
    return row.status, row.signature.rstrip("0123456789"), (row.target or run.text("target")) if by_target else None


def _by_case(run: Run, by_target: bool) -> dict[tuple[str, str | None], Row]:
    """Of a case that ran more than once, a failure counts first, and then a pass."""
    found: dict[tuple[str, str | None], Row] = {}
    only_target = run.text("target") if by_target else None
    for row in run.rows:
        key = row.id, row.target or only_target
        if (held := found.get(key)) is None or row.is_failure or not held.is_judged:
            found[key] = row
    return found


def _outcome(old: Row | None, new: Row, is_old_bug: bool) -> str:
    if new.is_failure:
        is_old = new.known is not None or is_old_bug
        if old is None or not old.is_judged:
            return "not_compared" if is_old else "newly_failing"
        # One bug may get its cause named on one output and not on the next.
        alike = new.status == old.status and not (new.signature and old.signature)
        return "still_failing" if old.is_failure and (is_old or alike) else "newly_failing"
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


def _is_same_code(run: Run, baseline: Run) -> bool:
    """A run may load a few files more, as it needs them. But code that differs has a file that each lacks."""
    ours, theirs = (set(target_hashes(each.table("code"))) for each in (run, baseline))
    names = {(each.text("target") or "").rpartition(":")[2] for each in (run, baseline)}
    return len(names) == 1 and (ours <= theirs or theirs <= ours)


def _stale_code(run: Run, baseline: Run) -> str:
    ours, theirs = ((each.text("revision") or each.text("commit"), each.facts.get("dirty")) for each in (run, baseline))
    if ours[0] and theirs[0] and ours != theirs and _is_same_code(run, baseline):
        return (
            "The revisions differ, but the code that was loaded has the same hashes. Either the change touches no code "
            "that the target loads, or both runs loaded one copy of it, as from an editable install."
        )
    if strays := [*run.texts("outside_revision"), *baseline.texts("outside_revision")]:
        return f"{strays[0]} was loaded, which is not the revision's own. Is it installed from elsewhere, or editable?"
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
