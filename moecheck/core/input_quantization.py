"""How the inputs of a base matmul are quantized. Adapters get them as they were. docs/formats.md has each rule."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from moecheck.core.errors import InputError
from moecheck.core.lazy import torch

UNQUANTIZED = "none"


class Codes(NamedTuple):
    """A floating-point grid. Integers are one whose values are all subnormal."""

    lowest: float
    largest: float
    least_normal: float
    mantissa_bits: int

    def step(self, values: torch.Tensor) -> torch.Tensor:
        """The distance between the codes around each value."""
        return values.abs().clamp_(min=self.least_normal).log2_().floor_().sub_(self.mantissa_bits).exp2_()

    def nearest(self, values: torch.Tensor) -> torch.Tensor:
        """Ties go to the even code, and values past the ends to those."""
        values = values.clamp(self.lowest, self.largest)
        step = self.step(values)
        return values.div_(step).round_().mul_(step)


# fnuz reaches 240. Engines stop at 224, which is the half of 448.
CODES = {
    "fp8": Codes(-448.0, 448.0, 2.0**-6, 3),
    "fnuz": Codes(-224.0, 224.0, 2.0**-7, 3),
    "int8": Codes(-128.0, 127.0, 128.0, 7),
    "fp4": Codes(-6.0, 6.0, 1.0, 1),
}
# How a scale follows from amax, the largest magnitude among the values that share it.
SCALINGS = {
    "float": "amax over the largest code",
    "ceil": "that, rounded up to a power of two",
    "floor": "the power of two that puts amax into the codes' top octave",
    "even": "the same, once amax is rounded to a code's precision",
    "e4m3": "amax over the largest code, rounded to an FP8 number times the global `scale`",
    "tensor": "as float, with the amax of the whole batch",
    "static": "the given `scale`",
}


@dataclass(frozen=True)
class InputQuantization:
    """Each value is divided by a scale, rounded to a code, and stands for their product."""

    group: int | None = None  # how many of a row's inputs share a scale; None for all
    codes: str = "fp8"
    scaling: str = "float"
    scale: float | None = None  # with static and e4m3 scaling. It multiplies, as a checkpoint's `input_scale` does
    truncates: bool = False  # INT8 codes are rounded towards zero

    def __post_init__(self) -> None:
        if self.group is not None and (type(self.group) is not int or self.group < 1):
            raise InputError(f"group must be None or a positive integer; got {self.group!r:.60}")
        for name, known in (("codes", CODES), ("scaling", SCALINGS)):
            if getattr(self, name) not in tuple(known):
                raise InputError(f"{name} must be one of {', '.join(known)}; got {getattr(self, name)!r:.60}")
        if self.has_given_scale != (self.scale is not None):
            raise InputError("a scale is given with static and e4m3 scaling, and with no other")
        if self.scale is not None and not (isinstance(self.scale, int | float) and 0 < self.scale < math.inf):
            raise InputError(f"scale must be a number above zero; got {self.scale!r:.60}")
        if self.group is not None and self.scaling in ("tensor", "static"):
            raise InputError(f"{self.scaling} scaling has one scale, and so no group")
        if self.truncates and self.codes != "int8":
            raise InputError("only INT8 codes may be truncated")

    @classmethod
    def named(cls, name: str, scale: float | None = None) -> InputQuantization:
        """A rule of `Case.input_quantization`. The static ones and NVFP4 need their `scale`."""
        if not isinstance(name, str) or name not in RULES:
            raise InputError(f"an input quantization is one of {', '.join(RULES)}; got {name!r:.60}")
        return replace(RULES[name], scale=scale)

    @property
    def name(self) -> str:
        """Empty if the rule has none."""
        unscaled = replace(self, scale=self.scale and 1.0)
        return next((name for name, rule in RULES.items() if rule == unscaled), "")

    @property
    def grid(self) -> Codes:
        return CODES[self.codes]

    @property
    def has_given_scale(self) -> bool:
        return self.scaling in ("static", "e4m3")

    @property
    def has_power_of_two_scales(self) -> bool:
        return self.scaling in ("ceil", "floor", "even")

    def size_step(self, parts: int) -> int:
        """What H or I must be a multiple of, to be cut into that many parts. An uncut row may end in a part of 128."""
        return parts * self.group if self.group and (parts > 1 or self.group < 128) else parts

    def amax(self, v: torch.Tensor) -> torch.Tensor:
        """The largest magnitude among those that share a scale with each of `v` [..., in]. It broadcasts to `v`."""
        n = v.shape[-1]
        if self.scaling == "tensor" and v.numel():
            return v.abs().amax()
        if self.group is None or self.group >= n:
            return v.abs().amax(-1, keepdim=True)
        groups = torch.nn.functional.pad(v.abs(), (0, -n % self.group)).unflatten(-1, (-1, self.group))
        return groups.amax(-1).repeat_interleave(self.group, -1)[..., :n]

    def scales(self, amax: torch.Tensor) -> torch.Tensor:
        grid, given = self.grid, self.scale or 1.0
        if self.scaling == "static":
            return torch.full_like(amax, given)
        if self.scaling == "e4m3":
            return CODES["fp8"].nearest(amax / (grid.largest * given)).mul_(given)
        if self.scaling == "ceil":
            return (amax / grid.largest).log2_().ceil_().exp2_()
        if self.scaling in ("floor", "even"):
            carries_at = 2 - 2.0 ** -(grid.mantissa_bits + 1) if self.scaling == "even" else 2
            return (amax * 2 / carries_at).log2_().floor_().sub_(math.floor(math.log2(grid.largest))).exp2_()
        return amax / grid.largest

    def encode(self, v: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """The codes, in the dtype of `v`. Any will do where a scale is zero."""
        scaled = v / scales.clamp(min=torch.finfo(torch.float32).tiny)
        return self.grid.nearest(scaled.trunc_() if self.truncates else scaled)

    def __call__(self, v: torch.Tensor) -> torch.Tensor:
        """What the rows `v` [..., in], of float32 or float64, stand for once quantized."""
        scales = self.scales(self.amax(v))
        return self.encode(v, scales).mul_(scales)


RULES = {
    "fp8-token": InputQuantization(),
    "fp8-group": InputQuantization(128),
    "fp8-group-ue8m0": InputQuantization(128, scaling="ceil"),
    "fp8-tensor": InputQuantization(scaling="tensor"),
    "fp8-static": InputQuantization(scaling="static", scale=1.0),
    "fnuz-token": InputQuantization(codes="fnuz"),
    "fnuz-group": InputQuantization(128, "fnuz"),
    "fnuz-static": InputQuantization(codes="fnuz", scaling="static", scale=1.0),
    "int8-token": InputQuantization(codes="int8"),
    "int8-group": InputQuantization(128, "int8"),
    "int8-group-truncated": InputQuantization(128, "int8", truncates=True),
    "int8-tensor": InputQuantization(codes="int8", scaling="tensor"),
    "int8-static": InputQuantization(codes="int8", scaling="static", scale=1.0),
    "mxfp8": InputQuantization(32, scaling="ceil"),
    "mxfp8-floor": InputQuantization(32, scaling="floor"),
    "mxfp4": InputQuantization(32, "fp4", "even"),
    "mxfp4-floor": InputQuantization(32, "fp4", "floor"),
    "mxfp4-ceil": InputQuantization(32, "fp4", "ceil"),
    "nvfp4": InputQuantization(16, "fp4", "e4m3", scale=1.0),
}
