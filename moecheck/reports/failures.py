"""The distinct failures of a run, each with a way to see it again."""

import json
import shlex
from collections import defaultdict
from typing import Any

from moecheck.core.case import Case
from moecheck.fuzz.record import read_saved_failures, replay_command
from moecheck.reports.rows import Row, Run

_MOST_UNSAVED = 100


def failures(run: Run) -> list[dict[str, Any]]:
    """Those under `failures/`, and any that the run was stopped before it could save."""
    rows, target = [row for row in run.rows if row.is_failure and row.known is None], run.text("target") or ""
    found: list[dict[str, Any]] = []
    saved = set()
    for path, finding in read_saved_failures(run.folder) if rows else ():
        result = finding.result
        saved.add((result.status, result.signature, result.target))
        found.append(
            _entry(result.case, result.status, result.signature, result.reason, result.target or target)
            | {"replay": replay_command(path, result.target or target), "cases": finding.cases}
            | {"shrunk_from": str(finding.original) if finding.original != result.case else None}
            | {"flaky": finding.failed / finding.runs if finding.flaky else None}
        )
    if sum(each["cases"] for each in found) < len(rows):
        groups = grouped([row for row in rows if (row.status, row.signature, row.target) not in saved])
        found += [unsaved(group, target) for group in groups[:_MOST_UNSAVED]]
    return sorted(found, key=lambda each: -each["cases"])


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
    rest = {"replay": replay, "cases": len(group), "shrunk_from": None, "flaky": None}
    return _entry(case, row.status, row.signature, row.reason, target) | rest


def _entry(case: Case, status: str, cause: str, reason: str, target: str) -> dict[str, Any]:
    said = {"status": status, "cause": cause, "reason": reason, "target": target}
    return said | {"label": str(case), "case": case.to_dict(brief=True)}
