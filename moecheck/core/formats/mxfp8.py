"""MXFP8: FP8 weights (e4m3), with a power of two for each 32 inputs.

`weight` is float8_e4m3fn [E, out, in], and `scales` uint8 [E, out, in/32], which mean what they do in MXFP4.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import LOUD_EXPONENT, Fields, Request, WeightFormat, by_group, require_groups
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection

MXFP8_BLOCK = 32


class Mxfp8(WeightFormat):
    name = family = "mxfp8"

    def generate(self, request: Request) -> Fields:
        rows = (request.experts, request.out)
        weight = request.codes.bell(*rows, request.inputs, std=128.0, dtype=torch.float8_e4m3fn)
        scales = request.scales.fill(  # 2⁻⁸, 2⁻⁷ and 2⁻⁶
            (*rows, request.inputs // MXFP8_BLOCK), torch.uint8, lambda words: words % 3 + (119 + request.exponent)
        )
        scales[:, request.loud] += LOUD_EXPONENT
        return {"weight": weight, "scales": scales, "weight_format": self.name}

    def check(self, q: Projection) -> None:
        if q.weight.dtype != torch.float8_e4m3fn or q.scales is None or q.scales.dtype != torch.uint8:
            raise InputError("MXFP8 needs a float8_e4m3fn weight and uint8 scales")
        require_groups(q, MXFP8_BLOCK)

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        powers = q.scales[e].view(torch.float8_e8m0fnu).float()
        return (by_group(q.weight[e].float(), q) * powers[..., None]).flatten(-2)

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1 + 1 / MXFP8_BLOCK

    def size_step(self, parts: int) -> int:
        return parts * MXFP8_BLOCK
