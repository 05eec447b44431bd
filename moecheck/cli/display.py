"""Results on a terminal. Text that came from a user or a target is shown as text, never as markup or escapes."""

import re
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from moecheck.fuzz.result import Result
from moecheck.runs.outcome import counts, judged_of_accepted

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

_COLOURS = {"pass": "green", "fail": "bold red", "crash": "bold red", "timeout": "bold red"}
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
TABLE_HEAD = Text(f"{'status':<13}{'budget':>7}{'max z':>8}{'rms z':>8}{'time':>7}  case", "dim")


def plain(text: str, style: str = "") -> Text:
    return Text(_CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text), style)


def say(text: str = "", style: str = "") -> None:
    console.print(plain(text, style))


def complain(text: str) -> None:
    Console(stderr=True, soft_wrap=True).print(Text.assemble(("error: ", "bold red"), plain(text)))


def status_text(status: str, width: int = 0) -> Text:
    return Text(status.ljust(width), _COLOURS.get(status, "yellow"))


def table_row(result: Result) -> Text:
    figures = f"{_figure(result.budget_used):>7}{_figure(result.max_z):>8}{_figure(result.rms_z):>8}"
    return Text.assemble(status_text(result.status, 13), f"{figures}{result.seconds:>6.1f}s  {result.case}")


def show_failure(target: str, result: Result, note: str = "") -> None:
    console.print(
        Text.assemble(status_text(result.status).plain.upper(), plain(f"  {target}  {result.case}"), style="bold"),
        end="",
    )
    say(f"    {note}" if note else "", "dim")
    for line in result.reason.splitlines():
        say(f"  {line}")


def show_summary(results: Sequence[Result], status: int, target: str, device: str, min_judged: float) -> None:
    unjudged = Counter((each.status, each.reason) for each in results if each.status != "pass" and not each.is_failure)
    for (kind, reason), times in unjudged.items():
        console.print(Text.assemble(status_text(kind), plain(f" ×{times}: {reason}")))
    tally = ", ".join(f"{number} {kind}" for kind, number in counts(results).items())
    word, colour = (("PASS", "bold green"), ("FAIL", "bold red"), ("NOT JUDGED", "bold yellow"))[status]
    console.print(Text.assemble((word, colour), plain(f"  {target}: {tally}, on {device}")))
    if status == 2:
        judged, accepted = judged_of_accepted(results)
        say(
            f"  {judged} of the {accepted} cases accepted were judged; a pass needs {min_judged:.0%}, and at least one."
        )


def _figure(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.2f}" if value < 100 else f"{value:.0f}" if value < 1e5 else ">1e5"
