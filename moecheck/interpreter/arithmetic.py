"""Corrections to the interpreter's arithmetic, which treats the bits of bfloat16 and FP8 as integers.

Each wrapper widens such operands to float32, lets the stock operation work, and rounds its result once.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter as stock
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.floats import EMULATED, decode, encode, truncate_to_tf32
from moecheck.interpreter.patching import wrap

_EMULATED_NAMES = frozenset(dtype.name for dtype in EMULATED)


def install() -> None:
    for name in ("binary_op", "unary_op", "create_clampf", "create_fma"):
        wrap(InterpreterBuilder, name, _elementwise)
    wrap(InterpreterBuilder, "cast_impl", _cast)
    wrap(InterpreterBuilder, "create_fp_to_fp", _cast)
    wrap(InterpreterBuilder, "create_dot", _dot)
    wrap(InterpreterBuilder, "create_atomic_rmw", _atomic)
    wrap(stock.ReduceOps, "min_max", _min_max)
    for name in ("sum", "min_max"):
        wrap(stock.ReduceOps, name, _reduction)
    for name in ("cumsum", "cumprod"):
        wrap(stock.ScanOps, name, _reduction)
    wrap(stock, "_implicit_cvt", _argument)
    # Triton 3.6 lets a NaN through these. A GPU returns the other operand.
    InterpreterBuilder.create_minnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmin)
    InterpreterBuilder.create_maxnumf = lambda builder, a, b: builder.binary_op(a, b, np.fmax)
    InterpreterBuilder.get_bf16 = lambda _, value: TensorHandle(encode(np.array([value]), tl.bfloat16), tl.bfloat16)
    builder = stock.interpreter_builder
    builder.options = dataclasses.replace(
        builder.options,
        # These checks triple the cost of integer arithmetic, and their result is read only in debug mode.
        sanitize_overflow=builder.options.debug,
        allowed_dot_input_precisions=("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6"),
    )
    stock._get_np_dtype = _remembering(stock._get_np_dtype)


def _remembering(numpy_dtype: Callable[[Any], np.dtype]) -> Callable[[Any], np.dtype]:
    """The stock function builds its whole table at each call, and most operations call it."""
    by_name = functools.cache(lambda name: numpy_dtype(tl.dtype(name)))
    return lambda dtype: numpy_dtype(dtype.scalar) if dtype.scalar.is_ptr() else by_name(dtype.scalar.name)


def _is_emulated(value: Any) -> bool:
    return isinstance(value, TensorHandle) and value.dtype.scalar.name in _EMULATED_NAMES


def _widen(value: Any) -> Any:
    return TensorHandle(decode(value.data, value.dtype.scalar), tl.float32) if _is_emulated(value) else value


def _narrow(value: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    return TensorHandle(encode(value.data, dtype), dtype)


def _elementwise(original: Callable[..., Any], builder: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
    emulated = _is_emulated(first)
    result = original(builder, _widen(first), *map(_widen, rest)) if emulated else original(builder, first, *rest)
    if result.data.dtype == np.bool_:  # the stock code gives a comparison the type of its operands
        result.dtype = tl.int1
        return result
    return _narrow(result, first.dtype.scalar) if emulated else result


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


def _min_max(
    original: Callable[..., Any], ops: Any, tensor: tl.tensor, val_reduce_op: Any, idx_reduce_op: Any = None
) -> Any:
    """numpy raises when it is asked for the position of the extreme among NaNs alone. A GPU gives some position."""

    def position(values: np.ndarray, axis: int | None, keepdims: bool) -> np.ndarray:
        all_nan = np.isnan(values).all(axis, keepdims=True)
        return idx_reduce_op(np.where(all_nan, 0, values), axis=axis, keepdims=keepdims)

    return original(ops, tensor, val_reduce_op, position if idx_reduce_op else None)


def _argument(original: Callable[..., Any], argument: Any) -> Any:
    """A GPU gets a Python float as float32. Left as it is, it would take the type of the other operand."""
    if isinstance(argument, float):
        return tl.tensor(TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    if isinstance(argument, bool):  # Triton 3.6 would hold it in 32 bits
        return tl.tensor(TensorHandle(np.array([argument]), tl.int1), tl.int1)
    return original(argument)
