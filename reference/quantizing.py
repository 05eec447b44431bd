"""Quantized inputs from their definitions. Scales and codes are worked out in float32, as kernels do it."""

import torch
from torch import Tensor

from moecheck.core.input_quantization import InputQuantization

_LARGEST = {"fp8": 448.0, "fnuz": 224.0, "int8": 127.0, "fp4": 6.0}
_TOP_OCTAVE = {"fp8": 8, "fnuz": 7, "int8": 6, "fp4": 2}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def quantized(rule: InputQuantization | None, v: Tensor) -> Tensor:
    """What the rows `v` [..., in] stand for after the rule, in float64. Per tensor, they are the whole batch."""
    if rule is None or not v.numel():
        return v.double()
    n, size = v.shape[-1], rule.group or v.shape[-1]
    groups = torch.nn.functional.pad(v.float(), (0, -n % size)).unflatten(-1, (-1, size))
    amax = groups.abs().amax() if rule.scaling == "tensor" else groups.abs().amax(-1, keepdim=True)
    scale = _scale(rule, amax)
    codes = _codes(rule, torch.where(scale == 0, 0, groups / scale))
    return (codes.double() * scale.double()).flatten(-2)[..., :n]


def _scale(rule: InputQuantization, amax: Tensor) -> Tensor:
    filling = amax / _LARGEST[rule.codes]
    if rule.scaling in ("float", "tensor"):
        return filling
    if rule.scale is not None and rule.scaling == "static":
        return torch.full_like(amax, rule.scale)
    if rule.scale is not None:
        return (filling / rule.scale).clamp(max=448).to(torch.float8_e4m3fn).float() * rule.scale
    fraction, exponent = torch.frexp(filling if rule.scaling == "ceil" else amax)  # the fraction is in [½, 1)
    if rule.scaling == "ceil":
        return torch.exp2(exponent - (fraction == 0.5).float())
    rounds_up = fraction >= 1 - 2.0 ** -(rule.grid.mantissa_bits + 2) if rule.scaling == "even" else fraction >= 1
    return torch.exp2(exponent - 1 + rounds_up.float() - _TOP_OCTAVE[rule.codes])


def _codes(rule: InputQuantization, scaled: Tensor) -> Tensor:
    if rule.codes == "int8":
        return (scaled.trunc() if rule.truncates else scaled.round()).clamp(-128, 127)
    scaled = scaled.clamp(-_LARGEST[rule.codes], _LARGEST[rule.codes])
    if rule.codes != "fp4":
        return scaled.to(torch.float8_e4m3fn if rule.codes == "fp8" else torch.float8_e4m3fnuz)
    values = scaled.new_tensor(_E2M1)
    below, above = (torch.bucketize(scaled.abs(), (values[1:] + values[:-1]) / 2, right=side) for side in (False, True))
    nearest = values[torch.where(below % 2 == 0, below, above)]  # the two differ at a tie, which goes to the even code
    return torch.where(scaled.isnan(), scaled, nearest.copysign(scaled))
