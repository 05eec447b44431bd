"""`moecheck doctor`."""

import importlib.metadata
import platform
from dataclasses import replace
from typing import TYPE_CHECKING

import typer

from moecheck import __version__
from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.pins import Pins
from moecheck.core.supports import Supports
from moecheck.harness.worker import Worker
from moecheck.inputs.presets import PRESETS
from moecheck.runs.planning import moved_standard_cases
from moecheck.runs.standard import standard_cases
from moecheck.system.host import format_bytes

if TYPE_CHECKING:
    import torch

_PACKAGES = {
    "torch": "",
    "triton": "",
    "numpy": "",
    "cuda-bindings": "for the CUDA alignment; without it the Triton one serves",
    "huggingface_hub": "for --model with a hub id",
    "transformers": "for --prompt, and the transformers targets",
    "peft": "for the transformers targets",
}
_WIDTH, _PLAIN = 24, Case(4, 256, 256, 4, 2)


def doctor(device: Device = "auto") -> None:
    """Show what is installed, which targets can run here, and how to get the rest."""
    say(f"moecheck {__version__} on Python {platform.python_version()}\n")
    for name, purpose in _PACKAGES.items():
        try:
            say(f"{name:<{_WIDTH}}{importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            say(f"{name:<{_WIDTH}}missing: pip install {name}" + (f"  ({purpose})" if purpose else ""), "yellow")

    from moecheck import interpreter
    from moecheck.harness.loading import registered_targets
    from moecheck.system.device import describe_device, pick_device
    from moecheck.system.memory import MemoryBudget

    chosen = pick_device(device)
    if chosen.type == "cpu":
        interpreter.enable()
    say(f"\n{'device':<{_WIDTH}}{describe_device(chosen)}")
    say(f"{'memory budget':<{_WIDTH}}{format_bytes(MemoryBudget.of(chosen).limit)}")
    say(f"{'presets':<{_WIDTH}}{', '.join(PRESETS)}")
    is_quiet = _self_test(chosen)
    say("\nEach registered target, on one small case:")
    findings = {}
    for name in registered_targets():
        try:
            findings[name] = _try(name, chosen)
        except InputError as error:
            findings[name] = f"cannot run: {str(error).removeprefix(f'{name}: ')}"
        say(f"{name:<{_WIDTH}}{findings[name]}", "green" if findings[name].startswith("pass") else "yellow")
    raise typer.Exit(0 if findings["optimized"] == "pass" and is_quiet else 1)


def _self_test(device: "torch.device") -> bool:
    from moecheck.runs.real_kernels import self_test

    say("\nSelf-test: kernels that are known to be right, on the cases that are hardest for them")
    is_quiet = True
    for name, results in self_test(device):
        others = [each for each in results if each.status != "pass"]
        most = max((each.budget_used or 0 for each in results), default=0)
        said = f"{len(results) - len(others)} of {len(results)} pass, within {most:.2f} of the budget"
        say(f"{name:<{_WIDTH}}{said}", "yellow" if others else "green")
        for each in others:
            say(f"  {each.status}: {each.case}: {each.reason}", "yellow")
        is_quiet &= not any(each.status == "fail" for each in others)
    if not is_quiet:
        say("This device rounds in a way that moecheck does not allow for, so its failures may be false.", "bold red")
    return is_quiet


def _try(name: str, device: "torch.device") -> str:
    """Built-in targets run in this process, which saves starting one for each. Any other might end it."""
    from moecheck.harness.autotuning import sweep
    from moecheck.harness.loading import is_built_in, load_target, require_device
    from moecheck.harness.run_case import run_case

    if is_built_in(name):
        target, sweep().first_config_only = load_target(name), True
        require_device(target, "it", device.type)
        result, notes = run_case(_small_case(target.supports), target, device), getattr(target, "notes", ())
    else:
        with Worker(name, str(device)) as worker:
            result, notes = worker.run(_small_case(Supports(**worker.info["supports"]))), worker.info["target_notes"]
    reason = result.reason.partition("\n")[0]  # a crash's traceback follows
    return result.status + f": {reason}" * bool(reason) + "".join(f"  ({note})" for note in notes[:1])


def _small_case(supports: Supports) -> Case:
    cases = moved_standard_cases(standard_cases(supports.stage), Pins(), supports)
    return next((replace(case, relations=False) for case in cases if not supports.refusal(case)), _PLAIN)
