"""MXFP4: 4-bit floats, two a byte with the low nibble first, and a power of two for each 32 inputs.

`weight` is uint8 [E, out, in/2], and `scales` uint8 [E, out, in/32]. A scale `s` means 2^(s−127), and 255 is NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import LOUD_EXPONENT, Fields, Request, WeightFormat
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection

MXFP4_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4(WeightFormat):
    name = family = "mxfp4"
    packing = 2
    odds = 3

    def generate(self, request: Request) -> Fields:
        rows = (request.experts, request.out)
        weight = request.codes.fill((*rows, request.inputs // 2), torch.uint8, lambda words: words >> 24)
        # Uniform codes have an rms of 2.9. Scales of 2⁻³, 2⁻² and 2⁻¹ make that 0.96, and differ between blocks.
        scales = request.scales.fill(
            (*rows, request.inputs // MXFP4_BLOCK), torch.uint8, lambda words: words % 3 + (124 + request.exponent)
        )
        scales[:, request.loud] += LOUD_EXPONENT
        return {"weight": weight, "scales": scales}

    def check(self, q: Projection) -> None:
        E, out, n = q.shape
        if q.scales is None or n % MXFP4_BLOCK or {q.weight.dtype, q.scales.dtype} != {torch.uint8}:
            raise InputError(f"MXFP4 needs uint8 weight and scales, in blocks of {MXFP4_BLOCK} inputs")
        if q.scales.shape != (E, out, n // MXFP4_BLOCK):
            raise InputError(f"scales must be {[E, out, n // MXFP4_BLOCK]}; got {list(q.scales.shape)}")

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        return decode_mxfp4(q.weight[e], q.scales[e])

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1 / 2 + 1 / MXFP4_BLOCK

    def size_step(self, parts: int) -> int:
        return parts * MXFP4_BLOCK

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        yield "The two nibbles of each MXFP4 byte are swapped.", replace(q, weight=q.weight >> 4 | q.weight << 4)
        yield from super().misreadings(q)


def e2m1_values(packed: torch.Tensor) -> torch.Tensor:
    """uint8 [..., n/2] to float32 [..., n]."""
    values = _byte_values(packed.device).index_select(0, packed.flatten().int())
    return values.view(*packed.shape[:-1], 2 * packed.shape[-1])


def decode_mxfp4(packed: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """uint8 [..., n/2] and [..., n/32] to float32 [..., n]."""
    values = e2m1_values(packed).view(*scales.shape, MXFP4_BLOCK)
    return (values * scales.view(torch.float8_e8m0fnu).float()[..., None]).flatten(-2)


@functools.cache
def _byte_values(device: torch.device) -> torch.Tensor:
    signed = (*_E2M1, *(-value for value in _E2M1))
    return torch.tensor([(low, high) for high in signed for low in signed], device=device)
