"""Weights in the layout that the matmul reads. Plain and 8-bit weights are used where they lie; MXFP4 stays 4-bit.

MXFP4 is cut into tiles of 128 inputs, each stored whole, so a program reads one unbroken range a step. In a
row of a tile, half word `c` holds input `c` of each of the four scale blocks, with its bits where one shift
and one mask turn two codes into two bfloat16s. Scales are kept relative to the row's largest, which is applied
to the accumulator: that leaves one multiplication a pair of weights, and fits float16's narrow range.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.dtypes import TORCH_DTYPES, dtype_name
from moecheck.core.errors import Unsupported
from moecheck.core.formats.base import nibbles
from moecheck.core.formats.fp8 import spread_scales
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.core.problem import Projection

MXFP4_DEPTH = 128
_BLOCKS = MXFP4_DEPTH // MXFP4_BLOCK
# For each block, where its code's bits 0 to 3 (mantissa, exponent, exponent, sign) lie in the half word.
_BIT_PLACES = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (10, 11, 13, 14))
_SPREAD = [[sum((code >> i & 1) << at for i, at in enumerate(places)) for code in range(16)] for places in _BIT_PLACES]
CHUNK_BYTES = 2**23


class Matrix(NamedTuple):
    weight: Tensor  # [E, N, K]; for MXFP4 int32 [E, tiles, N, 16]
    scales: Tensor | None  # MXFP4: int32 [E, tiles, N]: each byte is the biased exponent of one block's factor
    row_scales: Tensor | None  # float32 [E, N]
    bias: Tensor | None  # [E, N]
    block_scales: Tensor | None = None  # FP8 by block: float32 [E, tiles, N]
    lora_b: Tensor | None = None  # [L, E, N, R]
    projected: Tensor | None = None  # [T·k, N]: where gate or up is kept for a backward pass
    expert_stride: int | None = None  # of a plain weight that is a view, such as gate's half of gate and up
    row_stride: int | None = None


def can_pack(projection: Projection) -> bool:
    """Whether a `Matrix` can hold it. A `stored.StoredMatrix` holds any."""
    if projection.format == "int8":
        return projection.zeros is None and projection.scales is not None and projection.scales.shape[2] == 1
    return projection.format in ("plain", "mxfp4", "fp8")


def pack(projection: Projection, dtype: torch.dtype) -> Matrix:
    """The base weights of `projection`, for activations of `dtype`."""
    assert can_pack(projection)
    bias = None if projection.bias is None else projection.bias.contiguous()
    if projection.scales is None:
        return Matrix(plain_weight(projection, dtype), None, None, bias)

    E, N, K = projection.shape
    if projection.format == "int8":  # every code is exact in 16 bits, so the scale can wait for the accumulator
        return Matrix(projection.weight.contiguous(), None, float_scales(projection)[:, :, 0], bias)
    if projection.format == "fp8":
        by_row = spread_scales(projection.scales, 1, N).mT.contiguous()
        if by_row.shape[1] == 1:
            return Matrix(projection.weight.contiguous(), None, by_row[:, 0], bias)
        return Matrix(projection.weight.contiguous(), None, None, bias, by_row)

    tiles = -(-K // MXFP4_DEPTH)
    words = projection.weight.new_empty(E, tiles, N, 16, dtype=torch.int32)
    scales = words.new_empty(E, tiles, N)
    row_scales = words.new_empty(E, N, dtype=torch.float32)
    for chunk in expert_chunks(E, N * K // 2):
        padding = tiles * _BLOCKS - K // MXFP4_BLOCK
        codes = nibbles(projection.weight[chunk]).unflatten(-1, (-1, MXFP4_BLOCK))
        codes = torch.nn.functional.pad(codes, (0, 0, 0, padding))
        stored = torch.nn.functional.pad(projection.scales[chunk], (0, padding))
        exponents, row_scales[chunk] = relative_scales(codes, stored, dtype)
        words[chunk] = interleave(codes.unflatten(2, (tiles, _BLOCKS))).transpose(1, 2)
        scales[chunk] = exponents.view(torch.int32).transpose(1, 2)
    return Matrix(words, scales, row_scales, bias)


def pack_in_place(projection: Projection, dtype: torch.dtype) -> Matrix:
    """As `pack`, but a plain weight with contiguous rows is never copied."""
    weight, bias = projection.weight, projection.bias
    if projection.scales is not None or weight.dtype != dtype or weight.stride(2) != 1:
        return pack(projection, dtype)
    bias = None if bias is None else bias.contiguous()
    return Matrix(weight, None, None, bias, expert_stride=weight.stride(0), row_stride=weight.stride(1))


def plain_weight(projection: Projection, dtype: torch.dtype) -> Tensor:
    if projection.weight.dtype != dtype:
        raise Unsupported(f"plain weights must have the dtype of x, {dtype}; got {projection.weight.dtype}")
    return projection.weight.contiguous()


def float_scales(projection: Projection) -> Tensor:
    """Its floating-point scales, in a dtype that every card loads."""
    assert projection.scales is not None
    scales = projection.scales.contiguous()
    return scales if scales.dtype in TORCH_DTYPES.values() else scales.float()


def expert_chunks(experts: int, bytes_each: int) -> list[slice]:
    """Packing goes a few experts at a time, to keep its temporaries small."""
    step = max(1, CHUNK_BYTES // max(1, bytes_each))
    return [slice(first, first + step) for first in range(0, experts, step)]


def interleave(codes: Tensor) -> Tensor:
    """Codes [..., 4, 2n] to int32 [..., n]."""
    spread = torch.tensor(_SPREAD, dtype=torch.int32, device=codes.device).to(torch.int16)
    halves = spread[0][codes[..., 0, :].int()]
    for block in range(1, _BLOCKS):
        halves |= spread[block][codes[..., block, :].int()]
    return halves.contiguous().view(torch.int32)


def relative_scales(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each block's exponent byte, and each row's factor. A block of zeros has no say, unless it is NaN."""
    # The largest finite exponent of the format that is decoded to, and how far below it codes stay exact.
    top, span = (30, 24) if dtype == torch.float16 else (254, 120)
    matters = ((codes & 7) != 0).any(-1) | (scales == 255)
    largest = (scales * matters).amax(-1, keepdim=True)
    below = (largest - scales) * (matters & (largest != 255))
    if (below > span).any():
        raise Unsupported(
            f"MXFP4 scales within one row differ by more than 2^{span}, which {dtype_name(dtype)} cannot hold"
        )
    # The largest block is decoded to twice its codes' values.
    return (top - below).contiguous(), largest.squeeze(-1).view(torch.float8_e8m0fnu).float() / 2
