"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from moecheck.core.errors import InputError

PINS = "Pin a part of every case"


def pin(text: str) -> object:
    return Option(help=text, rich_help_panel=PINS, show_default=False)


TargetName = Annotated[str, Option(help="file.py:function, package.module:function, or a registered name.")]
Device = Annotated[str, Option(help="auto (the GPU if there is one), cpu, cuda or cuda:N.")]
Out = Annotated[Path | None, Option(help="A folder for run.json, results.jsonl and failures/.")]
Timeout = Annotated[float, Option(min=0.001, max=1e6, help="Seconds a target may take on a case, compiling apart.")]
Memory = Annotated[str | None, Option(help="The memory budget, such as 8GiB. Default: 70% of what is free.")]


def integers(text: str | None, option: str) -> tuple[int, ...]:
    try:
        return () if text is None else tuple(dict.fromkeys(int(part) for part in text.split(",")))
    except ValueError:
        raise InputError(f"{option} takes whole numbers with commas between, such as 1,16; got {text!r}") from None


def share(text: str, option: str) -> float:
    """`90%`, `90` and `0.9` are the same share; `1` is all."""
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value <= 100:
        raise InputError(f"{option} takes a share, such as 90% or 0.9; got {text!r}")
    return value / 100 if text.endswith("%") or value > 1 else value
