"""Finding a target by name."""

import importlib
import importlib.metadata
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.target import FunctionTarget, PreparedTarget, Supports, Target

ENTRY_POINT_GROUP = "moecheck.targets"
_BUILT_IN = {
    "optimized": "moecheck.optimized:TARGET",
    **{
        f"optimized-{stage}": f"moecheck.targets.optimized_stages:{stage.upper()}"
        for stage in ("route", "align", "lora", "activate", "combine")
    },
    "optimized-cuda": "moecheck.targets.optimized_cuda:TARGET",
    "optimized-block": "moecheck.targets.optimized_calls:BLOCK",
    "optimized-masked": "moecheck.targets.optimized_calls:MASKED",
    "torch-loop": "moecheck.targets.torch_loop:TARGET",
    "stock-linear": "moecheck.targets.stock:LINEAR",
    "stock-grouped-mm": "moecheck.targets.stock:GROUPED_MM",
    "stock-compiled": "moecheck.targets.stock:COMPILED",
    "stock-split-k": "moecheck.targets.stock:SPLIT_K",
    "transformers": "moecheck.targets.transformers:EAGER",
    "transformers-grouped": "moecheck.targets.transformers:GROUPED",
    "optimized-peft": "moecheck.targets.transformers:OPTIMIZED",
    "axolotl": "moecheck.targets.axolotl:TARGET",
    "liger": "moecheck.targets.liger:TARGET",
    "flashinfer-lora": "moecheck.targets.flashinfer:TARGET",
    "sglang-experts": "moecheck.targets.sglang.experts:TARGET",
    "sglang-lora": "moecheck.targets.sglang.lora_hooks:CLASSIC",
    "sglang-lora-virtual": "moecheck.targets.sglang.lora_hooks:VIRTUAL",
    "sglang-lora-runner": "moecheck.targets.sglang.lora_runner:TARGET",
    "sglang-align": "moecheck.targets.sglang.aligning:BASE",
    "sglang-lora-align": "moecheck.targets.sglang.aligning:BY_SLOT",
    "triton-kernels": "moecheck.targets.triton_kernels:FUSED",
    "triton-kernels-unfused": "moecheck.targets.triton_kernels:UNFUSED",
    "vllm-triton": "moecheck.targets.vllm.triton_experts:TARGET",
    "vllm-triton-dual": "moecheck.targets.vllm.triton_experts:DUAL_STREAM",
    "vllm-marlin": "moecheck.targets.vllm.marlin:TARGET",
    "vllm-humming": "moecheck.targets.vllm.humming:TARGET",
    "vllm-unfused": "moecheck.targets.vllm.gpt_oss:UNFUSED",
    "vllm-fused": "moecheck.targets.vllm.gpt_oss:FUSED",
    "vllm-align": "moecheck.targets.vllm.aligning:BASE",
    "vllm-lora-align": "moecheck.targets.vllm.aligning:BY_SLOT",
    "vllm-lora": "moecheck.targets.vllm.lora:TARGET",
}


def registered_targets() -> dict[str, str]:
    """Each registered name with the `module:attribute` that it stands for."""
    entries = importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)
    return _BUILT_IN | {entry.name: entry.value for entry in entries if entry.name not in _BUILT_IN}


def is_built_in(name: str) -> bool:
    return name in _BUILT_IN


def load_target(name: str) -> Target:
    """Load `path/to/file.py:attribute`, `package.module:attribute`, or a registered name."""
    registered = registered_targets()
    if name.startswith("vllm/") and ":" not in name:
        registered[name] = f"moecheck.targets.vllm.registry:{name.removeprefix('vllm/')}"
    place, _, attribute = registered.get(name, name).rpartition(":")
    if not place or not attribute:
        raise InputError(
            f"unknown target {name!r}: give file.py:function, package.module:function, "
            f"or one of {', '.join(registered)}"
        )
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise InputError(f"the target's file {place} does not exist")
    try:
        module = _import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    except (Exception, SystemExit) as error:
        hint = ". A module of a package is named as package.module:function, with its root on PYTHONPATH"
        said = f"importing {place} raised {type(error).__name__}: {error}"
        raise InputError(said + hint * isinstance(error, ImportError)) from error
    if not hasattr(module, attribute):
        raise InputError(f"{place} has nothing called {attribute!r}")
    return as_target(getattr(module, attribute))


def require_device(target: Target, name: str, device_type: str) -> None:
    if device_type not in (devices := getattr(target, "devices", (device_type,))):
        raise InputError(f"{name} runs on {' or '.join(devices)} only, and the device here is {device_type}")


def as_target(thing: Any) -> Target:
    """A target from a function, or from an object or class with `prepare`. What it leaves unsaid is default."""
    if isinstance(thing, FunctionTarget | PreparedTarget):
        return thing
    if isinstance(thing, type) and hasattr(thing, "prepare"):
        try:
            thing = thing()
        except Exception as error:
            raise InputError(f"making a {thing.__name__} raised {type(error).__name__}: {error}") from error
    declared: dict[str, Any] = {}
    for name, kind in (
        ("supports", Supports),
        ("precision", Precision),
        ("deterministic", bool),
        ("batch_invariant", bool),
    ):
        if (value := getattr(thing, name, None)) is not None:
            if not isinstance(value, kind):
                raise InputError(f"a target's {name} must be a {kind.__name__}; got {value!r:.60}")
            declared[name] = getattr(thing, name)
    if (tactics := getattr(thing, "tactics", None)) is not None:
        declared["tactics"] = tactics
    declared |= {name: getattr(thing, name) for name in ("memory", "bare_call") if callable(getattr(thing, name, None))}
    declared["stage"] = getattr(thing, "stage", None) or "layer"
    if isinstance(source := getattr(thing, "source", None), str | Path):
        declared["source"] = str(source)
    for name in ("notes", "devices"):
        if value := getattr(thing, name, None):
            declared[name] = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
    if hasattr(thing, "prepare"):
        return PreparedTarget(thing.prepare, **declared)
    if callable(thing):
        return FunctionTarget(thing, **declared)
    raise InputError(f"a target is a function or has a prepare method; got {type(thing).__name__}")


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Import a file as Python would run it: its neighbours can be imported."""
    path = path.resolve()
    name = f"moecheck_target_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    # Cached bytecode is matched by size and whole seconds, so after a quick edit it would be the old kernel.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module
