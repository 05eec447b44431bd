"""`moecheck bench`."""

import gc
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from moecheck.cli import options
from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.case import ROUTINGS, Case
from moecheck.core.errors import InputError
from moecheck.inputs.presets import PRESETS
from moecheck.records.run_folder import write_json
from moecheck.runs import bench_grid as layers
from moecheck.runs.speed_plot import plot
from moecheck.runs.speeds import Cell, summary
from moecheck.system.host import format_bytes


def bench(
    target: Annotated[
        list[str] | None,
        Option(help="Repeatable. Default: optimized, and every peer that is installed, else torch-loop."),
    ] = None,
    peers: Annotated[
        bool, Option("--peers", help="Add those peers to the targets that are named, such as optimized-cuda.")
    ] = False,
    model: Annotated[str | None, Option(help=f"One of {', '.join(PRESETS)}. Default: {layers.ROWS[0]}.")] = None,
    weight_format: Annotated[
        str | None, Option(help="In place of the model's own. In a grid, only the rows that have it.")
    ] = None,
    routing: Annotated[str | None, Option(help=f"Of {', '.join(ROUTINGS)}. Default: uniform.")] = None,
    tokens: Annotated[
        str | None, Option(help="Batch sizes. Default: six from 1 to 8192, or with --backward 1024,4096,16384.")
    ] = None,
    slots: Annotated[int | None, Option(help="Adapters, mixed with base tokens; 0 for none. Default: 6.")] = None,
    rank: Annotated[int | None, Option(help="Of every adapter. Default: 64.")] = None,
    one_adapter: Annotated[bool, Option("--one-adapter", help="Give every token the first slot.")] = False,
    grid: Annotated[
        bool, Option("--grid", help="Nine layers, or --model, with no adapter, one and six, of ranks 16 and 64.")
    ] = False,
    quick: Annotated[
        bool, Option("--quick", help="A small grid for tuning: a layer for each format, at 1, 16 and 1024 tokens.")
    ] = False,
    alignment: Annotated[
        bool, Option("--alignment", help="The LoRA alignment alone, for 32 to 1,024 experts and 1 to 32 slots.")
    ] = False,
    backward: Annotated[
        bool, Option("--backward", help="Forward plus backward, beside trainers: one adapter on plain weights.")
    ] = False,
    out: Annotated[Path | None, Option(help="A folder for bench.json, and for layers a plot, bench.svg.")] = None,
    device: Device = "auto",
) -> None:
    """Time targets side by side on a GPU, beside the hardware's floor. Only a pass gets a time."""
    grid |= quick
    if (grid or alignment) and (slots is not None or rank is not None or one_adapter):
        raise InputError("--grid, --quick and --alignment choose the adapters themselves")
    if alignment and (grid or model or target or backward or peers or weight_format or routing):
        raise InputError("--alignment goes with none of --grid, --model, --target, --backward and their options")
    if quick and backward:
        raise InputError("--quick is for the forward pass")
    if slots == 0 and (rank is not None or one_adapter):
        raise InputError("--slots 0 leaves no adapter for --rank or --one-adapter")
    rows, adapters, sizes = layers.GRIDS["backward" if backward else "quick" if quick else "full"]
    sizes = sizes if tokens is None else options.integers(tokens, "--tokens")
    if min(sizes) < 1:
        raise InputError(f"--tokens must be at least 1 for a time to mean something; got {min(sizes)}")
    if backward and slots is None and not grid:
        slots, one_adapter = 1, True
    if not grid:
        adapters = (
            layers.Adapters(6 if slots is None else slots, 64 if rank is None and slots != 0 else rank, one_adapter),
        )
    rows = _rows(rows, grid, model, weight_format, routing)
    cases = {str(row): [row.case(max(sizes), each, backward) for each in adapters] for row in rows}

    import torch

    from moecheck.runs.align_benchmark import measure_alignments
    from moecheck.runs.tile_tables import twins
    from moecheck.system.device import describe_device, pick_device

    gpu = pick_device(device)
    if gpu.type != "cuda":
        raise InputError("bench needs a GPU: the interpreter's times say nothing about a kernel's")
    torch.cuda.set_device(gpu)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    say(f"{describe_device(gpu)}. Microseconds: median ± interquartile range of 15, L2 flushed.")
    found: Iterator[tuple[str, Cell]]
    timed = layers.Contenders({}, {})
    if alignment:
        has_vllm = importlib.util.find_spec("vllm") is not None
        found = (("alignment", cell) for cell in measure_alignments(sizes, gpu, has_vllm))
    else:
        others = {} if target and not peers else layers.TRAINERS if backward else layers.PEERS
        served = {row.weight_format for row in rows} if others and not backward and not quick else ()
        timed = layers.contenders(target or ([] if backward else ["optimized"]), others, served)
        if not target and len(timed.targets) < 1 + (not backward):
            timed = timed._replace(
                targets=layers.contenders(["optimized", *["torch-loop"] * (not backward)], {}).targets
            )
        timed.targets.update(twins(timed.targets, torch.cuda.get_device_name(gpu)))
        found = _timed(cases, sizes, timed.targets, gpu)

    panels: dict[str, list[Cell]] = {}
    for name, cell in found:
        panels.setdefault(name, []).append(cell)
        _show(cell, show_skips=bool(target and not peers) or alignment)
        if out:
            _save(out, panels, describe_device(gpu), timed.left_out, with_plot=not alignment)
    cells = [cell for each in panels.values() for cell in each]
    left_out = timed.without_time(cells)
    if out:
        _save(out, panels, describe_device(gpu), left_out, with_plot=False)
    say()
    for line in summary(cells):
        say(f"{next(iter(cells[0].entries))}, {line}")
    for name, reason in left_out.items():
        say(f"Left out: {name} ({reason:.160}).", "yellow")
    statuses = {entry.status for cell in cells for entry in cell.entries.values()}
    was_timed = any(cell.own.microseconds for cell in cells)
    raise typer.Exit(1 if statuses & {"fail", "crash"} else 0 if was_timed else 2)


