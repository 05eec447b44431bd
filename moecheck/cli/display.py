"""Results on a terminal. Text that came from a user or a target is shown as text, never as markup or escapes."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from moecheck.core.precision import Precision
from moecheck.records.finding import Finding
from moecheck.records.result import Result
from moecheck.records.run_folder import regression_test, replay_command
from moecheck.records.tally import Tally
from moecheck.reports.blocks import showable

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

_COLOURS = {"pass": "green", "fail": "bold red", "crash": "bold red", "timeout": "bold red"}
TABLE_HEAD = Text(f"{'status':<13}{'budget':>7}{'max z':>8}{'rms z':>8}{'time':>7}  case", "dim")


def plain(text: str, style: str = "") -> Text:
    return Text(showable(text), style)


def say(text: str = "", style: str = "") -> None:
    console.print(plain(text, style))


def remark(text: str) -> None:
    """For a command whose standard output is a document."""
    Console(stderr=True, soft_wrap=True).print(plain(text))


def complain(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), plain(text)))


def say_outcome(exit_status: int, text: str) -> None:
    word, colour = (("PASS", "bold green"), ("FAIL", "bold red"), ("NO PASS", "bold yellow"))[exit_status]
    console.print(Text.assemble((word, colour), plain(f"  {text}")))


def status_text(status: str, width: int = 0) -> Text:
    return Text(status.ljust(width), _COLOURS.get(status, "yellow"))


def table_row(result: Result) -> Text:
    figures = f"{_figure(result.budget_used):>7}{_figure(result.max_z):>8}{_figure(result.rms_z):>8}"
    sampled = f"  (judged on a sample of {result.sampled_tokens} tokens)" if result.sampled_tokens else ""
    sampled += f"  {result.timing['microseconds']:,.0f} µs" if result.timing else ""
    return Text.assemble(status_text(result.status, 13), f"{figures}{result.seconds:>6.1f}s  {result.case}{sampled}")


def show_target(name: str, info: dict[str, Any]) -> None:
    """`info` is what a worker says of itself."""
    stage = info["supports"].get("stage", "layer")
    say(f"target    {name}" + f"  (the {stage} stage alone)" * (stage != "layer"))
    for note in info.get("target_notes", ()):
        say(f"          {note}")
    say(f"device    {info['device']}")


def show_finding(target: str, finding: Finding, path: Path, shown: Result | None = None) -> None:
    """`shown` is the failure to describe, if not the shrunk one."""
    result, shrunk = shown or finding.result, finding.result.case != finding.original
    console.print(plain(f"{result.status.upper()}  {target}  {result.case}", "bold"), end="")
    say(f"    and {finding.cases - 1} more like it" if finding.cases > 1 else "", "dim")
    if finding.condition:
        say(f"  It {finding.condition}.")
    for line in result.reason.splitlines():
        say(f"  {line}")
    if finding.flaky:
        say(
            f"  Flaky: it failed {finding.failed} of {finding.runs} runs ({finding.failed / finding.runs:.0%}).",
            "yellow",
        )
    if not finding.investigated and shown is None:
        say("  Not shrunk yet: resuming the campaign does that.", "yellow")
    if shrunk:
        say(f"  Shrunk to {finding.result.case}" if shown else f"  Shrunk from {finding.original}")
    say("  " + replay_command(path, target) + "\n")
    if shown is None:
        say(textwrap.indent(regression_test(finding, target), "    "), "dim")


def show_verdict(tally: Tally, status: int, target: str, info: dict[str, Any], notes: Sequence[str]) -> None:
    """`info` is what a worker says of itself."""
    for kernel, configs in tally.configs.items():
        say(f"autotune  {kernel}: {len(configs)} configs judged")
        for config, cases in configs.items():
            say(f"            {config}  ×{cases}", "dim")
    for (kind, reason), times in tally.reasons.items():
        console.print(Text.assemble(status_text(kind), plain(f" ×{times}: {reason}")))
    say_outcome(status, f"{target}: {tally}, on {info['device']}")
    if "precision" in info:  # runs of the first release do not record it
        say(f"  Precision contract: {Precision.from_dict(info['precision'])}.")
    for note in notes:
        say(f"  {note}")


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}" if value < 1e5 else ">1e5"
