"""MXFP4 from its definition: 4-bit floats, two a byte, and a power-of-two scale for each 32."""

import functools
import math

import torch
from torch import Tensor


def _element(code: int) -> float:
    """One sign bit, two exponent bits with a bias of 1, and one mantissa bit."""
    sign, exponent, mantissa = code >> 3, (code >> 1) & 3, code & 1
    magnitude = mantissa / 2 if exponent == 0 else (1 + mantissa / 2) * 2 ** (exponent - 1)
    return -magnitude if sign else magnitude


@functools.cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The two elements of each byte, and the value of each scale."""
    elements = [[_element(byte & 15), _element(byte >> 4)] for byte in range(256)]
    scales = [2.0 ** (s - 127) for s in range(255)] + [math.nan]
    return torch.tensor(elements, dtype=torch.float32, device=device), torch.tensor(
        scales, dtype=torch.float64, device=device
    )


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., n/2], low nibble first, and uint8 [..., n/32] to float64 [..., n]."""
    elements, powers = _tables(packed.device)
    blocks = elements.index_select(0, packed.flatten().int()).reshape(*scales.shape, 32)
    return (blocks * powers.take(scales.long())[..., None]).flatten(-2)
