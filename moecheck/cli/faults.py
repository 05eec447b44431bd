"""`moecheck faults`."""

import os
from typing import Annotated

import typer
from typer import Option

from moecheck.cli.options import Device
from moecheck.core.errors import InputError


def faults(
    fault: Annotated[list[str] | None, Option(help="Only this fault. Repeatable.")] = None,
    held_out: Annotated[
        bool, Option("--held-out", help="Only the faults written after the oracle was finished.")
    ] = False,
    backward: Annotated[bool, Option("--backward", help="Faults of gradients, beside trainers' tests.")] = False,
    standard: Annotated[bool, Option(help="Run each fault through the cases of `moecheck check`.")] = True,
    cases: Annotated[int, Option(min=0, max=10**6, help="Random cases on which the rules are compared.")] = 64,
    correct_cases: Annotated[int, Option(min=0, max=10**6, help="Random and hostile cases for false alarms.")] = 200,
    real_cases: Annotated[
        int | None,
        Option(min=0, max=10**6, help="Campaign cases for false alarms on real kernels. Default: --correct-cases / 8."),
    ] = None,
    seed: Annotated[int, Option(min=0, max=2**31, help="The first case's seed; the others follow it.")] = 1_000_000,
    workers: Annotated[int, Option(min=1, max=256, help="Default: one a core, 8 at most.", show_default=False)] = min(
        8, os.cpu_count() or 1
    ),
    device: Device = "cpu",
    show_list: Annotated[bool, Option("--list", help="Describe the faults and stop.")] = False,
) -> None:
    """Measure the oracle on planted faults and correct kernels, beside five published rules.

    Exit status 1 means that the standard cases missed a fault, or that a correct kernel was rejected.
    """
    from moecheck.cli import faults_report
    from moecheck.fuzz.faults import FAULTS, gradients
    from moecheck.system.device import pick_device

    known = gradients.FAULTS if backward else FAULTS
    if unknown := [name for name in fault or () if name not in known]:
        listing = "moecheck faults --list" + " --backward" * backward
        raise InputError(f"there is no fault {unknown[0]!r}; `{listing}` shows them")
    chosen = [known[name] for name in fault] if fault else [f for f in known.values() if f.held_out == held_out]
    if show_list:
        faults_report.describe(chosen)
        return
    counts = cases, correct_cases, correct_cases // 8 if real_cases is None else real_cases
    faulty_seeds, correct_seeds, real_seeds = (range(seed, seed + count) for count in counts)
    work = faults_report.Work(chosen, standard, faulty_seeds, correct_seeds, real_seeds, backward)
    sound = faults_report.measure(work, workers, pick_device(device))
    raise typer.Exit(0 if sound else 1)
