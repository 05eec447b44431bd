"""All that a report says, as the JSON that schema.json describes. The other formats are drawn from it."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from moecheck.records.result import REASONS, STATUSES
from moecheck.reports.rows import Kind, Row, Run

FORMAT_VERSION = 1
_GROUPINGS = ("weight_format", "adapters", "split")
_MOST_REASONS = 100


def summarize(run: Run) -> dict[str, Any]:
    """Without the failures, which a comparison labels, and the tolerances."""
    statuses, judged = Counter(row.status for row in run.rows), [row for row in run.rows if row.is_judged]
    launches: Counter[str] = Counter()
    for names, cases in Counter(row.kernels for row in judged if row.status in ("pass", "fail")).items():
        launches.update(dict.fromkeys(names, cases))
    reasons = Counter((row.status, REASONS.get(row.code, row.reason)) for row in run.rows if not row.is_judged)
    return {
        "version": FORMAT_VERSION,
        "verdict": verdict(run),
        "run": describe(run),
        "counts": {status: statuses[status] for status in STATUSES},
        "judged": len(judged),
        "sampled": sum(row.sampled for row in judged),
        "not_judged": [
            {"status": status, "reason": reason, "cases": cases}
            for (status, reason), cases in reasons.most_common(_MOST_REASONS)
        ],
        "known": dict(Counter(row.known for row in judged if row.known is not None and row.is_failure)),
        "kernels": dict(launches.most_common()),
        "configs": _configs(run),
        "accuracy": _accuracy(judged),
        "coverage": _coverage(run),
    }


def describe(run: Run) -> dict[str, Any]:
    dirty = run.facts.get("dirty")
    return {
        "folder": str(run.folder),
        **{name: run.text(name) for name in ("target", "command", "commit", "revision", "device", "started")},
        "dirty": dirty if isinstance(dirty, bool) else None,
        "on_gpu": run.facts.get("device_type") == "cuda",
        "versions": {name: str(version) for name, version in run.table("versions").items()},
        "notes": [*run.texts("target_notes"), *run.texts("notes")],
        "target_notes": run.texts("target_notes"),
        "precisions": {target: contract.to_dict() for target, contract in run.contracts().items()},
    }


def verdict(run: Run) -> dict[str, Any]:
    """The results decide a failure. A pass also needs the run's own word that it ended well, and all of its lines."""
    reasons, stated = run.texts("complaints"), run.facts.get("exit_status")
    if gap := incompleteness(run):
        reasons.append(gap)
    if not any(row.is_judged for row in run.rows) and not reasons:
        reasons.append("No case was judged.")
    if any(row.is_failure and row.known is None for row in run.rows):
        return {"status": "fail", "reasons": reasons}
    if stated != 0 and not reasons:
        reasons.append("The run did not end with a pass.")
    return {"status": "no pass" if reasons else "pass", "reasons": reasons}


def incompleteness(run: Run) -> str:
    """Why the record is not that of a whole run; empty if it is."""
    if "exit_status" not in run.facts or run.facts.get("finished") is False:
        return "The run did not finish."
    if (expected := run.facts.get("cases")) != len(run.rows):
        return f"run.json counts {expected} cases, and results.jsonl holds {len(run.rows)}."
    return ""


def _accuracy(judged: list[Row]) -> list[dict[str, Any]]:
    by_kind: dict[tuple[Kind, str | None], list[Row]] = defaultdict(list)
    for row in judged:
        by_kind[row.kind, row.target].append(row)
    groups: dict[tuple[int, str, str], list[Row]] = defaultdict(list)
    for (kind, target), rows in by_kind.items():
        for number, name in enumerate((kind.precision, *(getattr(kind, each) for each in _GROUPINGS), target)):
            if name is not None:
                groups[number, name, kind.precision] += rows
    return [
        {"by": ("dtype", *_GROUPINGS, "target")[number], "name": name, "precision": precision, **_figures(rows)}
        for (number, name, precision), rows in sorted(groups.items(), key=lambda group: group[0])
    ]


def _figures(judged: list[Row]) -> dict[str, Any]:
    """Of the cases that passed: a failure's errors are those of its bug."""
    rows = [row for row in judged if row.status == "pass"]

    def over(values: Iterable[float | None], pick: Callable[[list[float]], float]) -> float | None:
        return pick(known) if (known := [each for each in values if each is not None]) else None

    return {
        "passed": len(rows),
        "failed": len(judged) - len(rows),
        "budget_used": over([row.budget_used for row in rows], max),
        "absolute": over([row.absolute for row in rows], max),
        "relative": over([row.relative for row in rows], statistics.median),
        "ulps": over([row.ulps for row in rows], max),
        "adapter_error_seen": over([row.adapter_error_seen for row in rows], min),
    }


def _configs(run: Run) -> dict[str, dict[str, int]]:
    return {
        kernel: {config: cases for config, cases in configs.items() if type(cases) is int}
        for kernel, configs in run.table("configs").items()
        if isinstance(configs, dict)
    }


def _coverage(run: Run) -> dict[str, Any] | None:
    found = run.table("coverage")
    counts = {name: found.get(name) for name in ("pairs_judged", "pairs_possible")}
    lists = {name: found.get(name, ()) for name in ("never_reached", "never_together")}
    if any(type(each) is not int for each in counts.values()) or any(type(each) is not list for each in lists.values()):
        return None
    return counts | {name: list(map(str, each)) for name, each in lists.items()}
