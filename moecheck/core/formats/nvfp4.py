"""NVFP4: 4-bit floats as in MXFP4, an FP8 scale for each 16 inputs, and one more for the expert's whole matrix.

`weight` is uint8 [E, out, in/2], `scales` float8_e4m3fn [E, out, in/16], and `global_scales` float32 [E]. All three
multiply. Gate and up each have their own global scales.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import LOUD_EXPONENT, Fields, Request, WeightFormat, by_group, require_groups
from moecheck.core.formats.mxfp4 import e2m1_values
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection

NVFP4_BLOCK = 16


class Nvfp4(WeightFormat):
    name = family = "nvfp4"
    packing = 2
    has_global_scales = is_decoded_first = True
    odds = 3

    def generate(self, request: Request) -> Fields:
        rows = (request.experts, request.out)
        weight = request.codes.fill((*rows, request.inputs // 2), torch.uint8, lambda words: words >> 24)
        # As bytes: every scale from 14 to 52, so that loud rows come near the largest, 448. Their rms is 30.
        scales = request.scales.fill((*rows, request.inputs // NVFP4_BLOCK), torch.uint8, lambda words: words % 16 + 86)
        scales[:, request.loud] += 8 * LOUD_EXPONENT
        unit = 1.5 * 2.0 ** (request.exponent - 7 - 23)  # the codes have an rms of 2.9
        whole = request.zeros.fill(
            [request.experts], torch.float32, lambda words: ((words >> 9) + 2**22).float() * unit
        )
        scales = scales.view(torch.float8_e4m3fn)
        return {"weight": weight, "scales": scales, "global_scales": whole, "weight_format": self.name}

    def check(self, q: Projection) -> None:
        if q.weight.dtype != torch.uint8 or q.scales is None or q.scales.dtype != torch.float8_e4m3fn:
            raise InputError("NVFP4 needs a uint8 weight and float8_e4m3fn scales")
        require_groups(q, NVFP4_BLOCK)
        if q.global_scales is None or (q.global_scales.dtype, q.global_scales.shape) != (torch.float32, q.shape[:1]):
            raise InputError(f"NVFP4 needs float32 global_scales of shape [{q.shape[0]}]")

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        assert q.global_scales is not None
        blocks = by_group(e2m1_values(q.weight[e]), q) * q.scales[e].float()[..., None]
        return blocks.flatten(-2) * q.global_scales[e][..., None, None]

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1 / 2 + 1 / NVFP4_BLOCK

    def size_step(self, parts: int) -> int:
        return parts * NVFP4_BLOCK

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        assert q.global_scales is not None
        yield "The two nibbles of each NVFP4 byte are swapped.", replace(q, weight=q.weight >> 4 | q.weight << 4)
        first = q.global_scales[:1].expand_as(q.global_scales)
        yield "Every expert is given the global scale of the first.", replace(q, global_scales=first)
        yield from super().misreadings(q)
