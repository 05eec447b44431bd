"""Correct kernels that quantize their inputs by the same rule in different arithmetic, as engines do."""

import torch
from torch import Tensor

from moecheck.core.input_quantization import InputQuantization
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.fuzz.faults.full_model import Full, FullStepwise
from moecheck.fuzz.faults.model import Batch, Model


class ByReciprocals(Full):
    """Multiplies by 1/448 and by 1/scale, and rounds halves of INT8 away from zero. It rounds as little as it can."""

    rounds = frozenset({"shrink", "hidden"})

    def input_scales(self, rule: InputQuantization, v: Tensor) -> Tensor:
        if rule.scaling in ("float", "tensor"):
            return rule.amax(v).clamp(min=1e-10) * (1 / rule.grid.largest)
        return super().input_scales(rule, v)

    def encode(self, rule: InputQuantization, v: Tensor, scales: Tensor) -> Tensor:
        scaled = v * (1 / scales.clamp(min=1e-30))
        if rule.codes == "int8" and not rule.truncates:
            scaled = (scaled.abs().double() + 0.5).floor().copysign(scaled).float()
        return super().encode(rule, scaled, torch.ones_like(scales))


class WithFloors(FullStepwise):
    """Keeps FP8 scales from 1/(448·512) up, as vLLM does, and those of NVFP4 normal, as torchao does."""

    def input_scales(self, rule: InputQuantization, v: Tensor) -> Tensor:
        if rule.scale is not None and rule.scaling == "e4m3":
            return super().input_scales(rule, v).clamp(min=rule.scale * 2.0**-6)
        return rule.scales(rule.amax(v).clamp(min=1 / 512 if rule.codes in ("fp8", "fnuz") else 0))


class InTheDtypeOfX(FullStepwise):
    """As a library that only imitates quantization: the scale and the quotient are of that dtype too."""

    rounds = FullStepwise.rounds | {"input_scaling"}
    precision = Precision({*USUAL_PLACES, "input_scaling"})

    def input_scales(self, rule: InputQuantization, v: Tensor) -> Tensor:
        scales = super().input_scales(rule, v)
        return scales if rule.has_power_of_two_scales else self.round("input_scaling", scales)

    def encode(self, rule: InputQuantization, v: Tensor, scales: Tensor) -> Tensor:
        return rule.encode(self.round("input_scaling", v / scales.clamp(min=1e-30)), torch.ones_like(scales))


class OnLocalRows(Full):
    """Takes a scale for the whole batch over the rows that its own experts get."""

    rounds = Model.rounds | {"decoded"}

    def counted(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        return super().counted(name, v, batch).masked_fill(batch.expert[:, None] < 0, 0)


QUANTIZERS: dict[str, type[Model]] = {
    "by-reciprocals": ByReciprocals,
    "with-floors": WithFloors,
    "in-the-dtype-of-x": InTheDtypeOfX,
    "on-local-rows": OnLocalRows,
}
