"""`moecheck bench`."""

from typing import Annotated

import typer
from typer import Option

from moecheck.cli import options
from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.presets import PRESETS, require_preset
from moecheck.runs.planning import plan


def bench(
    target: Annotated[list[str] | None, Option(help="Repeatable. Default: optimized and torch-loop.")] = None,
    model: Annotated[str, Option(help=f"One of {', '.join(PRESETS)}.")] = "gpt-oss-20b",
    tokens: Annotated[str, Option(help="Batch sizes.")] = "1,16,128,1024,8192",
    slots: Annotated[int, Option(help="Adapters, mixed with base tokens; 0 for none.")] = 6,
    rank: Annotated[int, Option(help="Of every adapter.")] = 64,
    one_adapter: Annotated[bool, Option("--one-adapter", help="Give every token the first slot.")] = False,
    device: Device = "auto",
) -> None:
    """Time targets side by side on a GPU, beside the hardware's floor. Only a pass gets a time."""
    require_preset(model)
    pins = Pins(
        options.integers(tokens, "--tokens"), slots, rank, fields={"assignment": "single" if one_adapter else "mixed"}
    )
    cases = plan(pins, "cuda", model).cases

    import torch

    from moecheck.core.device import describe_device, pick_device
    from moecheck.core.loading import load_target
    from moecheck.runs.benchmark import measure
    from moecheck.runs.timing import Ceilings

    gpu = pick_device(device)
    if gpu.type != "cuda":
        raise InputError("bench needs a GPU: the interpreter's times say nothing about a kernel's")
    torch.cuda.set_device(gpu)
    targets = {name: load_target(name) for name in target or ("optimized", "torch-loop")}
    if stages := [name for name, each in targets.items() if each.supports.stage != "layer"]:
        raise InputError(f"bench times whole layers, and {stages[0]} is one stage")
    ceilings = Ceilings.measure(torch.bfloat16)
    say(f"{describe_device(gpu)}: measured {ceilings}")
    say("Microseconds from routing results to summed output: median ± interquartile range of 15, L2 flushed.")

    statuses, width = set(), max(map(len, targets))
    for case in cases:
        entries, floor = measure(case, targets, gpu, ceilings)
        say(f"\n{case}", "bold")
        say(f"  {'floor':<{width}} {floor:9.0f}")
        first = next((entry.timing for entry in entries.values() if entry.timing), None)
        for name, entry in entries.items():
            statuses.add(entry.status)
            if entry.timing and first:
                median, how = entry.timing.median, "CUDA graph" if entry.in_graph else "eager"
                ratios = f"{median / floor:7.2f}× floor {median / first.median:7.2f}× first"
                say(f"  {name:<{width}} {median:9.0f} ± {entry.timing.spread:<5.0f}{ratios}  {how}")
            else:
                say(f"  {name:<{width}} {entry.status}: {entry.reason}")
    raise typer.Exit(1 if statuses & {"fail", "crash"} else 0 if "pass" in statuses else 2)
