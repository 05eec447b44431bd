"""`moecheck draft`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import say
from moecheck.core.errors import InputError, Unsupported
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import read_description, read_saved_failures
from moecheck.reports import draft as markdown
from moecheck.reports.blocks import Block, Code, Listing, Paragraph

if TYPE_CHECKING:
    from moecheck.core.target import Target

DRAFTS, REPORT = "drafts", "report.md"


def draft(
    run: Annotated[Path, Argument(help="The folder of a check or a campaign.")],
    target: Annotated[str, Option(help="The run's target. A file never chooses the code that runs.")],
    ledger: options.LedgerName = None,
) -> None:
    """Write a bug report for each finding, under RUN/drafts. Nothing is sent anywhere, and no draft is overwritten."""
    from moecheck.harness.loading import load_target

    if not (run / "run.json").exists() and (inner := sorted(each.parent.name for each in run.glob("*/run.json"))):
        raise InputError(f"{run} is no run, but holds some: {', '.join(inner):.300}")
    facts, known = read_description(run), Ledger.named(ledger, target)
    if facts.get("target") != target:
        raise InputError(f"{run} is a run of {facts.get('target')!r:.200}, and not of {target!r}")
    if not (failures := list(read_saved_failures(run))):
        say(f"{run} has no findings.")
        raise typer.Exit
    loaded = load_target(target)
    for path, finding in failures:
        folder = run / DRAFTS / path.stem
        if (folder / REPORT).exists():
            say(f"{folder / REPORT}  is there already")
            continue
        folder.mkdir(parents=True, exist_ok=True)
        outcome, script = _script(loaded, target, finding.result, folder)
        entry = next((each for each in known.entries if each.excuses(finding.result)), None)
        (folder / REPORT).write_text(markdown.draft(finding, target, facts, entry, script))
        say(f"{folder / REPORT}  {outcome}")


def _script(target: "Target", name: str, failure: Result, folder: Path) -> tuple[str, list[Block]]:
    """What became of it: for the terminal, and for the report."""
    from moecheck.runs.scripts import SCRIPT, TENSORS, try_script, write_script

    try:
        write_script(target, failure, folder)
    except Unsupported as reason:
        return f"has no script: {reason}", []
    trial = try_script(name, failure, folder)
    where = "in Triton's interpreter, and has not run on a GPU" if trial.in_interpreter else "on this GPU"
    outcome = f"shows it {where}" if trial.shows_it else f"DID NOT show it {where}"
    words = [Code(f"python {SCRIPT}"), " needs only the engine, and ", Code(TENSORS), f" beside it. It {outcome}:"]
    return f"has a script that {outcome}", [Paragraph(words), Listing(trial.output)]
