"""Number formats: the activation dtypes, MXFP4 and FP8."""

import functools

import torch
from torch import Tensor

from moecheck.core.case import DTYPES, FP8_BLOCK, MXFP4_BLOCK

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mxfp4_codes(packed: Tensor) -> Tensor:
    """uint8 [..., n/2] to one 4-bit code a byte, [..., n]. The low nibble comes first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def decode_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., n/2] and [..., n/32] to float32 [..., n]. A scale `s` means 2^(s−127), and 255 is NaN."""
    values = _byte_values(packed.device).index_select(0, packed.flatten().int()).view(*scales.shape, MXFP4_BLOCK)
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


@functools.cache
def _byte_values(device: torch.device) -> Tensor:
    signed = (*_E2M1, *(-value for value in _E2M1))
    return torch.tensor([(low, high) for high in signed for low in signed], device=device)


def fp8_scale_shape(weight_format: str, out: int, inputs: int) -> tuple[int, int]:
    """The shape of one expert's scales."""
    blocks = (-(-out // FP8_BLOCK), -(-inputs // FP8_BLOCK))
    return {"fp8-tensor": (1, 1), "fp8-channel": (out, 1), "fp8-block": blocks}[weight_format]


def spread_scales(scales: Tensor, dim: int, size: int) -> Tensor:
    """FP8 scales with one entry for each of the `size` weights along `dim`."""
    if scales.shape[dim] == size:
        return scales
    return scales.repeat_interleave(size if scales.shape[dim] == 1 else FP8_BLOCK, dim).narrow(dim, 0, size)
