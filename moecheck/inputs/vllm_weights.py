"""Projections from vLLM's `w13` and `w2`, as a checkpoint's loader leaves them: before any back end repacks them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.formats.base import nibbles
from moecheck.core.formats.fp8 import FP8_BLOCK, scale_shapes, spread_scales
from moecheck.core.formats.mxfp8 import MXFP8_BLOCK
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection

Fields = dict[str, Any]  # of a `Projection`

_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)  # UE8M0


def format_of(w13: Tensor, scales: Tensor | None, hidden: int) -> str | None:
    """From dtypes and shapes. None is plain, FP8 or MXFP4, which a `Projection` tells by itself."""
    if w13.dtype == torch.int32:
        raise InputError("w13 is int32, as Marlin repacks it: give the weights as they were before")
    if scales is None:
        return None
    if w13.dtype == torch.float8_e4m3fn:
        is_mx = scales.dtype in _EXPONENTS and scales.shape[1:] == (w13.shape[1], hidden / MXFP8_BLOCK)
        return "mxfp8" if is_mx else None
    if w13.dtype == torch.float8_e4m3fnuz:
        return "fnuz"  # `projection` adds how it is scaled
    if w13.dtype not in (torch.int8, torch.uint8) or scales.dtype in _EXPONENTS:
        return None
    if scales.dtype == torch.float8_e4m3fn:
        return "nvfp4"
    return "int4" if 2 * w13.shape[2] == hidden else "int8"


def decoded(weight_format: str | None, weight: Tensor, scales: Tensor | None, zeros: Tensor | None) -> Fields:
    """Weight, scales and zero points, with our dtypes and three dimensions each."""
    if weight.ndim != 3:
        raise InputError(f"w2 must be [E, H, I]; got {list(weight.shape)}")
    if scales is not None:
        is_fp8 = weight_format != "mxfp8" and weight.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
        if scales.dtype in _EXPONENTS:
            scales = scales.view(torch.float8_e8m0fnu if is_fp8 else torch.uint8)
        # Those for a whole tensor come as [E], or [E, 2] for gate and up; those for each row as [E, out].
        scales = (scales.float() if is_fp8 else scales).reshape(*scales.shape, *[1] * (3 - scales.ndim))
    if weight_format == "int4" and zeros is not None and zeros.ndim == 3 and 2 * zeros.shape[1] == weight.shape[1]:
        zeros = nibbles(zeros.mT).mT.contiguous()  # two rows a byte
    if weight_format == "int8" and weight.dtype == torch.uint8:  # codes and zero points have 128 added
        if zeros is not None and zeros.dtype != torch.uint8:
            raise InputError(f"the zero points of uint8 weights must be uint8; got {zeros.dtype}")
        weight, zeros = (weight ^ 0x80).view(torch.int8), None if zeros is None else (zeros ^ 0x80).view(torch.int8)
    return {"weight": weight, "scales": scales, "zeros": zeros}


def halves(tensor: Tensor | None, dim: int, interleaved: bool) -> Sequence[Tensor | None]:
    if tensor is not None and tensor.ndim <= dim:
        raise InputError(f"a tensor of shape {list(tensor.shape)} has no dimension for the rows of w13")
    if tensor is None or tensor.shape[dim] == 1:  # one scale for both
        return tensor, tensor
    if tensor.shape[dim] % 2:
        raise InputError(f"a tensor of shape {list(tensor.shape)} cannot be split between gate and up")
    return [part.contiguous() for part in split_gate_up(tensor, interleaved, dim)]


def gate_and_up(w13: Fields, interleaved: bool) -> list[Fields]:
    rows, scales = w13["weight"].shape[1], w13["scales"]
    if scales is not None and scales.shape[1] not in (1, rows) and scales.shape[1:] != (2, 1):
        if interleaved or rows // 2 % FP8_BLOCK:
            raise InputError(f"a block of w13_scale, which is {list(scales.shape)}, covers rows of both gate and up")
    pairs = {name: halves(tensor, 1, interleaved) for name, tensor in w13.items()}
    return [{name: pair[half] for name, pair in pairs.items()} for half in (0, 1)]


def projection(fields: Fields, weight_format: str | None) -> Projection:
    (_, out, stored), scales, whole = fields["weight"].shape, fields["scales"], fields["global_scales"]
    if weight_format in ("int4", "int8") and scales is not None and scales.shape[1] in (1, -(-out // FP8_BLOCK)):
        scales = spread_scales(scales, 1, out).contiguous()
    if weight_format == "fnuz" and scales is not None:
        kinds = (name for name, shape in scale_shapes(out, stored).items() if scales.shape[1:] == shape)
        weight_format = next(kinds, "fp8-tensor").replace("fp8", "fnuz")
    changed: Fields = {"scales": scales, "global_scales": None if whole is None else whole.flatten().float()}
    return Projection(**fields | changed, weight_format=weight_format)
