"""Number formats: the activation dtypes and MXFP4."""

import torch
from torch import Tensor

from moecheck.core.case import DTYPES, MXFP4_BLOCK

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def mxfp4_codes(packed: Tensor) -> Tensor:
    """uint8 [..., n/2] to one 4-bit code a byte, [..., n]. The low nibble comes first."""
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def decode_mxfp4(packed: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., n/2] and [..., n/32] to float32 [..., n]. A scale `s` means 2^(s−127), and 255 is NaN."""
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=packed.device)
    values = table[mxfp4_codes(packed).int()].unflatten(-1, (-1, MXFP4_BLOCK))
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)
