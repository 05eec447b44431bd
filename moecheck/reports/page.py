"""A report as one HTML file. Its text is escaped here; its script only draws, and sets text as text."""

import base64
import hashlib
import html
import json
import string
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from moecheck.core.error_scales import MAP_STEPS, Z_RANGE
from moecheck.fuzz.search.features import features
from moecheck.records.run_folder import profile_path, read_profile
from moecheck.reports import document
from moecheck.reports.blocks import Block, Code, Heading, Items, Listing, Paragraph, Strong, Table, Text, showable
from moecheck.reports.rows import Row, Run

_ASSETS = Path(__file__).parent / "assets"
_MOST_LISTED, _MOST_ROWS, _MOST_SURVEYED = 20, 3000, 500
_ROW_BYTES = _PROFILE_BYTES = 1_600_000


def page(report: dict[str, Any], run: Run) -> str:
    script = "".join((_ASSETS / name).read_text(encoding="utf-8") for name in ("charts.js", "page.js"))
    drawn = {path.stem for path in profile_path(run.folder, "").parent.glob("*.json")}
    rows = _chosen(run.rows, drawn)
    profiles = ((row.key, read_profile(run.folder, row.key)) for row in rows if row.key in drawn)
    data = {
        "total": len(run.rows),
        "rows": list(_within(map(_row, rows), _ROW_BYTES)),
        "profiles": dict(_within(profiles, _PROFILE_BYTES)),
        "features": _features(run.rows),
        "scales": {"map_steps": MAP_STEPS, "z_range": Z_RANGE},
    }
    sections = {"opening": document.opening, "details": document.details, "coverage": document.coverage}
    return string.Template((_ASSETS / "page.html").read_text(encoding="utf-8")).substitute(
        {name: "\n".join(map(_block, section(report, _MOST_LISTED))) for name, section in sections.items()},
        title=html.escape(showable(report["run"]["target"] or "", 100)),
        mood=_mood(report),
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        data=_embedded(data),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _mood(report: dict[str, Any]) -> str:
    statuses = {report["verdict"]["status"], (report["comparison"] or {}).get("status")}
    return (
        "bad" if statuses & {"fail", "regression"} else "unsure" if statuses & {"no pass", "not compared"} else "good"
    )


def _chosen(rows: list[Row], drawn: set[str]) -> list[Row]:
    """Those with a profile, then failures, then those nearest their budget, then an even spread."""
    # The largest output shows a pattern best.
    pictured = sorted((row for row in rows if row.key in drawn), key=_interest) if drawn else []
    share = _MOST_ROWS // 3
    failures = [row for row in rows if row.is_failure][:share]
    nearest = sorted((row for row in rows if row.status == "pass"), key=lambda row: -(row.budget_used or 0))[:share]
    spread = rows if len(rows) <= _MOST_ROWS else _spread(rows, share)
    return list(dict.fromkeys((*pictured[:share], *failures, *nearest, *spread)))[:_MOST_ROWS]


def _interest(row: Row) -> tuple[bool, int]:
    return not row.is_failure, -min(row.sizes[0], 48) * min(row.sizes[3], 384)


def _spread(rows: list[Row], most: int) -> list[Row]:
    return rows[:: max(1, -(-len(rows) // most))]


def _row(row: Row) -> dict[str, Any]:
    T, _, k, H, I = row.sizes
    said = {"key": row.key, "status": row.status, "reason": showable(row.reason, 400), "dtype": row.kind.dtype}
    said["label"] = (f"{showable(row.target, 80)}  " if row.target else "") + str(row.case)
    figures = {name: getattr(row, name) for name in ("budget_used", "absolute", "relative", "ulps")}
    return said | figures | {"size": T * k * H * I}


def _features(rows: list[Row]) -> dict[str, Any]:
    judged = [row for row in rows if row.is_judged]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for row in (surveyed := _spread(judged, _MOST_SURVEYED)):
        for name, value in features(row.case).items():
            counts[name][value] += 1
    return {"surveyed": len(surveyed), "judged": len(judged), "counts": counts}


def _within(entries: Iterable[Any], room: int) -> Iterator[Any]:
    for entry in entries:
        if (room := room - len(_embedded(entry))) < 0:
            return
        yield entry


def _embedded(data: Any) -> str:
    """With no `<`, nothing in it can end the element that holds it."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"<h{block.level}>{_inline(block.text)}</h{block.level}>"
    if isinstance(block, Paragraph):
        return f"<p>{_inline(block.text)}</p>"
    if isinstance(block, Items):
        return f"<ul>{''.join(f'<li>{_inline(item)}</li>' for item in block.items)}</ul>"
    if isinstance(block, Listing):
        return f"<pre>{html.escape(showable(block.text))}</pre>"
    if isinstance(block, Table):
        rows = [_cells("th", block.head, block.labels), *(_cells("td", row, block.labels) for row in block.rows)]
        return f'<div class="wide"><table>{"".join(rows)}</table></div>'
    return f"<details><summary>{html.escape(block.title)}</summary>{''.join(map(_block, block.blocks))}</details>"


def _cells(tag: str, cells: Iterable[Text], labels: int) -> str:
    kinds = ("label", "number")
    shown = (f"<{tag} class={kinds[n >= labels]}>{_inline(cell)}</{tag}>" for n, cell in enumerate(cells))
    return f"<tr>{''.join(shown)}</tr>"


def _inline(text: Text) -> str:
    spans = []
    for part in [text] if isinstance(text, str) else text:
        tag = "code" if isinstance(part, Code) else "strong" if isinstance(part, Strong) else ""
        shown = html.escape(showable(part, 400))
        spans.append(f"<{tag}>{shown}</{tag}>" if tag else shown)
    return "".join(spans)
