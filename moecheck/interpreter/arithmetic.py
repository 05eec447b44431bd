"""Corrections to the interpreter's arithmetic, which treats the bits of bfloat16 and FP8 as integers.

Each wrapper widens such operands to float32, lets the stock operation work, and rounds its result once.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.floats import EMULATED, decode, encode, truncate_to_tf32

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)


def install() -> None:
    for name in ("binary_op", "unary_op", "create_clampf", "create_fma"):
        wrap(InterpreterBuilder, name, _elementwise)
    wrap(InterpreterBuilder, "cast_impl", _cast)
    wrap(InterpreterBuilder, "create_fp_to_fp", _cast)
    wrap(InterpreterBuilder, "create_dot", _dot)
    wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    for name in ("sum", "min_max"):
        wrap(stock.ReduceOps, name, _reduction)
    for name in ("cumsum", "cumprod"):
        wrap(stock.ScanOps, name, _reduction)
    wrap(stock, "_implicit_cvt", _argument)
    if hasattr(stock, "_mxfp_value_handle_to_float32"):
        wrap(stock, "_mxfp_value_handle_to_float32", _scaled_dot_operand)
    InterpreterBuilder.get_bf16 = lambda _, value: TensorHandle(encode(np.array([value]), tl.bfloat16), tl.bfloat16)
    # These checks triple the cost of integer arithmetic, and their result is read only in debug mode.
    builder = stock.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace `owner.name` by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def _is_emulated(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _EMULATED_NAMES


def _widen(value: Any) -> Any:
    return TensorHandle(decode(value.data, value.dtype.scalar), tl.float32) if _is_emulated(value) else value


def _narrow(value: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    if value.data.dtype == np.bool_:  # a comparison
        return TensorHandle(value.data, tl.int1)
    return TensorHandle(encode(value.data, dtype), dtype)


def _elementwise(original: Callable[..., Any], builder: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
    if not _is_emulated(first):
        return original(builder, first, *rest)
    return _narrow(original(builder, _widen(first), *map(_widen, rest)), first.dtype.scalar)


def _cast(original: Callable[..., Any], builder: Any, source: TensorHandle, to: Any, *mode: Any) -> TensorHandle:
    dtype, toward_zero = to.scalar, ir.ROUNDING_MODE.RTZ in mode
    if dtype.name in _EMULATED_NAMES:
        return TensorHandle(encode(_widen(source).data, dtype, toward_zero), dtype)
    if _is_emulated(source):
        return TensorHandle(_widen(source).data.astype(stock._get_np_dtype(dtype)), dtype)
    return original(builder, source, to, *mode)


def _dot(original: Callable[..., Any], builder: Any, a: Any, b: Any, acc: Any, precision: Any, *rest: Any) -> Any:
    if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
        a, b = (TensorHandle(truncate_to_tf32(operand.data), tl.float32) for operand in (a, b))
    return original(builder, _widen(a), _widen(b), acc, precision, *rest)


def _scaled_dot_operand(original: Callable[..., Any], operand: TensorHandle) -> np.ndarray:
    """The stock `dot_scaled` passes bfloat16 operands through float16, which lacks their range."""
    return _widen(operand).data if _is_emulated(operand) else original(operand)


def _atomic(original: Callable[..., Any], builder: Any, op: Any, ptr: Any, value: Any, mask: Any, *rest: Any) -> Any:
    if op != ir.ATOMIC_OP.FADD or value.dtype.scalar != tl.bfloat16:
        return original(builder, op, ptr, value, mask, *rest)
    addresses, terms = ptr.data.ravel(), value.data.ravel()
    before = np.zeros(addresses.shape, np.uint16)
    waiting = np.flatnonzero(np.broadcast_to(mask.data, ptr.data.shape))
    while waiting.size:  # lanes with one address take turns, each rounding the sum
        turn = waiting[np.unique(addresses[waiting], return_index=True)[1]]
        lanes = np.ones(turn.shape, np.bool_)
        before[turn] = stock._interpreter.load(addresses[turn], lanes, before[turn], before.dtype)
        total = decode(before[turn], tl.bfloat16) + decode(terms[turn], tl.bfloat16)
        stock._interpreter.store(addresses[turn], encode(total, tl.bfloat16), lanes)
        waiting = np.setdiff1d(waiting, turn)
    return TensorHandle(before.reshape(ptr.data.shape), tl.bfloat16)


def _with_handle(tensor: tl.tensor, handle: TensorHandle) -> tl.tensor:
    shape = list(tensor.type.shape) if tensor.type.is_block() else None
    return tl.tensor(handle, tl.block_type(handle.dtype, shape) if shape else handle.dtype)


def _reduction(original: Callable[..., Any], ops: Any, tensor: tl.tensor, *args: Any, **kwargs: Any) -> Any:
    """Run a reduction or scan on the widened tensor, and round those of its results that are floats."""
    if not _is_emulated(tensor.handle):
        return original(ops, tensor, *args, **kwargs)

    def rounded(result: tl.tensor) -> tl.tensor:
        return _with_handle(result, _narrow(result.handle, tensor.dtype)) if result.dtype == tl.float32 else result

    results = original(ops, _with_handle(tensor, _widen(tensor.handle)), *args, **kwargs)
    return rounded(results) if isinstance(results, tl.tensor) else type(results)(map(rounded, results))


def _argument(original: Callable[..., Any], argument: Any) -> Any:
    """A GPU gets a Python float as float32. Left as it is, it would take the type of the other operand."""
    if isinstance(argument, float):
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    return original(argument)
