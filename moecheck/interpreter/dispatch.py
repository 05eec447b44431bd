"""Sending launches on CPU tensors to the interpreter, and leaving Triton as it was after each.

Triton chooses between compiling and interpreting when a kernel is decorated, its own `tl.sum` included, so an
earlier `import triton` would settle it. Choosing at each launch lets one process do both.
"""

import functools
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction

from moecheck.interpreter.arithmetic import wrap
from moecheck.interpreter.errors import CannotInterpret, OutOfBounds

# Triton patches the language modules that a function's globals can see. This one sees both.
_SEES_THE_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})


def install() -> None:
    wrap(JITFunction, "run", _launch)
    wrap(stock.GridExecutor, "__call__", _execute)
    wrap(stock, "_patch_lang_tensor", _patch_tensor)


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return stock.InterpretedFunction(function)


def _launch(original: Callable[..., Any], kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    if set(_device_types([*args, *kwargs.values()])) == {"cpu"}:
        return _interpreted(kernel.fn).run(*args, **kwargs)
    return original(kernel, *args, **kwargs)


def _device_types(arguments: Iterable[Any]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _device_types(argument)
        elif hasattr(argument, "device"):
            yield argument.device.type
        elif hasattr(argument, "base"):  # a tensor descriptor
            yield from _device_types([argument.base])


def _execute(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A GPU makes infinities and NaNs in silence, mostly in lanes that a mask then drops.
    with _interpreted_language(), np.errstate(all="ignore"):
        try:
            return original(*args, **kwargs)
        except InterpreterError as error:
            if isinstance(error.__cause__, OutOfBounds | CannotInterpret):
                raise error.__cause__ from None
            raise


@contextmanager
def _interpreted_language() -> Iterator[None]:
    """Patch the language once for the whole launch. The stock code does it again at each inner call."""
    scope = stock._patch_lang(_SEES_THE_LANGUAGE)
    try:
        for kind in (JITFunction, stock.InterpretedFunction):
            scope.set_attr(kind, "__call__", _call_inside_kernel)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):  # `x.sum()` is bound by the compiler, not by Python
                scope.set_attr(tl.tensor, name, functools.partialmethod(_call_as_method, member))
        scope.set_attr(triton.knobs, "runtime", triton.knobs.runtime.copy())
        vars(triton.knobs.runtime)["interpret"] = True
        yield
    finally:
        scope.restore()


def _call_inside_kernel(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(kernel.fn).rewrite()(*args, **kwargs)


def _call_as_method(tensor: tl.tensor, kernel: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return kernel(tensor, *args, **kwargs)


def _patch_tensor(original: Callable[..., Any], tensor: type, scope: Any) -> None:
    """Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))
