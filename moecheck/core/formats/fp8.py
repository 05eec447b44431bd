"""FP8 weights (e4m3), with a float32 scale for each tensor, each output channel, or each block of 128 × 128.

`weight` is [E, out, in], and `scales` [E, 1, 1], [E, out, 1] or [E, ⌈out/128⌉, ⌈in/128⌉]. In `fp8-block-ue8m0` the
scales are powers of two. The `fnuz` formats have the e4m3 of AMD's MI300, whose exponent bias is one more.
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

FP8_BLOCK = 128
FP8_MAX = 448.0
FP8_FORMATS = ("fp8-tensor", "fp8-channel", "fp8-block")
FNUZ_FORMATS = ("fnuz-tensor", "fnuz-channel", "fnuz-block")
UE8M0_FORMAT = "fp8-block-ue8m0"


class Fp8(WeightFormat):
    family = "fp8"
    holds_exact_probes = True
    codes = "float8_e4m3fn"

    def __init__(self, name: str) -> None:
        self.name, self._scaled_as = name, f"fp8-{name.split('-')[1]}"

    def generate(self, request: Request) -> Fields:
        dtype = getattr(torch, self.codes)
        weight = request.codes.bell(request.experts, request.out, request.inputs, std=16.0, dtype=dtype)
        loud = weight[:, request.loud].float() * 2**LOUD_EXPONENT
        weight[:, request.loud] = loud.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
        scales = request.scales.fill(  # from ½ to 1½ of what gives unit scale
            (request.experts, *scale_shapes(request.out, request.inputs)[self._scaled_as]),
            torch.float32,
            lambda words: ((words >> 9) + 2**22).float() * 2.0 ** (request.exponent - 4 - 23),
        )
        if self.name == UE8M0_FORMAT:  # ½, 1 or 2 of it
            bits = scales.view(torch.int32) >> 2
            scales = ((bits % 3 + (122 + request.exponent)) << 23).view(torch.float32)
        return {"weight": weight, "scales": scales, "weight_format": None if self.name in FP8_FORMATS else self.name}

    def check(self, q: Projection) -> None:
        E, out, n = q.shape
        shapes = [(E, *shape) for shape in scale_shapes(out, n).values()]
        if q.weight.dtype != getattr(torch, self.codes):
            raise InputError(f"{self.name} weights must be {self.codes}; got {q.weight.dtype}")
        if q.scales is None or q.scales.dtype != torch.float32 or q.scales.shape not in shapes:
            raise InputError(f"FP8 weights need float32 scales of shape {' or '.join(map(str, shapes))}")

    def decode(self, q: Projection, e: int | slice | torch.Tensor) -> torch.Tensor:
        assert q.scales is not None
        _, out, n = q.shape
        return q.weight[e].float() * spread_scales(spread_scales(q.scales[e], -2, out), -1, n)

    def bytes_per_weight(self, item_bytes: int) -> float:
        return 1.01

    def size_step(self, parts: int) -> int:
        return parts * FP8_BLOCK if self._scaled_as == "fp8-block" and parts > 1 else parts


class Fnuz(Fp8):
    family = "fnuz"
    codes = "float8_e4m3fnuz"

    def misreadings(self, q: Projection) -> Iterator[tuple[str, Projection]]:
        assert q.scales is not None
        yield "The fnuz bytes are read as e4m3fn, which doubles them.", replace(q, scales=2 * q.scales)
        yield from super().misreadings(q)


def scale_shapes(out: int, inputs: int) -> dict[str, tuple[int, int]]:
    """Of one expert's scales, in each of the three formats."""
    blocks = (-(-out // FP8_BLOCK), -(-inputs // FP8_BLOCK))
    return dict(zip(FP8_FORMATS, ((1, 1), (out, 1), blocks), strict=True))


def spread_scales(scales: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Scales with one entry for each of the `size` weights along `dim`."""
    if scales.shape[dim] == size:
        return scales
    return scales.repeat_interleave(size if scales.shape[dim] == 1 else FP8_BLOCK, dim).narrow(dim, 0, size)
