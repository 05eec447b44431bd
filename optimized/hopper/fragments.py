"""Weights in the order in which the tensor cores' registers want them, so that a step is one straight copy.

Rows go in strips of 128: two sides of 64, which are gate and up, or else two halves. Of a side, each of 32 quads
of threads holds two rows, and of 16 inputs each thread of the quad holds four: two neighbours, twice, 8 apart.
Which rows those are is ours to choose, and a quad gets neighbours, so that results are stored without a transpose.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from moecheck.core.formats.base import nibbles
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.core.formats.nvfp4 import NVFP4_BLOCK
from moecheck.core.problem import Projection
from moecheck.optimized.packing import expert_chunks, interleave, relative_scales

DEPTH = 64  # inputs a step. FP8 weights have a block of scales, which is twice as many
RANK_GROUP = 16
HALF = DEPTH // 2  # inputs that a thread decodes at once. INT4 has one scale for each, whatever its groups
# Of a strip's step, by the layout: the codes, and behind them scales and zero points.
STRIP_BYTES = {
    "plain": 16384,
    "fp8": 16384 + 128,  # two scales, and padding to a whole cache line
    "mxfp4": 4096 + 256,
    "nvfp4": 4096 + 512,
    "int4": 4096 + 512,
    "int4_zeros": 4096 + 768,
}


def layout_of(q: Projection) -> str:
    return "int4_zeros" if q.format == "int4" and q.zeros is not None else q.format


def strip_count(outputs: int, sides: int) -> int:
    """`sides` is 2 for gate and up together, else 1."""
    return -(-outputs * sides // 128)


def step_count(inputs: int, layout: str = "plain") -> int:
    return -(-inputs // (FP8_BLOCK if layout == "fp8" else DEPTH))


def packed_bytes(E: int, H: int, I: int, gated: bool, layout: str, slots: int, rank: int) -> int:
    total = 0
    for outputs, inputs, sides in ((I, H, 1 + gated), (H, I, 1)):
        strips = strip_count(outputs, sides)
        total += strips * (step_count(inputs, layout) * STRIP_BYTES[layout] + 1024)
        total += 2 * slots * rank * (128 * strips + sides * step_count(inputs) * DEPTH)
    return E * total


def pack_weights(sides: Sequence[Projection], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The weights as bytes, [E, strips, steps, bytes], and each row's scale and bias if any has one."""
    (E, N, K), layout = sides[0].shape, layout_of(sides[0])
    shape = (E, strip_count(N, len(sides)), step_count(K, layout), STRIP_BYTES[layout])
    packed = sides[0].weight.new_empty(shape, dtype=torch.uint8)
    affines = packed.new_zeros(len(sides), E, N, 2, dtype=torch.float32)
    affines[..., 0] = 1
    with_row_scales = {"mxfp4": _mxfp4, "nvfp4": _nvfp4}.get(layout)
    if layout == "int4" and dtype == torch.bfloat16:
        with_row_scales = _symmetric_int4
    for chunk in expert_chunks(E, packed[:1].nbytes):
        if with_row_scales:
            packed[chunk], affines[:, chunk, :, 0] = with_row_scales(sides, chunk, dtype)
        elif layout == "fp8":
            packed[chunk] = _fp8(sides, chunk)
        elif layout != "plain":
            packed[chunk] = _int4(sides, chunk)
        else:
            units = as_units([_grown(q.weight[chunk], -1, DEPTH) for q in sides])
            packed[chunk] = units.view(torch.uint8).view(-1, *shape[1:])
    for affine, q in zip(affines, sides, strict=True):
        if q.bias is not None:
            affine[..., 1] = q.bias
    has_affines = with_row_scales or any(q.bias is not None for q in sides)
    return packed, _strips(list(affines)).contiguous() if has_affines else None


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


def _fp8(sides: Sequence[Projection], chunk: slice) -> Tensor:
    """Two codes lie where one 16-bit weight would. A side's 64 rows are all in one block of scales."""
    codes = as_units(
        [_grown(q.weight[chunk].view(torch.uint8), -1, FP8_BLOCK).contiguous().view(torch.int16) for q in sides]
    )
    n, strips, steps = len(codes), codes.shape[1], step_count(sides[0].shape[2], "fp8")
    scales = codes.new_zeros(n, strips, steps, 32, dtype=torch.float32)
    blocks = torch.arange(strips) // len(sides)
    for side, q in enumerate((sides[0], sides[-1])):
        assert q.scales is not None
        scales[..., side] = q.scales[chunk][:, blocks.clamp(max=q.scales.shape[1] - 1)]
    return _steps(codes.view(n, strips, steps, -1), scales)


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
    return _steps(interleave(_by_word(codes)), _by_quad(exponents)), torch.stack(row_scales)


