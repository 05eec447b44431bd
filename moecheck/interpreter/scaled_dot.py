"""`tl.dot_scaled` as Hopper computes it: the operands are scaled in a 16-bit type, and multiplied into float32."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moecheck.interpreter.floats import EMULATED, decode, encode
from moecheck.interpreter.patching import wrap

_FORMATS = ir.ScaleDotElemTypeTY
_E2M1_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_E2M1_SIZES, -_E2M1_SIZES])


def install() -> None:
    InterpreterBuilder.create_dot_scaled = _dot_scaled
    if "lhs_format.value" in inspect.getsource(TritonSemantic.dot_scaled):  # as in Triton 3.6
        wrap(TritonSemantic, "dot_scaled", _with_constexpr_formats)


def _with_constexpr_formats(original: Callable[..., Any], *args: Any) -> Any:
    """The interpreter passes bare strings where the compiler passes constexprs."""
    return original(*(tl.constexpr(each) if isinstance(each, str) else each for each in args))


def _dot_scaled(
    _: Any,
    a: TensorHandle,  # [..., M, K]
    a_scales: TensorHandle | None,  # [..., M, K / group]
    a_format: Any,
    b: TensorHandle,  # [..., K, N]
    b_scales: TensorHandle | None,  # [..., N, K / group]
    b_format: Any,
    fast_math: bool,
    a_packed_along_k: bool,
    b_packed_along_k: bool,
    acc: TensorHandle,
) -> TensorHandle:
    in_float16 = _FORMATS.FP16 in (a_format, b_format)
    b_transposed = TensorHandle(b.data.swapaxes(-1, -2), b.dtype)
    left = _scaled(_values(a, a_format, a_packed_along_k), a_scales, in_float16)
    right = _scaled(_values(b_transposed, b_format, b_packed_along_k), b_scales, in_float16)
    return TensorHandle(left @ right.swapaxes(-1, -2) + acc.data, tl.float32)


def _values(operand: TensorHandle, element_format: Any, packed_along_k: bool) -> np.ndarray:
    """float32 [..., rows, K]."""
    if element_format != _FORMATS.E2M1:
        return _floats(operand)
    packed = operand.data.view(np.uint8)
    packed = packed if packed_along_k else packed.swapaxes(-1, -2)
    values = _E2M1[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)
    return values if packed_along_k else values.swapaxes(-1, -2)


def _floats(operand: TensorHandle) -> np.ndarray:
    dtype = operand.dtype.scalar
    return decode(operand.data, dtype) if dtype in EMULATED else operand.data.astype(np.float32)


def _scaled(values: np.ndarray, scales: TensorHandle | None, in_float16: bool) -> np.ndarray:
    if scales is None:
        return values
    if scales.dtype.scalar.is_int():  # E8M0
        exponents = scales.data.view(np.uint8).astype(np.int32)
        factors = np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents - 127)).astype(np.float32)
    else:
        factors = _floats(scales)
    values = values * np.repeat(factors, values.shape[-1] // factors.shape[-1], -1)
    if in_float16:
        return values.astype(np.float16).astype(np.float32)
    return decode(encode(values, tl.bfloat16), tl.bfloat16)
