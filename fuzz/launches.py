"""Which kernels a process launches, of Triton's and of our own in CUDA, and how long it spends compiling them."""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


class Launches:
    """Make one in a process, after `interpreter.enable()` if that is called at all."""

    def __init__(self, on_compiling: Callable[[], None], on_compiled: Callable[[], None]) -> None:
        self._names: set[str] = set()
        self._seconds = 0.0

        def before(**_: Any) -> None:
            self._since = time.perf_counter()
            on_compiling()

        def after(**_: Any) -> None:
            self._seconds += time.perf_counter() - self._since
            on_compiled()

        triton.knobs.runtime.jit_cache_hook, triton.knobs.runtime.jit_post_compile_hook = before, after
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        for kind in (JITFunction, InterpretedFunction):
            kind.run = self._recording(kind.run)
        if torch.cuda.is_available():
            from moecheck.optimized import nvrtc

            nvrtc.HOOKS.launching, nvrtc.HOOKS.compiling, nvrtc.HOOKS.compiled = self._note, before, after

    def any(self) -> bool:
        return bool(self._names)

    def take(self) -> tuple[list[str], float]:
        """The kernels' names and the seconds of compiling, since the last time."""
        taken = sorted(self._names), self._seconds
        self._names, self._seconds = set(), 0.0
        return taken

    def _note(self, name: str) -> None:
        self._names.add(name)

    def _recording(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        def recorded(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            grid = kwargs.get("grid")
            if not kwargs.get("warmup") and (not isinstance(grid, tuple | list) or all(grid)):
                self._names.add(kernel.fn.__name__)
            return run(kernel, *args, **kwargs)

        return recorded
