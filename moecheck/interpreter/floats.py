"""The float formats that numpy lacks, held as unsigned integers as the interpreter holds them."""

import functools

import numpy as np
import triton.language as tl

EMULATED = (tl.bfloat16, tl.float8e4nv, tl.float8e5)


def decode(bits: np.ndarray, dtype: tl.dtype) -> np.ndarray:
    """The float32 values of those bits."""
    if dtype == tl.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(dtype == tl.float8e5)[bits.astype(np.uint8)]


def encode(values: np.ndarray, dtype: tl.dtype, toward_zero: bool = False) -> np.ndarray:
    """Round to nearest, ties to even. FP8 saturates at its largest finite value, as a GPU's conversion does."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.asarray(values).astype(np.float32)
    if dtype == tl.bfloat16:
        bits = values.view(np.uint32)
        rounded = bits if toward_zero else bits + (0x7FFF + ((bits >> 16) & 1))
        return np.where(np.isnan(values), 0x7FFF, rounded >> 16).astype(np.uint16)
    grid = _fp8_values(dtype == tl.float8e5)[:128]
    grid = grid[np.isfinite(grid)]
    size = np.fmin(np.abs(values), grid[-1])
    code = np.searchsorted(grid, size, side="right") - 1
    if not toward_zero:
        above = np.minimum(code + 1, len(grid) - 1)
        middle = (grid[code] + grid[above]) / 2
        code = np.where((size > middle) | ((size == middle) & (code % 2 == 1)), above, code)
    return np.where(np.isnan(values), 0x7F, code | (np.signbit(values) << 7)).astype(np.uint8)


def truncate_to_tf32(values: np.ndarray) -> np.ndarray:
    """Tensor cores ignore the last 13 bits of a float32 operand."""
    return (values.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


@functools.cache
def _fp8_values(e5m2: bool) -> np.ndarray:
    codes = np.arange(256)
    if e5m2:  # the upper byte of a float16
        return (codes << 8).astype(np.uint16).view(np.float16).astype(np.float32)
    exponent, mantissa = (codes >> 3) & 15, codes & 7
    size = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    size[codes & 127 == 127] = np.nan
    return np.where(codes < 128, size, -size).astype(np.float32)
