"""Weights that are stored as the floats that they are."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moecheck.core.errors import InputError
from moecheck.core.formats.base import LOUD_EXPONENT, Fields, Request, WeightFormat
from moecheck.core.lazy import torch

if TYPE_CHECKING:
    from moecheck.core.problem import Projection


class Plain(WeightFormat):
    name = family = "plain"
    is_quantized = False
    holds_exact_probes = True
    odds = 9

    def generate(self, request: Request) -> Fields:
        std = 2.0**request.exponent
        weight = request.codes.bell(request.experts, request.out, request.inputs, std=std, dtype=request.dtype)
        weight[:, request.loud] *= 2**LOUD_EXPONENT
        return {"weight": weight}

    def check(self, q: Projection) -> None:
        if not q.weight.is_floating_point():
            raise InputError(f"a weight of {q.weight.dtype} needs scales")
        if q.scales is not None:
            raise InputError("plain weights take no scales")

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        return q.weight[e].to(torch.float32, copy=True)

    def bytes_per_weight(self, item_bytes: int) -> float:
        return item_bytes
