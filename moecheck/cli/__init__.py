"""The command line: the only part of moecheck that prints."""

import sys

import typer

from moecheck import __version__
from moecheck.cli.bench import bench
from moecheck.cli.check import check, replay
from moecheck.cli.display import complain
from moecheck.cli.doctor import doctor
from moecheck.cli.faults import faults
from moecheck.core.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (check, replay, faults, bench, doctor):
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
    try:
        app(prog_name="moecheck")
    except (InputError, OSError) as error:
        complain(str(error))
        sys.exit(2)
