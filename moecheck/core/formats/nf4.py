"""NF4, as QLoRA has it: 4-bit indices into a table of normal quantiles, with a scale for each 64 inputs.

`weight` is uint8 [E, out, in/2] with the *high* nibble first, and `scales` float32 [E, out, in/64]: the `absmax` of
bitsandbytes, after any nested quantization of it is undone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import Fields, Request, WeightFormat, by_group, nibbles, require_groups
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection

NF4_BLOCK = 64
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


class Nf4(WeightFormat):
    name = family = "nf4"
    packing = 2
    is_decoded_first = True

    def generate(self, request: Request) -> Fields:
        rows = (request.experts, request.out)
        weight = request.codes.fill((*rows, request.inputs // 2), torch.uint8, lambda words: words >> 24)
        scales = request.factors((*rows, request.inputs // NF4_BLOCK), 1)  # the table has an rms of 0.51
        return {"weight": weight, "scales": scales, "weight_format": self.name}

    def check(self, q: Projection) -> None:
        if q.weight.dtype != torch.uint8 or q.scales is None or q.scales.dtype != torch.float32:
            raise InputError("NF4 needs a uint8 weight and float32 scales")
        require_groups(q)

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        values = q.scales.new_tensor(NF4_VALUES)[nibbles(q.weight[e] >> 4 | q.weight[e] << 4).int()]
        return by_group(values, q).mul_(q.scales[e][..., None]).flatten(-2)

    def zero_codes(self, q: Projection) -> torch.Tensor:
        return torch.full_like(q.weight, 0x11 * NF4_VALUES.index(0))

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1 / 2 + 4 / NF4_BLOCK

    def size_step(self, parts: int) -> int:
        return parts * NF4_BLOCK

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        yield "The low nibble of each NF4 byte is read first.", replace(q, weight=q.weight >> 4 | q.weight << 4)
        yield from super().misreadings(q)
