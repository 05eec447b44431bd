"""A report as JUnit XML: a test for each case, one for the run as a whole, and one for the comparison."""

from collections import Counter
from typing import Any
from xml.sax.saxutils import escape

from moecheck.reports.blocks import showable
from moecheck.reports.rows import Row, Run

_ELEMENTS = {"fail": "failure", "crash": "error", "timeout": "error"}
_IN_QUOTES = {'"': "&quot;", "\n": "&#10;"}


def junit(report: dict[str, Any], run: Run) -> str:
    target, verdict, comparison = report["run"]["target"] or "unknown", report["verdict"], report["comparison"]
    classes = {name: _quoted(name or target) for name in {None, *(row.target for row in run.rows)}}
    tests = [_case(row, classes[row.target]) for row in run.rows]
    # A run of nothing but skips must not look green.
    unsound = verdict["status"] == "no pass"
    tests.append(_test(classes[None], "enough was judged", "error" * unsound, " ".join(verdict["reasons"])))
    if comparison:
        element = {"regression": "failure", "not compared": "error"}.get(comparison["status"], "")
        said = [f"{name} {n}" for name in ("newly_failing", "no_longer_judged") if (n := comparison["counts"][name])]
        said += [
            f"less accurate in {each['group']}" for each in comparison["accuracy"] if each["change"] == "less accurate"
        ]
        said += [f"a looser contract: {way}" for way in comparison["looser_contract"]]
        tests.append(_test(classes[None], "no regression", element, "; ".join(said + comparison["warnings"])))
    counts = Counter(element for element, _ in tests)
    totals = f'tests="{len(tests)}" failures="{counts["failure"]}" errors="{counts["error"]}"'
    totals += f' skipped="{counts["skipped"]}" time="{sum(row.seconds or 0 for row in run.rows):.3f}"'
    head = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {totals}>\n<testsuite name={classes[None]} {totals}>'
    return "\n".join([head, *(text for _, text in tests), "</testsuite>\n</testsuites>\n"])


def _case(row: Row, classname: str) -> tuple[str, str]:
    name = "{} {} T={} E={} k={} H={} I={}".format(row.id, row.kind.dtype, *row.sizes)
    if row.status == "pass":
        return _test(classname, name, "", "", row.seconds)
    element = "skipped" if row.known is not None else _ELEMENTS.get(row.status, "skipped")
    return _test(classname, name, element, f"{row.status if row.known is None else 'known'}: {row.reason}", row.seconds)


def _test(classname: str, name: str, element: str, message: str, seconds: float | None = None) -> tuple[str, str]:
    start = f'<testcase classname={classname} name="{name}" time="{seconds or 0:.3f}"'
    return element, f"{start}><{element} message={_quoted(message)}/></testcase>" if element else f"{start}/>"


def _quoted(text: str) -> str:
    return f'"{escape(showable(text, 2500), _IN_QUOTES)}"'
