"""The distinct failures of a run, each with a way to see it again."""

import json
import shlex
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

from moecheck.core.case import Case
from moecheck.records.finding import Finding
from moecheck.records.run_folder import read_saved_failures, replay_command
from moecheck.reports.rows import Row, Run

_MOST_UNSAVED = 100


def failures(run: Run, newly_failing: Collection[Row] | None = None) -> list[dict[str, Any]]:
    """Those under `failures/`, and any that the run was stopped before it could save.

    Given the rows that a comparison found newly failing, each entry says how many of them it holds.
    """
    rows, target = [row for row in run.rows if row.is_failure and row.known is None], run.text("target") or ""
    saved = list(read_saved_failures(run.folder)) if rows else []
    members, others = _rows_of_each([finding for _, finding in saved], rows)
    found = [(_saved(path, finding, target), own) for (path, finding), own in zip(saved, members, strict=True)]
    new = set(newly_failing or ())
    if sum(finding.cases for _, finding in saved) >= len(rows):  # the others are counted in some finding
        others = [row for row in others if row in new]
    groups = sorted(grouped(others), key=new.isdisjoint)
    found += [(unsaved(group, target), group) for group in groups[:_MOST_UNSAVED]]
    if newly_failing is not None:
        for entry, own in found:
            entry["newly_failing"] = len(new.intersection(own))
    return sorted((entry for entry, _ in found), key=lambda entry: -entry["cases"])


def _rows_of_each(findings: list[Finding], rows: list[Row]) -> tuple[list[list[Row]], list[Row]]:
    """The rows of each finding, and the rows of none.

    A finding lists its cases. Those of older or stopped runs, and those past the end of a list, go by their cause.
    """
    by_id: dict[tuple[str, str | None], int] = {}
    by_cause: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
    for number, finding in enumerate(findings):
        result = finding.result
        by_id |= {(case_id, result.target): number for case_id in finding.members or (finding.original.id,)}
        by_cause[result.status, result.signature, result.target].append(number)
    members: list[list[Row]] = [[] for _ in findings]
    unlisted, others = [], []
    for row in rows:
        if (row.id, row.target) in by_id:
            members[by_id[row.id, row.target]].append(row)
        else:
            unlisted.append(row)
    for row in unlisted:
        if alike := by_cause.get((row.status, row.signature, row.target)):
            most_missing = max(alike, key=lambda number: findings[number].cases - len(members[number]))
            members[most_missing].append(row)
        else:
            others.append(row)
    return members, others


def _saved(path: Path, finding: Finding, target: str) -> dict[str, Any]:
    result, target = finding.result, finding.result.target or target
    return _entry(result.case, result.status, result.signature, result.reason, target) | {
        "condition": finding.condition,
        "replay": replay_command(path, target),
        "cases": finding.cases,
        "shrunk_from": str(finding.original) if finding.original != result.case else None,
        "flaky": finding.failed / finding.runs if finding.flaky else None,
    }


def grouped(rows: list[Row]) -> list[list[Row]]:
    """Failures by their cause, the commonest first."""
    groups: dict[tuple[str, str, str | None], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.status, row.signature, row.target].append(row)
    return sorted(groups.values(), key=len, reverse=True)


def unsaved(group: list[Row], target: str) -> dict[str, Any]:
    """The smallest stands for the group. Its command needs no file."""
    row = min(group, key=lambda each: each.sizes)
    case, target = row.case, row.target or target
    replay = (
        f"moecheck replay <(echo {shlex.quote(json.dumps(case.to_dict(brief=True)))}) --target {shlex.quote(target)}"
    )
    rest = {"condition": "", "replay": replay, "cases": len(group), "shrunk_from": None, "flaky": None}
    return _entry(case, row.status, row.signature, row.reason, target) | rest


def _entry(case: Case, status: str, cause: str, reason: str, target: str) -> dict[str, Any]:
    said = {"status": status, "cause": cause, "reason": reason, "target": target}
    return said | {"label": str(case), "case": case.to_dict(brief=True)}
