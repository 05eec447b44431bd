"""`moecheck doctor`."""

import importlib.metadata
import platform

import typer

from moecheck import __version__
from moecheck.cli.display import say
from moecheck.cli.options import Device
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.host import format_bytes
from moecheck.core.presets import PRESETS
from moecheck.fuzz.worker import Worker

_PACKAGES = {
    "torch": "",
    "triton": "",
    "numpy": "",
    "cuda-bindings": "for the CUDA alignment; without it the Triton one serves",
    "huggingface_hub": "for --model with a hub id",
    "transformers": "for --prompt",
}


def doctor(device: Device = "auto") -> None:
    """Show what is installed, which targets can run here, and how to get the rest."""
    say(f"moecheck {__version__} on Python {platform.python_version()}\n")
    for name, purpose in _PACKAGES.items():
        try:
            say(f"{name:<17}{importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            say(f"{name:<17}missing: pip install {name}" + (f"  ({purpose})" if purpose else ""), "yellow")

    from moecheck.core.device import describe_device, pick_device
    from moecheck.core.loading import registered_targets
    from moecheck.core.memory import MemoryBudget

    chosen = pick_device(device)
    say(f"\n{'device':<17}{describe_device(chosen)}")
    say(f"{'memory budget':<17}{format_bytes(MemoryBudget.of(chosen).limit)}")
    say(f"{'presets':<17}{', '.join(PRESETS)}\n\nEach registered target, on one small case:")
    findings = {}
    for name in registered_targets():
        try:
            with Worker(name, device) as worker:
                result = worker.run(Case(4, 256, 256, 4, 2, ranks=(16,)))
            findings[name] = f"{result.status}: {result.reason}" if result.reason else result.status
        except InputError as error:
            findings[name] = f"cannot run: {error}"
        say(f"{name:<17}{findings[name]}", "green" if findings[name] == "pass" else "yellow")
    raise typer.Exit(0 if findings["optimized"] == "pass" else 1)
