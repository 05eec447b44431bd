"""The command line: the only part of moecheck that prints."""

import gc
import importlib
import sys

import typer

from moecheck import __version__
from moecheck.core.errors import InputError
from moecheck.system.host import GC_THRESHOLD

# Each command's module and summary. Only the one that is run is imported, which keeps --help quick.
_COMMANDS = {
    "check": ("check", "Judge a target on standard cases or a model's layer."),
    "fuzz": ("fuzz", "Search for bugs, and shrink what fails."),
    "audit": ("audit", "Judge a running model against its files."),
    "survey": ("survey", "Judge every back end of vLLM or SGLang."),
    "draft": ("draft", "Write a bug report for each finding of a run."),
    "replay": ("check", "Run a saved case or call again."),
    "report": ("report", "Report on a run, or compare it with a baseline."),
    "compare": ("report", "Judge two git revisions, and report the difference."),
    "merge": ("fuzz", "Join the shards of a campaign."),
    "export": ("exchange", "Write a case's tensors as safetensors."),
    "judge": ("exchange", "Judge an output that another program made."),
    "faults": ("faults", "Measure the oracle on planted faults."),
    "bench": ("bench", "Time targets side by side on a GPU."),
    "doctor": ("doctor", "Show what is installed, and which targets can run."),
}


def _top(version: bool = typer.Option(False, "--version", help="Print the version and stop.")) -> None:
    """Does this Mixture-of-Experts + LoRA kernel compute the right thing?

    Exit status: 0 pass; 1 a failure, crash or timeout; 2 bad input, or too little judged.
    """
    if version:
        typer.echo(f"moecheck {__version__}")
        raise typer.Exit


def _app(arguments: list[str]) -> typer.Typer:
    chosen = next((word for word in arguments if not word.startswith("-")), None)
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="rich" if chosen in _COMMANDS else None,
    )
    app.callback(invoke_without_command=True)(_top)
    for name, (module, summary) in _COMMANDS.items():
        function = getattr(importlib.import_module(f"moecheck.cli.{module}"), name) if name == chosen else lambda: None
        app.command(name, short_help=summary, context_settings={"ignore_unknown_options": name == "compare"})(function)
    return app


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    arguments = sys.argv[1:]
    for at, (word, following) in enumerate(zip(arguments, [*arguments[1:], "-"], strict=False)):
        if word == "--ray" and following.startswith("-"):  # typer has no options whose value may be left out
            from moecheck.fuzz.campaign.cluster import LOCAL

            arguments[at] = f"--ray={LOCAL}"
    try:
        _app(arguments)(arguments, prog_name="moecheck")
    except (InputError, OSError) as error:
        from moecheck.cli.display import complain

        complain(str(error))
        sys.exit(2)
