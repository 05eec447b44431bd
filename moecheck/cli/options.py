"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moecheck.core.case import DTYPES, FIELDS
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins

PINS = "Pin a part of every case"
_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def pin(text: str) -> object:
    return Option(help=text, rich_help_panel=PINS, show_default=False)


TargetName = Annotated[str, Option(help="file.py:function, package.module:function, or a registered name.")]
Device = Annotated[str, Option(help="auto (the GPU if there is one), cpu, cuda or cuda:N.")]
Out = Annotated[Path | None, Option(help="A folder for run.json, results.jsonl and failures/.")]
Timeout = Annotated[float, Option(min=0.001, max=1e6, help="Seconds a target may take on a case, compiling apart.")]
Memory = Annotated[str | None, Option(help="The memory budget, such as 8GiB. Default: 70% of what is free.")]
MinJudged = Annotated[str, Option(help="The share of accepted cases that a pass must have judged.")]
Kernels = Annotated[
    list[str] | None,
    Option("--require-kernel", help="Exit with 2 unless a judged case launches this Triton kernel. Repeatable."),
]
LedgerName = Annotated[
    str | None, Option("--ledger", help="A TOML file of known failures, or `shipped` for the target's own.")
]

_COMMON_PINS: dict[str, Any] = {
    "tokens": Annotated[str | None, pin("Such as 1,16,1024.")],
    "slots": Annotated[int | None, pin("Adapter slots, 0 to 32.")],
    "rank": Annotated[int | None, pin("Of every adapter, 1 to 256.")],
    "ep": Annotated[int | None, pin("Expert-parallel ranks; each part and the sum are judged.")],
    "tp": Annotated[int | None, pin("Tensor-parallel ranks; likewise.")],
}


def with_pins(command: Callable[..., None]) -> Callable[..., None]:
    """Gives `command` its argument `pins` from options: the common ones, and those that fields of `Case` declare."""
    options = _COMMON_PINS | {name: _field_option(name) for name, each in FIELDS.items() if each.option}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: value for name in options if (value := arguments.pop(name)) is not None}
        given["tokens"] = integers(given.get("tokens"), "--tokens")
        if "dtype" in given:
            given["dtype"] = next((name for name, short in DTYPES.items() if short == given["dtype"]), given["dtype"])
        command(**arguments, pins=Pins.of(**given))

    own = [each for each in signature(command).parameters.values() if each.name != "pins"]
    added = [Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=each) for name, each in options.items()]
    run.__signature__ = Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return run


def _field_option(name: str) -> Any:
    declared = FIELDS[name]
    if declared.is_flag:
        return Annotated[bool | None, Option(f"--{name.replace('_', '-')}", help=declared.option, rich_help_panel=PINS)]
    return Annotated[(str if declared.choices else int) | None, pin(declared.option)]


def duration(text: str, option: str) -> float:
    """Seconds, from `30s`, `5m`, `1h30m` or `45`."""
    part = r"(\d{1,7}(?:\.\d+)?) ?(?:([smhd])(?:ec|in|r)?|$)"
    if re.fullmatch(f"(?:{part})+", text):
        if seconds := sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text)):
            return seconds
    raise InputError(f"{option} takes a time above zero, such as 30s, 5m or 1h30m; got {text!r:.60}")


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
