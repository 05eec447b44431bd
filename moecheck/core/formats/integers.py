"""INT4 and INT8: `(code − zero) · scale`, with a scale and perhaps a zero point for each group of a row's inputs.

`scales` are floats [E, out, groups], and `zeros` has their shape and the dtype of `weight`. For INT8 that is int8
[E, out, in], and a missing zero point is 0. For INT4 it is uint8 [E, out, in/2]: two codes from 0 to 15 a byte, with
the low nibble first. A missing zero point is then 8.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import (
    USUAL_GROUP,
    WHOLE_ROW,
    Fields,
    Request,
    WeightFormat,
    as_plain,
    by_group,
    nibbles,
    require_groups,
)
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection


@dataclass(frozen=True)
class _Integers(WeightFormat):
    group: int = USUAL_GROUP  # these two say what is generated. Given weights show both by their tensors
    has_zeros: bool = False

    has_groups = is_decoded_first = True
    odds = 2

    def in_groups(self, group: int, has_zeros: bool) -> WeightFormat:
        return replace(self, group=group, has_zeros=has_zeros)

    def generate(self, request: Request) -> Fields:
        rows, dtype = (request.experts, request.out), self._dtype
        groups = (*rows, 1 if self.group == WHOLE_ROW else request.inputs // self.group)
        # Uniform codes have an rms of 4.6 in 4 bits, and of 74 in 8.
        weight = request.codes.fill((*rows, request.inputs // self.packing), torch.uint8, lambda words: words >> 24)
        scales = request.factors(groups, -2 if self.packing == 2 else -6).to(request.dtype)
        zeros = None
        if self.has_zeros:  # within a quarter of the codes' range from its middle
            spread = self._half_range
            zeros = request.zeros.fill(groups, dtype, lambda words: words % spread - spread // 2 + self._middle)
            if request.extreme_zeros:
                zeros[:, 1::8], zeros[:, 5::8] = self._middle - self._half_range, self._middle + self._half_range - 1
        return {"weight": weight.view(dtype), "scales": scales, "zeros": zeros, "weight_format": self.name}

    def check(self, q: Projection) -> None:
        if q.weight.dtype != self._dtype or q.scales is None or not q.scales.is_floating_point():
            kind = "a uint8" if self.packing == 2 else "an int8"
            raise InputError(f"{self.name.upper()} needs {kind} weight and floating-point scales")
        require_groups(q)
        if q.zeros is not None and (q.zeros.dtype, q.zeros.shape) != (self._dtype, q.scales.shape):
            raise InputError("zeros must have the dtype of the weight and the shape of the scales, and are not packed")

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        codes = by_group((nibbles(q.weight[e]) if self.packing == 2 else q.weight[e]).float(), q)
        codes -= self._middle if q.zeros is None else q.zeros[e][..., None]
        return codes.mul_(q.scales[e][..., None]).flatten(-2)

    def zero_codes(self, q: Projection) -> torch.Tensor:
        zeros = q.weight.new_full((1, 1, 1), self._middle) if q.zeros is None else q.zeros
        stored = zeros * 0x11 if self.packing == 2 else zeros
        return stored.repeat_interleave(q.weight.shape[2] // stored.shape[2], 2).expand_as(q.weight).clone()

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1 / self.packing + (0.01 if self.group == WHOLE_ROW else (item_bytes + self.has_zeros) / self.group)

    def size_step(self, parts: int) -> int:
        return parts * (self.packing if self.group == WHOLE_ROW else self.group)

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        if q.zeros is not None:
            yield "The zero points are ignored.", replace(q, zeros=None)
            yield "The zero points are one too small, as GPTQ stores them.", replace(q, zeros=q.zeros - 1)
        yield from super().misreadings(q)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.uint8 if self.packing == 2 else torch.int8

    @property
    def _half_range(self) -> int:
        return 8 if self.packing == 2 else 128

    @property
    def _middle(self) -> int:
        return 8 if self.packing == 2 else 0


class Int4(_Integers):
    name = family = "int4"
    packing = 2

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        yield "The two nibbles of each INT4 byte are swapped.", replace(q, weight=q.weight >> 4 | q.weight << 4)
        yield "The INT4 codes are read as two's complement.", replace(q, weight=q.weight ^ 0x88)
        yield from super().misreadings(q)


class Int8(_Integers):
    name = family = "int8"
    holds_exact_probes = True

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        wrapped = replace(q, weight=(q.weight < 0).to(torch.int8), zeros=None).dense(slice(None))
        yield "The INT8 codes are read as unsigned.", as_plain(q, q.dense(slice(None)) + 256 * wrapped)
        yield from super().misreadings(q)
