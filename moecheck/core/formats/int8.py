"""Symmetric INT8 weights: `weight` is int8 [E, out, in], and `scales` float32 [E, out, groups].

Each group is an equal run of a row's inputs. Generated weights have one group.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import LOUD_EXPONENT, Fields, Request, WeightFormat
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection


class Int8(WeightFormat):
    name = family = "int8"
    holds_exact_probes = True
    odds = 2

    def generate(self, request: Request) -> Fields:
        rows = (request.experts, request.out)
        # Uniform from −127 to 127, as symmetric quantization leaves them.
        weight = request.codes.fill((*rows, request.inputs), torch.int8, lambda words: (words >> 8) % 255 - 127)
        scales = request.scales.fill(  # from ½ to 1½ of 2⁻⁶, for codes with an rms of 74
            (*rows, 1), torch.float32, lambda words: ((words >> 9) + 2**22).float() * 2.0 ** (request.exponent - 6 - 23)
        )
        scales[:, request.loud] *= 2**LOUD_EXPONENT
        return {"weight": weight, "scales": scales, "weight_format": self.name}

    def check(self, q: Projection) -> None:
        E, out, n = q.shape
        if q.weight.dtype != torch.int8 or q.scales is None or q.scales.dtype != torch.float32:
            raise InputError("INT8 needs an int8 weight and float32 scales")
        if q.scales.ndim != 3 or q.scales.shape[:2] != (E, out) or not q.scales.shape[2] or n % q.scales.shape[2]:
            raise InputError(
                f"scales must be [{E}, {out}, groups], where groups divides {n}; got {list(q.scales.shape)}"
            )

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        groups = q.weight[e].unflatten(-1, (q.scales.shape[2], q.shape[2] // q.scales.shape[2]))
        return (groups * q.scales[e][..., None]).flatten(-2)

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1.01

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        dense = q.dense(slice(None))
        wrapped = replace(q, weight=(q.weight < 0).to(torch.int8)).dense(slice(None))
        unsigned = replace(q, weight=dense + 256 * wrapped, scales=None, weight_format=None)
        yield "The INT8 codes are read as unsigned.", unsigned
        yield from super().misreadings(q)
