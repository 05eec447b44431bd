"""Weights in the order in which the tensor cores' registers want them, so that a step is one straight copy.

Rows go in strips of 128: two sides of 64, which are gate and up, or else two halves. Of a side, each of 32 quads
of threads holds two rows, and of 16 inputs each thread of the quad holds four: two neighbours, twice, 8 apart.
Which rows those are is ours to choose, and a quad gets neighbours, so that results are stored without a transpose.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moecheck.core.formats.base import nibbles
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.core.problem import Projection
from moecheck.optimized.packing import expert_chunks, interleave, relative_scales

DEPTH = 64  # inputs a step
RANK_GROUP = 16


def strip_count(outputs: int, sides: int) -> int:
    """`sides` is 2 for gate and up together, else 1."""
    return -(-outputs * sides // 128)


def strip_bytes(mxfp4: bool) -> int:
    """Of one step."""
    return 128 * DEPTH * 17 // 32 if mxfp4 else 128 * DEPTH * 2


def packed_bytes(E: int, H: int, I: int, gated: bool, mxfp4: bool, slots: int, rank: int) -> int:
    total = 0
    for outputs, inputs, sides in ((I, H, 1 + gated), (H, I, 1)):
        strips, steps = strip_count(outputs, sides), -(-inputs // DEPTH)
        total += strips * (steps * strip_bytes(mxfp4) + 1024) + 2 * slots * rank * (
            128 * strips + sides * steps * DEPTH
        )
    return E * total


def pack_weights(sides: Sequence[Projection], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weights as bytes, [E, strips, steps, bytes], and each row's scale and bias if any has one."""
    (E, N, K), is_mxfp4 = sides[0].shape, sides[0].format == "mxfp4"
    shape = (E, strip_count(N, len(sides)), -(-K // DEPTH), strip_bytes(is_mxfp4))
    packed = sides[0].weight.new_empty(shape, dtype=torch.uint8)
    affines = packed.new_zeros(len(sides), E, N, 2, dtype=torch.float32)
    affines[..., 0] = 1
    for chunk in expert_chunks(E, packed[:1].nbytes):
        if is_mxfp4:
            packed[chunk], affines[:, chunk, :, 0] = _mxfp4(sides, chunk, dtype)
        else:
            units = as_units([_grown(q.weight[chunk], -1, DEPTH) for q in sides])
            packed[chunk] = units.view(torch.uint8).view(-1, *shape[1:])
    for affine, q in zip(affines, sides, strict=True):
        if q.bias is not None:
            affine[..., 1] = q.bias
    return packed, _strips(list(affines)).contiguous() if is_mxfp4 or any(q.bias is not None for q in sides) else None


def as_units(sides: Sequence[Tensor]) -> Tensor:
    """16-bit [n, N, K] to [n, strips, K/16, 2048]."""
    # [n, strip, quad, side, row, unit, twice, thread, neighbour]
    rows = _strips(sides).unflatten(-1, (-1, 2, 4, 2))
    return rows.permute(0, 1, 5, 3, 2, 7, 6, 4, 8).flatten(3).contiguous()


def as_groups(lora_a: Tensor) -> Tensor:
    """[n, R, K] to [n, steps, R/16, 1024]: each warp has 16 ranks."""
    # [n, group, quad, row, step, unit, twice, thread, neighbour]
    rows = _grown(lora_a, -1, DEPTH).unflatten(2, (-1, 4, 2, 4, 2)).unflatten(1, (-1, 8, 2))
    return rows.permute(0, 4, 1, 5, 2, 7, 6, 3, 8).flatten(3)


def _strips(sides: Sequence[Tensor]) -> Tensor:
    """Each [n, N, K] to [n, strips, quad, side, row, K]."""
    if len(sides) == 1:
        return _grown(sides[0], 1, 128).unflatten(1, (-1, 32, 2, 2))
    return torch.stack([_grown(side, 1, 64).unflatten(1, (-1, 32, 2)) for side in sides], 3)


def _mxfp4(sides: Sequence[Projection], chunk: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Half a step is one block of scales. It has four words of eight codes a thread, and four exponents a quad."""
    codes, exponents, row_scales = [], [], []
    for q in sides:
        assert q.scales is not None
        codes.append(_grown(nibbles(q.weight[chunk]), -1, DEPTH))
        stored = _grown(q.scales[chunk], -1, DEPTH // MXFP4_BLOCK)
        relative, largest = relative_scales(codes[-1].unflatten(-1, (-1, MXFP4_BLOCK)), stored, dtype)
        exponents.append(relative)
        row_scales.append(largest)
    # [n, strip, quad, side, row, step, half, unit, twice, thread, neighbour]
    rows = _strips(codes).unflatten(-1, (-1, 2, 2, 2, 4, 2))
    words = interleave(rows.permute(0, 1, 5, 6, 2, 9, 7, 3, 8, 4, 10).flatten(8, 9)).flatten(3)
    scales = _strips(exponents).unflatten(-1, (-1, 2)).permute(0, 1, 5, 6, 2, 3, 4).flatten(3)
    return torch.cat([words.view(torch.uint8), scales], 3), torch.stack(row_scales)


def _grown(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    padding = -tensor.shape[dim] % multiple
    after = tensor.ndim - 1 - dim % tensor.ndim
    return torch.nn.functional.pad(tensor, (0, 0) * after + (0, padding)) if padding else tensor
