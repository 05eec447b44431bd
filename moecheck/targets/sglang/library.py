"""Importing SGLang: as it is installed on a GPU, and from its source with stand-ins on a CPU."""

import contextlib
import functools
import importlib
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError

from moecheck.core.errors import InputError, Unsupported
from moecheck.targets.sglang import calls, source_tree

KNOWN_VERSION = "1.0.1"
_OLD_TRITON = "3.6."  # it cannot take `tl.cdiv` of constants as a constant, as the kernel of virtual experts does


@functools.cache
def folder() -> Path:
    spec = importlib.util.find_spec("sglang")
    if spec is None or not spec.origin:
        raise InputError("SGLang was not found: `pip install sglang`, or unpack its wheel and put that on PYTHONPATH")
    return Path(spec.origin).parent


def version() -> str:
    """Read without importing it. A source tree that was never built has none."""
    with contextlib.suppress(OSError):
        if found := re.search(r"__version__ = (?:version = )?['\"](.+?)['\"]", (folder() / "_version.py").read_text()):
            return found[1]
    return "of unknown version"


def notes() -> tuple[str, ...]:
    found = [f"SGLang {version()} in {folder()}"]
    if version() != KNOWN_VERSION:
        found.append(f"moecheck was written for SGLang {KNOWN_VERSION}, and tries this one in the same way")
    return tuple(found if torch.cuda.is_available() else [*found, source_tree.STOOD_IN])


def declared(*modules: str) -> dict[str, Any]:
    """The fields of a target that calls those modules. If one cannot be imported, no kernel is blamed for that."""
    where = folder()
    try:
        with importable():
            calls.start()
            for name in modules:
                importlib.import_module(f"sglang.{name}")
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"SGLang {version()} in {where} did not start: {type(error).__name__}: {error}") from error
    devices = ("cuda",) if torch.cuda.is_available() else ("cpu",)
    return {"notes": notes(), "devices": devices, "source": str(where / "__init__.py")}


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Around any use of SGLang."""
    with contextlib.nullcontext() if torch.cuda.is_available() else source_tree.importable():
        yield


@contextlib.contextmanager
def on_its_triton() -> Iterator[None]:
    """That a kernel does not compile with an older Triton than SGLang pins is no fault of it."""
    try:
        yield
    except CompilationError as error:
        if triton.__version__.startswith(_OLD_TRITON) and "tl.constexpr = tl.cdiv(" in str(error):
            raise Unsupported(f"this path needs a later Triton than {triton.__version__}") from error
        raise
