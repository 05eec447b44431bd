"""`moecheck check` and `moecheck replay`."""

import shlex
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from typer import Argument, Option

from moecheck.cli import options
from moecheck.cli.display import TABLE_HEAD, console, say, show_failure, show_summary, table_row
from moecheck.cli.options import Device, Memory, Out, TargetName, Timeout, pin
from moecheck.core.case import ACTIVATIONS, DTYPES, WEIGHT_FORMATS
from moecheck.fuzz.result import Result
from moecheck.fuzz.shrinking import shrink
from moecheck.fuzz.worker import Worker
from moecheck.runs.outcome import counts, distinct_failures, exit_status
from moecheck.runs.planning import Pins, Plan, plan
from moecheck.runs.record import Record, read_case

_MODEL = "A real model"


def check(
    target: TargetName = "optimized",
    model: Annotated[
        str | None, Option(help="A preset, a checkpoint folder or a hub id.", rich_help_panel=_MODEL)
    ] = None,
    layer: Annotated[
        str | None,
        Option("--layer", "--layers", help="Such as 0,12. Default: the first with experts.", rich_help_panel=_MODEL),
    ] = None,
    prompt: Annotated[
        str | None, Option(help="Text whose activations and routing are used.", rich_help_panel=_MODEL)
    ] = None,
    tokens: Annotated[str | None, pin("Such as 1,16,1024.")] = None,
    dtype: Annotated[str | None, pin(", ".join(DTYPES))] = None,
    slots: Annotated[int | None, pin("Adapter slots, 0 to 32.")] = None,
    rank: Annotated[int | None, pin("Of every adapter, 1 to 256.")] = None,
    ep: Annotated[int | None, pin("Judge each part of this many expert-parallel ranks.")] = None,
    tp: Annotated[int | None, pin("Judge each part of this many tensor-parallel ranks.")] = None,
    hidden: Annotated[int | None, pin("H")] = None,
    intermediate: Annotated[int | None, pin("I")] = None,
    experts: Annotated[int | None, pin("E")] = None,
    top_k: Annotated[int | None, pin("k")] = None,
    weight_format: Annotated[str | None, pin(", ".join(WEIGHT_FORMATS))] = None,
    activation: Annotated[str | None, pin(", ".join(ACTIVATIONS))] = None,
    fp8_activations: Annotated[
        bool, Option("--fp8-activations", help="With FP8 weights.", rich_help_panel=options.PINS)
    ] = False,
    seed: Annotated[int, pin("Of the generated values. Default: 0.")] = 0,
    device: Device = "auto",
    out: Out = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
    min_judged: Annotated[str, Option(help="The share of accepted cases that a pass must have judged.")] = "90%",
    shrink_time: Annotated[float, Option(min=0, help="Seconds spent on making failing cases smaller.")] = 15,
) -> None:
    """Judge a target on the standard cases, or on a model's layer."""
    fields = {
        "dtype": next((name for name, short in DTYPES.items() if short == dtype), dtype),
        "hidden": hidden,
        "intermediate": intermediate,
        "experts": experts,
        "top_k": top_k,
        "weight_format": weight_format,
        "activation": activation,
        "seed": seed,
        "fp8_activations": fp8_activations or None,
    }
    given = {name: value for name, value in fields.items() if value is not None}
    pins = Pins(options.integers(tokens, "--tokens"), slots, rank, ep, tp, given)
    layers, needed = options.integers(layer, "--layer"), options.share(min_judged, "--min-judged")
    with Worker(target, device, case_timeout, memory) as worker:
        cases = plan(pins, worker.info["device_type"], model, layers, prompt)
        raise typer.Exit(_run(worker, cases, out, needed, shrink_time, {"command": "check", "seed": seed}))


def replay(
    file: Annotated[Path, Argument(help="A file from failures/, or a case in JSON.")],
    target: TargetName = "optimized",
    device: Device = "auto",
    out: Out = None,
    case_timeout: Timeout = 300,
    memory: Memory = None,
) -> None:
    """Run a saved case again."""
    case, found_on = read_case(file)
    # A file never chooses the code that runs.
    notes = (f"this case failed on {found_on}; --target chooses what runs",) if found_on not in (None, target) else ()
    with Worker(target, device, case_timeout, memory) as worker:
        raise typer.Exit(_run(worker, Plan((case,), notes), out, 1, 0, {"command": "replay", "seed": case.seed}))


def _run(
    worker: Worker, cases: Plan, out: Path | None, min_judged: float, shrink_time: float, facts: dict[str, Any]
) -> int:
    record = Record(out) if out else None
    facts = {"target": worker.target, **facts, "started": datetime.now(UTC).isoformat(timespec="seconds")}
    facts |= {"cases": len(cases.cases), "notes": cases.notes}
    say(f"target  {worker.target}\ndevice  {worker.info['device']}")
    for note in cases.notes:
        say(f"values  {note}")
    if record:
        record.describe(facts | worker.info)
        say(f"record  {out}" + (f" (the run that was there is now in {record.moved_to})" if record.moved_to else ""))
    console.print("\n", TABLE_HEAD, sep="")

    results: list[Result] = []
    columns = (BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=len(cases.cases))
        for case in cases.cases:
            progress.update(task, description=str(case), completed=len(results))
            results.append(worker.run(case))
            if record:
                record.append(results[-1])
            console.print(table_row(results[-1]))
    say()

    status = exit_status(results, min_judged)
    if record:
        record.describe(facts | worker.info | {"counts": counts(results), "exit_status": status})
    if groups := distinct_failures(results):
        keep = record or Record(Path(tempfile.mkdtemp(prefix="moecheck-")))
        for group in groups:
            _report_failure(worker, group, keep, shrink_time / len(groups))
    show_summary(results, status, worker.target, worker.info["device"], min_judged)
    return status


def _report_failure(worker: Worker, group: list[Result], record: Record, seconds: float) -> None:
    first = group[0]
    show_failure(worker.target, first, f"and {len(group) - 1} more like it" if len(group) > 1 else "")
    shrunk = first if first.status == "timeout" else shrink(first, worker.run, seconds)
    if shrunk is not first:
        say(f"  Shrunk to {shrunk.case}")
    path = record.save_failure(shrunk, first.case, worker.target)
    say("  " + shlex.join(["moecheck", "replay", str(path), "--target", worker.target]) + "\n")
