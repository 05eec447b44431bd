"""Triton on a CPU, with true bfloat16 and FP8, and a bounds check on every access.

After `enable()`, any Triton kernel that is launched on CPU tensors runs in Triton's own interpreter, whether or
not `TRITON_INTERPRET` was set when it was defined. Launches on GPU tensors compile as before.
"""

import functools
import importlib

import triton

from moecheck.interpreter.errors import CannotInterpret, OutOfBounds, UnsoundInterpreter

__all__ = ["CannotInterpret", "OutOfBounds", "UnsoundInterpreter", "enable"]

_CORRECTIONS = (
    *("arithmetic", "libdevice", "scaled_dot", "operations", "bounds"),  # what each operation does
    *("rewriting", "dispatch", "autotuning", "device"),  # how a kernel is read and launched
)


def enable() -> None:
    """Correct the interpreter and send CPU launches to it. Raises if the corrected one fails its self-test."""
    if fault := _install_and_test():
        raise UnsoundInterpreter(
            f"the interpreter of Triton {triton.__version__} is refused, since its results could not be trusted: "
            f"{fault}. Use a GPU, or install a Triton from 3.6 to 3.9"
        )


@functools.cache
def _install_and_test() -> str | None:
    try:
        for name in _CORRECTIONS:
            importlib.import_module(f"{__name__}.{name}").install()
        from moecheck.interpreter import selftest

        return selftest.first_fault()
    except Exception as error:  # the corrections reach into Triton's internals, which any release may move
        return f"correcting it raised {type(error).__name__}: {error}"
