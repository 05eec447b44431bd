"""`moecheck report` and `moecheck compare`."""

import functools
import gc
import itertools
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from moecheck.cli.display import remark
from moecheck.cli.options import TargetName
from moecheck.core.errors import InputError
from moecheck.records.run_folder import set_aside

if TYPE_CHECKING:
    from moecheck.reports.report import Report

_FORMATS, _PRESENT = "Files to write; - is standard output", "Your present tolerances"
_NAMES = {"markdown": "report.md", "html": "report.html", "json": "report.json", "junit": "junit.xml"}
_STATUSES = {"no regression": 0, "regression": 1, "not compared": 2}

Atol = Annotated[float | None, Option(help="With --rtol: say what these miss.", rich_help_panel=_PRESENT)]
Rtol = Annotated[float | None, Option(help="As in assert_close.", rich_help_panel=_PRESENT)]
Planted = Annotated[bool, Option(help="Try planted faults against the tolerances, which takes a few seconds.")]
Strict = Annotated[
    bool, Option("--fail-on-regression", help="Exit with 1 on a regression, and with 2 if the runs cannot be compared.")
]


def _file(text: str) -> Any:
    return Option(help=text, rich_help_panel=_FORMATS, metavar="FILE")


def report(
    run: Annotated[Path, Argument(help="The folder that --out named.")],
    baseline: Annotated[Path | None, Option(help="An earlier run to compare with.")] = None,
    fail_on_regression: Strict = False,
    atol: Atol = None,
    rtol: Rtol = None,
    planted: Planted = True,
    markdown: Annotated[Path | None, _file("To paste in a PR. Default: standard output.")] = None,
    html: Annotated[Path | None, _file("One page with charts, which works offline.")] = None,
    json: Annotated[Path | None, _file("All the figures.")] = None,
    junit: Annotated[Path | None, _file("JUnit XML.")] = None,
    out: Annotated[Path | None, Option(help="A folder for all four.", rich_help_panel=_FORMATS)] = None,
) -> None:
    """Report on a run, or on how it differs from a baseline. It needs no GPU."""
    from moecheck.reports.report import Report

    gc.disable()  # for good: collecting the rows as the process ends takes longer than writing the report
    if fail_on_regression and baseline is None:
        raise InputError("--fail-on-regression needs --baseline")
    chosen = {"markdown": markdown, "html": html, "json": json, "junit": junit}
    files = _files_in(out) | {name: path for name, path in chosen.items() if path}
    made = Report.of(run, baseline, atol, rtol, planted)
    _deliver(made, files, quiet=markdown is not None)
    raise typer.Exit(_STATUSES[made.data["comparison"]["status"]] if fail_on_regression else 0)


def compare(
    words: Annotated[
        list[str],
        Argument(metavar="BASE [HEAD] [OPTIONS OF check]", help="Two git revisions; the second is HEAD by default."),
    ],
    target: TargetName = "optimized",
    setup: Annotated[str | None, Option(help="A shell command that builds each revision, in its copy.")] = None,
    fuzz: Annotated[
        int | None, Option(min=1, help="Run this many cases of `fuzz --no-steer`, and not those of `check`.")
    ] = None,
    out: Annotated[Path, Option(help="A folder for the two runs and the reports.")] = Path("runs/compare"),
    fail_on_regression: Strict = False,
    atol: Atol = None,
    rtol: Rtol = None,
    planted: Planted = True,
) -> None:
    """Judge two git revisions of your kernel on the same cases, and report the difference."""
    from moecheck.reports.report import Report
    from moecheck.reports.tolerances import present_tolerances
    from moecheck.runs.revisions import Repository

    revisions = list(itertools.takewhile(lambda word: not word.startswith("-"), words))
    if not 1 <= len(revisions) <= 2:
        raise InputError("compare takes one or two revisions first, and then options: `compare main HEAD --tokens 16`")
    if formats := [word for word in words if word.removeprefix("--") in _NAMES and word.startswith("--")]:
        raise InputError(f"compare needs no {formats[0]}: it writes every format into --out")
    present_tolerances(atol, rtol)
    repository = Repository.around_here()
    commits = dict(zip(("base", "head"), map(repository.commit, [*revisions, "HEAD"][:2]), strict=True))
    if commits["base"] == commits["head"]:
        raise InputError(f"both revisions are {commits['base'][:12]}. Only commits are compared, not the work tree")
    command = ["fuzz", "--no-steer", "--max-cases", str(fuzz)] if fuzz else ["check"]
    command, changed = [*command, *words[len(revisions) :]], repository.changed(*commits.values())
    _set_aside(out, commits)
    with tempfile.TemporaryDirectory(prefix="moecheck-") as scratch:
        for name, commit in commits.items():
            remark(f"{name}    {commit[:12]}")
            quick = ["--shrink-time", "0"] * (name == "base")
            repository.run(
                commit, changed, Path(scratch, name), setup, target, [*command, *quick], out.resolve() / name
            )
    made = Report.of(out / "head", out / "base", atol, rtol, planted)
    _deliver(made, _files_in(out))
    raise typer.Exit(_STATUSES[made.data["comparison"]["status"]] if fail_on_regression else 0)


def _set_aside(out: Path, runs: Iterable[str]) -> None:
    """The last comparison must not stand in for one that breaks off, nor lend a campaign its saved failures."""
    folders = [out / name for name in runs if (out / name).exists()]
    if strangers := [
        folder for folder in folders if not (folder / "results.jsonl").is_file() and any(folder.glob("[!.]*"))
    ]:
        raise InputError(f"{strangers[0]} is in the way, and is no run. Give another --out")
    if present := [*folders, *filter(Path.exists, _files_in(out).values())]:
        set_aside(out, present)


def _files_in(folder: Path | None) -> dict[str, Path]:
    return {name: folder / file for name, file in _NAMES.items()} if folder else {}


def _deliver(made: "Report", files: dict[str, Path], quiet: bool = False) -> None:
    """Standard output gets the Markdown, unless `quiet`, or it was asked for by name."""
    printed = [name for name, path in files.items() if str(path) == "-"] or ["markdown"] * (not quiet)
    render = functools.cache(lambda name: getattr(made, name)())
    for name, path in files.items():
        if str(path) == "-":
            continue
        if path.name in ("run.json", "results.jsonl"):
            raise InputError(f"--{name} {path} would overwrite a run's record")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render(name), encoding="utf-8")
        remark(f"wrote   {path}")
    for name in printed:
        sys.stdout.buffer.write(render(name).encode())