def _rows(
    usual: tuple[layers.Row, ...], grid: bool, model: str | None, weight_format: str | None, routing: str | None
) -> tuple[layers.Row, ...]:
    changes = {name: value for name, value in (("weight_format", weight_format), ("routing", routing)) if value}
    if model or not grid:
        return (layers.Row(model or usual[0].model, changes),)
    if routing:
        raise InputError("in a grid, --routing needs --model")
    if rows := tuple(row for row in usual if weight_format in (None, row.weight_format)):
        return rows
    formats = ", ".join(dict.fromkeys(row.weight_format for row in usual))
    raise InputError(f"the grid has {formats}; got {weight_format!r:.40}. For another weight format, add --model")


def _timed(
    by_row: dict[str, list[Case]], tokens: tuple[int, ...], targets: dict[str, Any], gpu: Any
) -> Iterator[tuple[str, Cell]]:
    import torch

    from moecheck.runs.benchmark import measure
    from moecheck.runs.timing import Ceilings
    from moecheck.runs.training_benchmark import measure_training

    gc.freeze()  # each timing collects garbage, and an engine's modules are millions of objects
    ceilings = Ceilings.measure(torch.bfloat16)
    say(f"From routing results to summed output. The floor is for the measured {ceilings}.")
    for model, cases in by_row.items():
        for case in cases:
            try:
                timed = measure_training if case.backward else measure
                yield from ((model, cell) for cell in timed(case, tokens, targets, gpu, ceilings))
            except torch.OutOfMemoryError:
                raise InputError(f"the card has no room for {case}, with a copy for each target") from None


def _show(cell: Cell, show_skips: bool) -> None:
    case, width = cell.case, max(map(len, cell.entries))
    say(f"\n{case}" if cell.floor else f"\nT={case.tokens} E={case.experts} k={case.top_k} L={case.slots}", "bold")
    if cell.floor:
        say(f"  {'floor':<{width}} {cell.floor:9.1f}")
    first = cell.own.microseconds
    for name, entry in cell.entries.items():
        if entry.microseconds:
            line = f"  {name:<{width}} {entry.microseconds:9.1f} ± {entry.spread:<6.1f}"
            line += f"{entry.microseconds / cell.floor:7.2f}× floor" if cell.floor else ""
            line += f"{entry.microseconds / first:7.2f}× first" if first else ""
            line += "" if entry.workspace_bytes is None else f"{format_bytes(entry.workspace_bytes):>11}"
            line += "" if entry.host_microseconds is None else f"  host {entry.host_microseconds:5.0f}"
            say(f"{line}  {'CUDA graph' if entry.in_graph else 'eager'}")
        elif show_skips or entry is cell.own or entry.status != "skip":
            say(f"  {name:<{width}} {entry.status}: {entry.reason}")


def _save(folder: Path, panels: dict[str, list[Cell]], device: str, left_out: dict[str, str], with_plot: bool) -> None:
    from moecheck.harness.provenance import versions

    cells = [{"model": name} | cell.to_dict() for name, each in panels.items() for cell in each]
    record = {"format": 1, "device": device, "versions": versions(), "cells": cells, "left_out": left_out}
    write_json(folder / "bench.json", record)
    if with_plot and (timed := [cell for each in panels.values() for cell in each if cell.speedup]):
        title = f"Speed of {next(iter(timed[0].entries))} over the fastest other target, on {device}"
        (folder / "bench.svg").write_text(plot(panels, title), encoding="utf-8")