def _nvfp4(sides: Sequence[Projection], chunk: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """As MXFP4, with a scale for each unit. That is stored as a positive normal number: its sign, or its being zero,
    goes into the codes, and its being NaN into the row's scale."""
    codes, scales, row_scales = [], [], []
    for q in sides:
        assert q.scales is not None
        assert q.global_scales is not None
        stored = _grown(q.scales[chunk].float(), -1, DEPTH // NVFP4_BLOCK)[..., None]
        blocks = _grown(nibbles(q.weight[chunk]), -1, DEPTH).unflatten(-1, (-1, NVFP4_BLOCK))
        codes.append((torch.where(stored < 0, blocks ^ 8, blocks) * (stored != 0)).flatten(2))
        bits = stored[..., 0].abs().nan_to_num(1).clamp(min=2.0**-9).view(torch.int32)
        scales.append(((bits >> 20) - (127 - 9 << 3)).to(torch.uint8))
        # The kernel's product is this much too small, so that the largest scale fits the dtype.
        factors = q.global_scales[chunk, None] * (2**7 if dtype == torch.float16 else 2**8)
        row_scales.append(torch.where(stored.isnan().any(2)[..., 0], torch.nan, factors))
    return _steps(interleave(_by_word(codes)), _by_quad(scales, units=2)), torch.stack(row_scales)


def _int4(sides: Sequence[Projection], chunk: slice, scales: Sequence[Tensor] = ()) -> Tensor:
    """A word has a pair of codes at each of four shifts. `scales` stand in place of the chunk's own."""

    def by_half(of_groups: Tensor) -> Tensor:
        K = sides[0].shape[2]
        return _grown(of_groups[..., torch.arange(0, K, HALF) * of_groups.shape[2] // K], -1, 2)

    codes = _by_word([_grown(nibbles(q.weight[chunk]), -1, DEPTH) for q in sides]).mT
    words = codes[..., 0::2] | codes[..., 1::2] << 4
    scales = scales or [q.scales[chunk] for q in sides if q.scales is not None]
    zeros = [q.zeros[chunk] for q in sides if q.zeros is not None]
    return _steps(words, *(_by_quad([by_half(side) for side in each]) for each in (scales, zeros) if each))


def _symmetric_int4(sides: Sequence[Projection], chunk: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernel takes a code as a subnormal, so a row's scales are moved up until its largest is just under 2¹²⁷."""
    moved, row_scales = [], []
    for q in sides:
        assert q.scales is not None
        scales = q.scales[chunk].double()
        up_by = 127 - scales.abs().nan_to_num(0, 0).amax(2).frexp().exponent.clamp(-100, 120)
        moved.append((scales * _power_of_two(up_by)[..., None]).to(dtype))
        lowest_bit = 4 * (torch.arange(q.shape[1], device=scales.device) % 2) - 133
        row_scales.append(_power_of_two(-lowest_bit - up_by))
    return _int4(sides, chunk, moved), torch.stack(row_scales)


def _power_of_two(exponents: Tensor) -> Tensor:
    """In float64, and exactly, which `pow` on a GPU is not."""
    return (exponents.long() + 1023 << 52).view(torch.float64)


def _by_word(codes: Sequence[Tensor]) -> Tensor:
    """Each side's [n, N, K] to [n, strips, steps, half, quad, thread, unit, side, 4 registers, 2 neighbours]."""
    # [n, strip, quad, side, row, step, half, unit, twice, thread, neighbour]
    rows = _strips(codes).unflatten(-1, (-1, 2, 2, 2, 4, 2))
    return rows.permute(0, 1, 5, 6, 2, 9, 7, 3, 8, 4, 10).flatten(8, 9)


def _by_quad(scales: Sequence[Tensor], units: int = 1) -> Tensor:
    """Each side's [n, N, halves · units] to [n, strips, steps, half, quad, unit, side, row]."""
    return _strips(scales).unflatten(-1, (-1, 2, units)).permute(0, 1, 5, 6, 2, 7, 3, 4)


def _steps(*parts: Tensor) -> Tensor:
    """Each [n, strips, steps, …] as bytes, one behind the other."""
    return torch.cat([each.flatten(3).contiguous().view(torch.uint8) for each in parts], 3)


def _grown(tensor: Tensor, dim: int, multiple: int) -> Tensor:
    padding = -tensor.shape[dim] % multiple
    after = tensor.ndim - 1 - dim % tensor.ndim
    return torch.nn.functional.pad(tensor, (0, 0) * after + (0, padding)) if padding else tensor
