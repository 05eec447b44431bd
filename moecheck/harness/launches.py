"""Watching the kernels that this process launches, of Triton's and of our own in CUDA."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder
from triton.runtime.jit import JITFunction

from moecheck.harness.autotuning import rules_out_config
from moecheck.interpreter import CannotInterpret, OutOfBounds
from moecheck.interpreter.patching import wrap

_SECONDS_TO_TELL_THE_PACE = 0.5


class Launches:
    """A process has one, which `launches()` gives."""

    def __init__(self) -> None:
        self.finished: set[str] = set()  # the kernels that ran at least one program to its end
        self.raised: dict[str, str] = {}  # those that raised, with the kind of error
        self.stray_access: OutOfBounds | None = None  # kept, since a target may catch it and carry on
        self.compile_seconds = 0.0
        self._allowance: tuple[float, str] | None = None  # a deadline for the interpreter, and what to say past it
        for kind in (JITFunction, InterpretedFunction):
            wrap(kind, "run", self._launch)
        wrap(InterpreterBuilder, "set_grid_idx", self._start_program)

    def watch_compiling(self, on_compiling: Callable[[], None], on_compiled: Callable[[], None]) -> None:
        """This takes over Triton's hooks, so it is for a process of our own."""

        def before(**_: Any) -> None:
            self._compiling_since = time.perf_counter()
            on_compiling()

        def after(**_: Any) -> None:
            self.compile_seconds += time.perf_counter() - self._compiling_since
            on_compiled()

        triton.knobs.runtime.jit_cache_hook, triton.knobs.runtime.jit_post_compile_hook = before, after
        warnings.filterwarnings("ignore", "TRITON_DEFAULT_FP_FUSION")
        if torch.cuda.is_available():
            from moecheck.optimized import nvrtc

            nvrtc.HOOKS.launching, nvrtc.HOOKS.compiling, nvrtc.HOOKS.compiled = self.finished.add, before, after

    def take(self) -> tuple[list[str], float]:
        """The kernels that finished and the seconds of compiling, since the last time."""
        taken = sorted(self.finished), self.compile_seconds
        self.finished.clear()
        self.compile_seconds = 0.0
        return taken

    @contextlib.contextmanager
    def interpreting_within(self, seconds: float, excuse: str) -> Iterator[None]:
        """Inside, a launch in the interpreter raises `CannotInterpret` once it is plain that it will take longer."""
        self._allowance = time.perf_counter() + seconds, excuse
        try:
            yield
        finally:
            self._allowance = None

    def _launch(self, run: Callable[..., Any], kernel: Any, /, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        sizes = [] if callable(grid) else [grid]

        def recorded_grid(arguments: Any) -> Any:
            sizes.append(grid(arguments))
            return sizes[-1]

        try:
            result = run(kernel, *args, grid=recorded_grid if callable(grid) else grid, **kwargs)
        except OutOfBounds as error:
            self.stray_access = self.stray_access or error
            raise
        except Exception as error:
            if not rules_out_config(error):
                self.raised[kernel.fn.__name__] = type(error).__name__
            raise
        if not kwargs.get("warmup") and sizes and all(sizes[-1]):
            self.finished.add(kernel.fn.__name__)
        return result

    def _start_program(self, start: Callable[..., None], builder: Any, x: int, y: int, z: int) -> None:
        start(builder, x, y, z)
        if self._allowance is None:
            return
        deadline, excuse = self._allowance
        now, done = time.perf_counter(), (x * builder.grid_dim[1] + y) * builder.grid_dim[2] + z
        if not done:
            self._launched_at = now
        elif (spent := now - self._launched_at) > _SECONDS_TO_TELL_THE_PACE:
            if self._launched_at + spent * math.prod(builder.grid_dim) / done > deadline:
                raise CannotInterpret(excuse)


@functools.cache
def launches() -> Launches:
    return Launches()
