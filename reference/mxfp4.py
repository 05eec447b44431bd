"""MXFP4 from its definition: 4-bit floats, two a byte, and a power-of-two scale for each 32."""

import math

import torch
from torch import Tensor


def _element(code: int) -> float:
    """One sign bit, two exponent bits with a bias of 1, and one mantissa bit."""
    sign, exponent, mantissa = code >> 3, (code >> 1) & 3, code & 1
    magnitude = mantissa / 2 if exponent == 0 else (1 + mantissa / 2) * 2 ** (exponent - 1)
    return -magnitude if sign else magnitude


_BYTES = torch.tensor([[_element(byte & 15), _element(byte >> 4)] for byte in range(256)], dtype=torch.float64)
_SCALES = torch.tensor([2.0 ** (s - 127) for s in range(255)] + [math.nan], dtype=torch.float64)


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., n/2], low nibble first, and uint8 [..., n/32] to float64 [..., n]."""
    blocks = _BYTES.to(packed.device).index_select(0, packed.flatten().int()).reshape(*scales.shape, 32)
    return (blocks * _SCALES.to(scales.device)[scales.int()][..., None]).flatten(-2)
