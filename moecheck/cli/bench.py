"""`moecheck bench`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from moecheck.cli import options
from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.inputs.presets import PRESETS, require_preset
from moecheck.records.run_folder import write_json
from moecheck.runs.planning import plan
from moecheck.runs.speed_plot import plot
from moecheck.runs.speeds import Cell, summary
from moecheck.system.host import format_bytes

_GRID_MODELS = ("gpt-oss-20b", "gpt-oss-120b", "qwen3-30b-a3b")
_GRID_ADAPTERS = ((0, None, False), *((6, rank, single) for single in (True, False) for rank in (16, 64)))
_TOKENS, _TRAINED_TOKENS = "1,16,128,1024,8192", "1024,4096,16384"
_TRAINED_MODELS, _TRAINED_ADAPTERS = ("gpt-oss-20b", "qwen3-30b-a3b"), ((1, 16, True), (1, 64, True))
_TRAINERS = {"optimized-peft": "peft", "transformers-grouped": "peft", "axolotl": "axolotl", "liger": "liger_kernel"}
_VLLM = ("vllm-marlin", "vllm-unfused", "vllm-fused", "vllm-triton", "vllm-triton-dual")


def bench(
    target: Annotated[
        list[str] | None,
        Option(help="Repeatable. Default: optimized, and vLLM's paths if it is installed, else torch-loop."),
    ] = None,
    model: Annotated[str | None, Option(help=f"One of {', '.join(PRESETS)}. Default: {_GRID_MODELS[0]}.")] = None,
    tokens: Annotated[
        str | None, Option(help=f"Batch sizes. Default: {_TOKENS}, or with --backward {_TRAINED_TOKENS}.")
    ] = None,
    slots: Annotated[int | None, Option(help="Adapters, mixed with base tokens; 0 for none. Default: 6.")] = None,
    rank: Annotated[int | None, Option(help="Of every adapter. Default: 64.")] = None,
    one_adapter: Annotated[bool, Option("--one-adapter", help="Give every token the first slot.")] = False,
    grid: Annotated[
        bool, Option("--grid", help="Three models, or --model, with no adapter, one and six, of ranks 16 and 64.")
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
    if (grid or alignment) and (slots is not None or rank is not None or one_adapter):
        raise InputError("--grid and --alignment choose the adapters themselves")
    if alignment and (grid or model or target or backward):
        raise InputError("--alignment goes with none of --grid, --model, --target and --backward")
    if slots == 0 and (rank is not None or one_adapter):
        raise InputError("--slots 0 leaves no adapter for --rank or --one-adapter")
    sizes = options.integers((_TRAINED_TOKENS if backward else _TOKENS) if tokens is None else tokens, "--tokens")
    if min(sizes) < 1:
        raise InputError(f"--tokens must be at least 1 for a time to mean something; got {min(sizes)}")
    if backward and slots is None and not grid:
        slots, one_adapter = 1, True
    asked = (6 if slots is None else slots, 64 if rank is None and slots != 0 else rank, one_adapter)
    all_models, all_adapters = (_TRAINED_MODELS, _TRAINED_ADAPTERS) if backward else (_GRID_MODELS, _GRID_ADAPTERS)
    models = (model,) if model else all_models if grid else all_models[:1]
    adapters = all_adapters if grid else [asked]
    layers = {name: [_layer(name, sizes, *each, backward) for each in adapters] for name in models}

    import torch

    from moecheck.runs.align_benchmark import measure_alignments
    from moecheck.system.device import describe_device, pick_device

    gpu = pick_device(device)
    if gpu.type != "cuda":
        raise InputError("bench needs a GPU: the interpreter's times say nothing about a kernel's")
    torch.cuda.set_device(gpu)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    has_vllm = importlib.util.find_spec("vllm") is not None
    say(f"{describe_device(gpu)}. Microseconds: median ± interquartile range of 15, L2 flushed.")
    found: Iterator[tuple[str, Cell]]
    if alignment:
        found = (("alignment", cell) for cell in measure_alignments(sizes, gpu, has_vllm))
    elif backward:
        absent = [name for name, package in _TRAINERS.items() if not importlib.util.find_spec(package)]
        if absent and not target:
            say(f"Left out, since they are not installed: {', '.join(absent)}.", "yellow")
        found = _layers(
            layers, sizes, target or [name for name in _TRAINERS if name not in absent] or ["optimized"], gpu
        )
    else:
        found = _layers(layers, sizes, target or ["optimized", *(_VLLM if has_vllm else ["torch-loop"])], gpu)

    panels: dict[str, list[Cell]] = {}
    for name, cell in found:
        panels.setdefault(name, []).append(cell)
        _show(cell, show_skips=bool(target) or alignment)
        if out:
            _save(out, panels, describe_device(gpu), with_plot=not alignment)
    cells = [cell for each in panels.values() for cell in each]
    say()
    for line in summary(cells):
        say(f"{next(iter(cells[0].entries))}, {line}")
    statuses = {entry.status for cell in cells for entry in cell.entries.values()}
    was_timed = any(cell.own.microseconds for cell in cells)
    raise typer.Exit(1 if statuses & {"fail", "crash"} else 0 if was_timed else 2)


def _layer(model: str, tokens: tuple[int, ...], slots: int, rank: int | None, single: bool, backward: bool) -> Case:
    """gpt-oss keeps gate and up in one matrix, as PEFT does for any model, so such adapters have one A for both."""
    fused = require_preset(model).activation == "swiglu_oai" or backward
    fields: dict[str, Any] = {"assignment": "single" if single else "mixed"}
    fields |= {"backward": True, "weight_format": "plain"} if backward else {}
    pins = Pins((max(tokens),), slots, rank, fields=fields)
    return replace(plan(pins, "cuda", model).cases[0], shared_a=fused and slots > 0)


def _layers(
    layers: dict[str, list[Case]], tokens: tuple[int, ...], names: list[str], gpu: Any
) -> Iterator[tuple[str, Cell]]:
    import torch

    from moecheck.harness.loading import load_target
    from moecheck.runs.benchmark import measure
    from moecheck.runs.timing import Ceilings
    from moecheck.runs.training_benchmark import measure_training

    targets = {name: load_target(name) for name in names}
    if stages := [name for name, each in targets.items() if each.supports.stage != "layer"]:
        raise InputError(f"bench times whole layers, and {stages[0]} is one stage")
    ceilings = Ceilings.measure(torch.bfloat16)
    say(f"From routing results to summed output. The floor is for the measured {ceilings}.")
    for model, cases in layers.items():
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
            say(f"{line}  {'CUDA graph' if entry.in_graph else 'eager'}")
        elif show_skips or entry is cell.own or entry.status != "skip":
            say(f"  {name:<{width}} {entry.status}: {entry.reason}")


def _save(folder: Path, panels: dict[str, list[Cell]], device: str, with_plot: bool) -> None:
    from moecheck.harness.provenance import versions

    cells = [{"model": name} | cell.to_dict() for name, each in panels.items() for cell in each]
    write_json(folder / "bench.json", {"format": 1, "device": device, "versions": versions(), "cells": cells})
    if with_plot and (timed := [cell for each in panels.values() for cell in each if cell.speedup]):
        title = f"Speed of {next(iter(timed[0].entries))} over the fastest other target, on {device}"
        (folder / "bench.svg").write_text(plot(panels, title), encoding="utf-8")
