"""Weights of any format as they are stored, with the small tables that tell kernels/project_stored.py their values."""

from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.formats.base import nibbles
from moecheck.core.formats.fp8 import FP8_BLOCK, spread_scales
from moecheck.core.formats.mxfp4 import e2m1_values
from moecheck.core.formats.nf4 import NF4_VALUES
from moecheck.core.problem import Projection
from moecheck.optimized.packing import float_scales, plain_weight


class StoredMatrix(NamedTuple):
    """A weight is `(value − zero) · scale · row scale`. The tables are float32, and are indexed by a stored byte."""

    weight: Tensor  # uint8 [E, N, K], or [E, N, K/2] with `nibble_values`; plain weights in the dtype of x
    group: int  # how many of a row's inputs share a scale and a zero point
    byte_values: Tensor | None = None  # [256]
    nibble_values: Tensor | None = None  # [256, 2]: the values of a byte's first input and of its second
    # [2, 256, 2]: what `nibble_values` lacks of values that 16 bits do not hold, in two more parts that they do.
    nibble_remainders: Tensor | None = None
    zeros: Tensor | None = None  # [E, N, groups]
    scales: Tensor | None = None  # [E, N, groups], which multiply a step's sum
    exact_scales: Tensor | None = None  # the same, where a value times its scale is exact in 16 bits
    scale_values: Tensor | None = None  # [256], if either is stored as bytes
    row_scales: Tensor | None = None  # float32 [E, N]
    bias: Tensor | None = None  # [E, N]
    lora_b: Tensor | None = None  # [L, E, N, R]
    projected: Tensor | None = None  # [T·k, N]: where gate or up is kept for a backward pass


def as_stored(q: Projection, dtype: torch.dtype) -> StoredMatrix:
    """The base weights of `q`, for activations of `dtype`. Contiguous codes are used where they lie."""
    (E, N, K), bias = q.shape, None if q.bias is None else q.bias.contiguous()
    if q.scales is None:
        return StoredMatrix(plain_weight(q, dtype), group=K, bias=bias)

    matrix = StoredMatrix(_as_bytes(q.weight), group=K // q.scales.shape[2], bias=bias)
    every_byte = torch.arange(256, device=q.weight.device).to(torch.uint8)
    if q.storage.packing == 1:
        matrix = matrix._replace(byte_values=every_byte.view(q.weight.dtype).float())

    if q.format in ("fp8", "fnuz"):
        by_row = spread_scales(q.scales, 1, N).contiguous()
        return matrix._replace(scales=by_row, group=FP8_BLOCK if by_row.shape[2] > 1 else K)
    if q.format in ("int4", "int8"):  # a difference of two bytes is exact in 16 bits
        if q.format == "int4":
            matrix = matrix._replace(nibble_values=nibbles(every_byte).float() - (8 if q.zeros is None else 0))
        return matrix._replace(scales=float_scales(q), zeros=None if q.zeros is None else q.zeros.contiguous())
    if q.format in ("mxfp4", "mxfp8"):
        return matrix._replace(
            nibble_values=e2m1_values(every_byte) if q.format == "mxfp4" else None,
            scales=q.scales.contiguous(),
            scale_values=every_byte.view(torch.float8_e8m0fnu).float(),
        )
    if q.format == "nvfp4":
        assert q.global_scales is not None
        return matrix._replace(
            nibble_values=e2m1_values(every_byte),
            exact_scales=_as_bytes(q.scales),
            scale_values=every_byte.view(q.scales.dtype).float(),
            row_scales=q.global_scales[:, None].expand(E, N).contiguous(),
        )
    if q.format == "nf4":
        high_first = nibbles(every_byte >> 4 | every_byte << 4)
        values, remainders = _in_parts(q.scales.new_tensor(NF4_VALUES)[high_first.int()], dtype)
        return matrix._replace(nibble_values=values, nibble_remainders=remainders, scales=float_scales(q))
    raise Unsupported(f"the kernels take no {q.format} weights")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8).contiguous()


def _in_parts(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Three numbers of a 16-bit `dtype` add up to a float32 of at most 1, to within 2⁻²⁵."""
    if dtype == torch.float32:
        return values, None
    high = values.to(dtype).float()
    middle = (values - high).to(dtype).float()
    return high, torch.stack([values - high - middle, middle])
