"""What the compiler makes of Python's own syntax and functions in a kernel. Rewritten kernels call these."""

import builtins
import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.core import _unwrap_if_constexpr
from triton.language.extra import libdevice as any_libdevice
from triton.language.extra.cuda import gdc
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_semantic as semantic

from moecheck.interpreter.location import cannot_interpret

Deferred = Callable[[], Any]
unwrapped = _unwrap_if_constexpr


def add_reflected_operators(set_attr: Callable[[Any, str, Any], None]) -> None:
    """To the compiler, the left sides of `128 % BLOCK` and `[1] + x.shape` have Triton's types too, but not here."""
    set_attr(tl.tuple, "__radd__", lambda right, left: tl.tuple([*left, *right]))
    for name in ("mod", "and", "or", "xor", "lshift", "rshift"):
        operation = getattr(operator, f"__{name}__")
        set_attr(tl.constexpr, f"__r{name}__", functools.partialmethod(_reflected, operation))


def _reflected(right: tl.constexpr, operation: Callable[[Any, Any], Any], left: Any) -> tl.constexpr:
    return tl.constexpr(operation(left, right.value))


def assigned(value: Any) -> Any:
    """A number becomes a tensor when it is given a name."""
    return value if type(value) is tl.tensor else semantic.to_tensor(value, False)


def value_of(thing: Any) -> Any:
    """`thing.value`. The interpreter holds a constexpr as the bare value."""
    return thing.value if isinstance(thing, tl.tensor) else getattr(thing, "value", thing)


def both(*operands: Deferred) -> Any:
    return _logical(operands, semantic.logical_and, decisive=False)


def either(*operands: Deferred) -> Any:
    return _logical(operands, semantic.logical_or, decisive=True)


def _logical(operands: tuple[Deferred, ...], combine: Callable[[Any, Any], Any], decisive: bool) -> Any:
    """Only a constant cuts the evaluation short. Tensors are combined element by element."""
    tensors = []
    for operand in operands:
        value = operand()
        if isinstance(value, tl.tensor):
            tensors.append(value)
        elif bool(value) == decisive:
            return value
    return functools.reduce(combine, tensors) if tensors else value


def negated(value: Any) -> Any:
    return semantic.not_(value) if isinstance(value, tl.tensor) else not value


def chosen(condition: Any, if_true: Deferred, if_false: Deferred) -> Any:
    value = if_true() if condition else if_false()
    return assigned(value) if isinstance(condition, tl.tensor) else value


def static_range(arg1: Any, arg2: Any = None, step: Any = None) -> range:
    return range(*_bounds(arg1, arg2, step))


def tensor_range(arg1: Any, arg2: Any = None, step: Any = None, *_: Any, **hints: Any) -> Iterator[tl.tensor]:
    """The variable is a tensor, of the type that the bounds promote to. No hint changes a result."""
    bounds = [semantic.to_tensor(bound) for bound in _bounds(arg1, arg2, step)]
    if not all(bound.dtype.is_int() for bound in bounds):
        raise TypeError(f"a loop's bounds and step must be integers; got {', '.join(str(b.dtype) for b in bounds)}")
    dtype = functools.reduce(semantic.integer_promote_impl, (bound.dtype for bound in bounds))
    stored = stock._get_np_dtype(dtype)
    return (tl.tensor(TensorHandle(np.array([i]).astype(stored), dtype), dtype) for i in range(*bounds))


def _bounds(arg1: Any, arg2: Any, step: Any) -> tuple[Any, Any, Any]:
    arg1, arg2, step = map(_unwrap_if_constexpr, (arg1, arg2, step))
    start, end = (0, arg1) if arg2 is None else (arg1, arg2)
    return start, end, 1 if step is None else step


def _extreme(of_numbers: Callable[..., Any], of_tensors: str, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return of_numbers(*map(_unwrap_if_constexpr, values))
    return functools.reduce(functools.partial(getattr(tl, of_tensors), **options), values)


_REPLACED: dict[int, Callable[..., Any]] = {
    id(builtins.range): tensor_range,
    id(tl.range): tensor_range,
    id(tl.static_range): static_range,
    id(builtins.min): functools.partial(_extreme, min, "minimum"),
    id(builtins.max): functools.partial(_extreme, max, "maximum"),
}


def callee(function: Any) -> Any:
    """What a call of `function` runs. Triton patches only what is reached as `tl.name` while the kernel runs."""
    if replacement := _REPLACED.get(id(function)):
        return replacement
    module = getattr(function, "__module__", None)
    if module == any_libdevice.__name__:  # empty stubs, which the compiler swaps for its back end's
        if not hasattr(cuda_libdevice, function.__name__):
            raise cannot_interpret(f"libdevice.{function.__name__}")
        function = getattr(cuda_libdevice, function.__name__)
    if not tl.core.is_builtin(function):
        return function
    if module == gdc.__name__:  # launches never overlap here, so there is nothing to wait for
        return lambda: None
    if module == tl.core.__name__ and not inspect.ismethod(function) and hasattr(tl.core, function.__name__):
        return getattr(tl.core, function.__name__)
    return functools.partial(function, _semantic=semantic)
