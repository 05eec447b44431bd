"""The command line: the only part of moecheck that prints."""

import sys

import typer

from moecheck import __version__
from moecheck.cli.bench import bench
from moecheck.cli.check import check, replay
from moecheck.cli.display import complain
from moecheck.cli.doctor import doctor
from moecheck.cli.exchange import export, judge
from moecheck.cli.faults import faults
from moecheck.cli.fuzz import fuzz, merge
from moecheck.core.errors import InputError
from moecheck.fuzz.campaign.cluster import LOCAL

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (check, fuzz, replay, merge, export, judge, faults, bench, doctor):
    app.command()(command)


@app.callback(invoke_without_command=True)
def _top(version: bool = typer.Option(False, "--version", help="Print the version and stop.")) -> None:
    """Does this Mixture-of-Experts + LoRA kernel compute the right thing?

    Exit status: 0 pass; 1 a failure, crash or timeout; 2 bad input, or too little judged.
    """
    if version:
        typer.echo(f"moecheck {__version__}")
        raise typer.Exit


def main() -> None:
    arguments = sys.argv[1:]
    for at, (word, following) in enumerate(zip(arguments, [*arguments[1:], "-"], strict=False)):
        if word == "--ray" and following.startswith("-"):  # typer has no options whose value may be left out
            arguments[at] = f"--ray={LOCAL}"
    try:
        app(arguments, prog_name="moecheck")
    except (InputError, OSError) as error:
        complain(str(error))
        sys.exit(2)
