"""Importing vLLM, and bridging what differs between its releases."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import logging
import os
import re
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from moecheck.core.errors import InputError, Unsupported
from moecheck.targets.vllm import source_tree

KNOWN_VERSIONS = ("0.35", "0.20.2")
MOE = "model_executor.layers.fused_moe"
QUANTIZATION = "model_executor.layers.quantization.utils"
_NEED_NO_GPU = "only vllm-triton and vllm-lora"
_HELD = contextlib.ExitStack()  # vLLM's layers read a current configuration, which lasts as long as the process


def folder() -> Path:
    """Of the package that `import vllm` would give, installed or a source tree on PYTHONPATH."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.origin:
        raise InputError("vLLM was not found: `pip install vllm`, or put the root of its source tree on PYTHONPATH")
    return Path(spec.origin).parent


def source() -> str:
    return str(folder() / "__init__.py")


@functools.cache
def version() -> str:
    """Read without importing it. A source tree that was never built has none."""
    with contextlib.suppress(OSError):
        if found := re.search(r"__version__ = (?:version = )?['\"](.+?)['\"]", (folder() / "_version.py").read_text()):
            return found[1]
    return "of unknown version"


def is_known() -> bool:
    return any(re.match(rf"{re.escape(known)}(\.\d+)?(\+|$)", version()) for known in KNOWN_VERSIONS)


def notes() -> tuple[str, ...]:
    caution = f"moecheck was written for vLLM {' and '.join(KNOWN_VERSIONS)}, and tries this one in the same way"
    return (f"vLLM {version()} in {folder()}", caution)[: 2 - is_known()]


@functools.cache
def start() -> None:
    where = folder()
    if not torch.cuda.is_available():
        raise InputError(f"vLLM is in {where}, but this target needs an NVIDIA GPU; {_NEED_NO_GPU} run without one")
    if "VLLM_LOGGING_LEVEL" not in os.environ:  # or it warns of an untuned shape at every case
        os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
        logging.getLogger("vllm").setLevel(logging.ERROR)
    try:
        config = importlib.import_module("vllm.config")
        _HELD.enter_context(config.set_current_vllm_config(config.VllmConfig()))
    except Exception as error:
        raise InputError(f"vLLM {version()} in {where} did not start: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Around any use of vLLM. Without a GPU, that is a part of its source, with stand-ins for the rest."""
    if torch.cuda.is_available():
        start()
        yield
    else:
        folder()  # if there is none, this says where to get one
        with source_tree.experts().importable():
            yield


@importable()
def find(name: str, *modules: str) -> Any:
    """`name` from the first of those modules of vLLM that has it."""
    for module in modules:
        if folder().joinpath(*module.split(".")).with_suffix(".py").is_file():
            if (found := getattr(importlib.import_module(f"vllm.{module}"), name, None)) is not None:
                return found
    raise InputError(f"vLLM {version()} has no {name} in {' or '.join(modules)}. {' '.join(notes()[1:])}".strip())


def takes(function: Callable[..., Any], parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def call_with_known(function: Callable[..., Any], **arguments: Any) -> Any:
    """Leave out the arguments that belong to another release."""
    return function(**{name: value for name, value in arguments.items() if takes(function, name)})


@contextlib.contextmanager
def translating() -> Iterator[None]:
    """If a call of ours does not suit an unknown release, that says nothing about its kernels."""
    try:
        yield
    except (TypeError, AttributeError, ImportError, InputError) as error:
        ours = Path(traceback.extract_tb(error.__traceback__)[-1].filename).parent == Path(__file__).parent
        if is_known() or not ours:
            raise
        raise Unsupported(
            f"the interface of vLLM {version()} is not that of {' or '.join(KNOWN_VERSIONS)}: {error}"
        ) from error
