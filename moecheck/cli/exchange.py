"""`moecheck export` and `moecheck judge`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.records.run_folder import read_case


def export(
    case_file: Annotated[Path, Argument(help="A file from failures/, or a case in JSON.")],
    file: Annotated[Path | None, Argument(help="Default: the case file's name, as .safetensors.")] = None,
    out: Annotated[Path | None, Option(help="The same as FILE.")] = None,
) -> None:
    """Write a case's tensors as safetensors, for a kernel outside Python."""
    case, path = read_case(case_file)[0], out or file or case_file.with_suffix(".safetensors")
    from moecheck.core.dtypes import dtype_name
    from moecheck.runs import exchange

    for name, tensor in exchange.export(case, path).items():
        say(f"{name:<20}{dtype_name(tensor.dtype):<15}{list(tensor.shape)}")
    say(f"Wrote {path}. Its output is [{case.tokens}, {case.hidden}] in {case.dtype}.")
    if case.backward:
        say("Save it as `output` in a .safetensors, with each gradient under a name such as `grad.up.lora_a`.")


def judge(
    case_file: Annotated[Path, Argument(help="An exported file, or the case that it came from.")],
    output: Annotated[Path, Argument(help="A .safetensors, a .npy, or raw rows.")],
    rounds: Annotated[str | None, Option(help="The places where the kernel rounds, with commas between.")] = None,
    tf32: Annotated[bool, Option("--tf32", help="float32 goes through tensor cores.")] = False,
    device: Device = "auto",
) -> None:
    """Judge an output that any other program made."""
    precision = Precision(set(USUAL_PLACES if rounds is None else filter(None, rounds.split(","))), tf32=tf32)
    from moecheck.runs import exchange
    from moecheck.system.device import pick_device

    case = exchange.read_any_case(case_file)
    verdict = exchange.judge_file(case, output, precision, pick_device(device))
    used = f"  ({verdict.budget_used:.2f} of the budget)" if verdict and verdict.budget_used else ""
    say(f"{verdict.status.upper()}  {case}{used}", "bold")
    if verdict.reason:
        say(f"  {verdict.reason}")
    say(f"  Precision contract: {precision}.")
    raise typer.Exit(("pass", "fail", "inconclusive").index(verdict.status))
