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
    pairs = [[_element(byte & 15), _element(byte >> 4)] for byte in range(256)]
    scales = [2.0 ** (s - 127) for s in range(255)] + [math.nan]
    return torch.tensor(pairs, dtype=torch.float32, device=device), torch.tensor(
        scales, dtype=torch.float64, device=device
    )


def elements(packed: Tensor) -> Tensor:
    """uint8 [..., n/2], low nibble first, to float32 [..., n]."""
    pairs = _tables(packed.device)[0].index_select(0, packed.flatten().int())
    return pairs.reshape(*packed.shape[:-1], 2 * packed.shape[-1])


def powers(scales: Tensor) -> Tensor:
    """uint8 to float64."""
    return _tables(scales.device)[1].take(scales.long())


def dequantize(packed: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., n/2], low nibble first, and uint8 [..., n/32] to float64 [..., n]."""
    return (elements(packed).reshape(*scales.shape, 32) * powers(scales)[..., None]).flatten(-2)
