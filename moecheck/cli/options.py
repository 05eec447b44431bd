"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from moecheck.core.case import ALL_ACTIVATIONS, DTYPES, WEIGHT_FORMATS
from moecheck.core.errors import InputError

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

Tokens = Annotated[str | None, pin("Such as 1,16,1024.")]
Dtype = Annotated[str | None, pin(", ".join(DTYPES))]
Slots = Annotated[int | None, pin("Adapter slots, 0 to 32.")]
Rank = Annotated[int | None, pin("Of every adapter, 1 to 256.")]
Ep = Annotated[int | None, pin("Expert-parallel ranks; each part and the sum are judged.")]
Tp = Annotated[int | None, pin("Tensor-parallel ranks; likewise.")]
Hidden = Annotated[int | None, pin("H")]
Intermediate = Annotated[int | None, pin("I")]
Experts = Annotated[int | None, pin("E")]
TopK = Annotated[int | None, pin("k")]
WeightFormat = Annotated[str | None, pin(", ".join(WEIGHT_FORMATS))]
ActivationName = Annotated[str | None, pin(", ".join(ALL_ACTIVATIONS))]
Fp8Activations = Annotated[bool, Option("--fp8-activations", help="With FP8 weights.", rich_help_panel=PINS)]


def fields(
    dtype: str | None,
    hidden: int | None,
    intermediate: int | None,
    experts: int | None,
    top_k: int | None,
    weight_format: str | None,
    activation: str | None,
    fp8_activations: bool,
) -> dict[str, Any]:
    """The fields of `Case` that were pinned."""
    values = {
        "dtype": next((name for name, short in DTYPES.items() if short == dtype), dtype),
        "hidden": hidden,
        "intermediate": intermediate,
        "experts": experts,
        "top_k": top_k,
        "weight_format": weight_format,
        "activation": activation,
        "fp8_activations": fp8_activations or None,
    }
    return {name: value for name, value in values.items() if value is not None}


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
