"""Sending launches on CPU tensors to the interpreter, and leaving Triton as it was after each.

Triton chooses between compiling and interpreting when a kernel is decorated, its own `tl.sum` included, so an
earlier `import triton` would settle it. Choosing at each launch lets one process do both.
"""

import functools
import inspect
import math
import re
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter as stock
from triton.runtime.errors import InterpreterError
from triton.runtime.jit import JITFunction, _normalize_ty, mangle_type

from moecheck.interpreter import shapes, syntax
from moecheck.interpreter.errors import CannotInterpret, OutOfBounds
from moecheck.interpreter.location import cannot_interpret
from moecheck.interpreter.patching import wrap
from moecheck.interpreter.rewriting import rewritten

# Triton patches the language modules that a function's globals can see. This one sees both.
_SEES_THE_LANGUAGE = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
_patch_language = stock._patch_lang
_signature = functools.cache(inspect.signature)


def install() -> None:
    # The first use of this imports the compiler, which during a launch would keep the patched `min` and `max` for good.
    mangle_type(torch.empty(0, device="cpu"))
    wrap(JITFunction, "run", _launch)
    wrap(stock.GridExecutor, "__call__", _execute)


def is_for_the_cpu(args: Iterable[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a launch with these arguments is interpreted."""
    devices = set(_device_types([*args, *kwargs.values()]))
    return devices == {"cpu"} if devices else not torch.cuda.is_available()


def _device_types(arguments: Iterable[Any]) -> Iterator[str]:
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from _device_types(argument)
        elif hasattr(argument, "device"):
            yield argument.device.type
        elif hasattr(argument, "base"):  # a tensor descriptor
            yield from _device_types([argument.base])


@functools.cache
def _interpreted(function: Callable[..., Any], source: str) -> Any:
    kernel = stock.InterpretedFunction(function)
    kernel.src = source
    return kernel


def _launch(original: Callable[..., Any], kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    if not is_for_the_cpu(args, kwargs):
        return original(kernel, *args, **kwargs)
    if kernel.is_gluon():
        raise cannot_interpret("a Gluon kernel", _definition(kernel.fn))
    for hook in kernel.pre_run_hooks:
        hook(*args, **{name: value for name, value in kwargs.items() if name not in ("grid", "warmup")})
    return _interpreted(kernel.fn, kernel.src).run(*args, **kwargs)


def _definition(function: Callable[..., Any]) -> str:
    return f"{function.__code__.co_filename}:{function.__code__.co_firstlineno} in {function.__name__}"


def _execute(original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    arguments = _bound_arguments(executor, args, kwargs)
    for name, value in arguments.items():
        if hasattr(value, "data_ptr") and not isinstance(stock._unwrap_tensor(value), torch.Tensor):
            raise cannot_interpret(f"an argument ({name}) that is not a torch tensor", _definition(executor.fn))
    # A grid function gets the launch's own arguments. The stock code would give it the kernel's, as pointers.
    executor.grid = tuple(executor.grid(arguments) if callable(executor.grid) else executor.grid)
    if kwargs.get("launch_cooperative_grid") and math.prod(executor.grid) > 1:  # programs run one after another
        raise cannot_interpret("a cooperative launch (launch_cooperative_grid)", _definition(executor.fn))
    vars(stock.interpreter_builder.options)["num_warps"] = kwargs.get("num_warps", 4)  # a kernel can ask for it
    # A GPU makes infinities and NaNs in silence, mostly in lanes that a mask then drops.
    with _interpreted_language(), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        try:
            return original(executor, **_with_declared_types(executor.fn, arguments))
        except InterpreterError as error:
            if isinstance(error.__cause__, OutOfBounds | CannotInterpret):
                raise error.__cause__ from None
            raise


def _bound_arguments(executor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    named = {name: value for name, value in kwargs.items() if name in executor.arg_names}
    bound = _signature(executor.fn).bind(*args, **named)
    bound.apply_defaults()
    return bound.arguments


def _with_declared_types(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A number whose parameter is declared as in `stride: tl.int64` has that type, however small it is."""
    typed = dict(arguments)
    for name, annotation in function.__annotations__.items():
        declared = _normalize_ty(annotation)
        if re.fullmatch(r"[iu](8|16|32|64)|(fp|bf)(16|32|64)", declared) and type(typed.get(name)) in (int, float):
            typed[name] = stock.interpreter_semantic.scalar_constant(typed[name], tl.str_to_ty(declared, None))
    return typed


@contextmanager
def _interpreted_language() -> Iterator[None]:
    """Patch the language once for the whole launch. The stock code does it again at each inner call."""
    scope = _patch_language(_SEES_THE_LANGUAGE)
    try:
        scope.set_attr(stock, "_patch_lang", lambda _: stock._LangPatchScope())
        shapes.patch(scope.set_attr)
        syntax.add_reflected_operators(scope.set_attr)
        for language in (tl, tl.core):
            scope.set_attr(language, "range", syntax.tensor_range)
            scope.set_attr(language, "static_range", syntax.static_range)
        for kind in (JITFunction, stock.InterpretedFunction):
            scope.set_attr(kind, "__call__", _call_inside_kernel)
        for name, member in list(vars(tl.tensor).items()):
            if isinstance(member, JITFunction):  # `x.sum()` is bound by the compiler, not by Python
                scope.set_attr(tl.tensor, name, functools.partialmethod(_call_as_method, member))
        # Triton 3.6 calls `int` on an array of one element, which numpy 2.4 refuses.
        scope.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
        scope.set_attr(triton.knobs, "runtime", triton.knobs.runtime.copy())
        vars(triton.knobs.runtime)["interpret"] = True
        yield
    finally:
        scope.restore()


def _call_inside_kernel(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return rewritten(kernel)(*args, **kwargs)


def _call_as_method(tensor: tl.tensor, kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
    return kernel(tensor, *args, **kwargs)
