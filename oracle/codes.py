"""Which codes a correct kernel may give a quantized input. docs/oracle.md derives the numbers.

The truth has the codes of the exact values. A kernel's values are a little off, so one near a boundary may *flip* to
the next code, and a rounded scale to the next scale. Values here are [pairs, 1, in].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.input_quantization import InputQuantization
from moecheck.oracle.rounding import Contract

# A value d·σ from a boundary flips with probability Φ(−d): at most ½, 0.31 and 0.07 from 0, ½ and 1½ on. These shares
# of the squared step add up to that over the whole range, where the mean of Φ(−d) is 0.8·σ for each boundary.
_SHARES = {0.5: 1 / 3, 1.5: 1 / 12, 3.5: 1 / 32}
# No limit is under √32·σ. So with this share of its square in the variance, one flip that nobody expected still passes.
RARE_FLIP = _SHARES[3.5]
# A flip of x moves the hidden values, whose own flips are followed to 3½σ. With these shares it moves gate and up by 2σ
# each, and so a hidden value by at most √8·σ, which leaves a quarter more for the activation's curve.
_SHARES_OF_X = {0.5: 1 / 4, 3.5: 1 / 4}
# Hidden values flip in turn, in proportion to the move and not to its square. So RARE_FLIP would flip too few of them.
FLIP_OF_X = _SHARES_OF_X[3.5]
# Of a row's norm. With a step Δ, the error of normal values has a correlation of about 2·exp(−2π²σ²/Δ²) with them: 0.3%
# where it is half their size, and all of it soon after. Past that, what a finer scale keeps is signal and not noise.
_MOST_LOST = 1 / 2
_SUBNORMAL_STEP = 2.0**-24  # of float16
_MOST_DOUBT = 1 / 6  # so that a scale stays above zero within any reach

Doubt = Tensor | float  # a relative σ


@dataclass(frozen=True)
class BatchScale(InputQuantization):
    """A scale for the whole batch, worked out once, so that any of its tokens can then be judged alone."""

    doubt: float = 0.0  # its relative σ
    is_bound: bool = False  # a kernel may have any smaller one, since it may see only a part of the batch


def scaling_doubt(contract: Contract, rule: InputQuantization, v: Tensor) -> Doubt:
    """The contract's. A scale that is kept in float16 may be subnormal, where the step is fixed."""
    if contract.format_at("input_scaling") != torch.float16 or rule.has_power_of_two_scales:
        return contract.scaling_doubt
    _, scales = open_scales(rule, v)
    return (_SUBNORMAL_STEP / 12**0.5 / scales).clamp(contract.scaling_doubt, _MOST_DOUBT)


def has_no_scale(contract: Contract, rule: InputQuantization, v: Tensor) -> Tensor | None:
    """Where a dynamic scale in float16 has under 8 of its subnormal steps.

    Rounded down, it then cuts the largest values by over 1/16, which is more than FP8's own rounding.
    """
    if contract.format_at("input_scaling") != torch.float16 or not (
        rule.scaling == "float" or isinstance(rule, BatchScale)
    ):
        return None
    amax = rule.amax(v)
    return (rule.scales(amax) < 8 * _SUBNORMAL_STEP) & (amax > 0)


def scale_doubt(rule: InputQuantization, doubt: Doubt) -> Doubt:
    """Of a scale that no `amax` moves. It is rounded as any other, which shows in every value that saturates."""
    return (rule.doubt if isinstance(rule, BatchScale) else 0.0) + (doubt if rule.scaling == "static" else 0.0)


def least_scale(rule: InputQuantization) -> float:
    """Some kernels raise a smaller scale, each to a floor of its own. This is the highest of those."""
    if rule.scaling == "e4m3":
        return (rule.scale or 1.0) * 2.0**-6
    if rule.codes == "fp4" or (rule.scaling == "static" and not isinstance(rule, BatchScale)):
        return 0.0
    return 1e-10 if rule.codes == "int8" else 1 / (rule.grid.largest * 512)


def open_scales(rule: InputQuantization, v: Tensor) -> tuple[Tensor, Tensor]:
    """Where the rule leaves the scale open, and the largest that it may be. Quantization is plain noise there."""
    scales, least = rule.scales(rule.amax(v)), least_scale(rule)
    return (scales < least) | (isinstance(rule, BatchScale) and rule.is_bound), scales.clamp(min=least)


def largest_change(rule: InputQuantization, v: Tensor, scales: Tensor) -> Tensor:
    """By quantizing with those scales: u·|v|, or half the fixed step among subnormals."""
    grid = rule.grid
    return torch.maximum(v.abs(), scales * grid.least_normal) * 2.0 ** (rule.truncates - grid.mantissa_bits - 1)


def scales_within(rule: InputQuantization, v: Tensor, reach: Tensor, sigmas: float, doubt: Doubt) -> Tensor:
    """[2, pairs, 1, in or 1]: the lowest and the highest, if each value is off by up to `reach`."""
    signs = v.new_tensor([-1, 1])[:, None, None, None]
    amax = rule.amax((v.abs() + signs * reach).clamp_(min=0)) * (1 + signs * sigmas * doubt)
    return rule.scales(amax) * (1 + signs * sigmas * scale_doubt(rule, doubt)).clamp(min=0)


def squared_swing(rule: InputQuantization, v: Tensor, coded: Tensor, reach: Tensor, scales: Tensor) -> Tensor:
    """The most that `coded` changes, for values off by up to `reach` under any of `scales` [n, ...]."""
    ends = torch.stack([v - reach, v + reach])[:, None]
    return (rule.encode(ends, scales) * scales - coded).square_().amax((0, 1))


def flip_variance(
    rule: InputQuantization, v: Tensor, coded: Tensor, variance: Tensor, doubt: Doubt, flips_others: bool = False
) -> Tensor:
    """Of what a kernel makes of `v`, around `coded`. `doubt` is the relative σ of its scale and of its division."""
    sigma = variance.sqrt()
    own = sigma if rule.has_power_of_two_scales else sigma + doubt * v.abs()  # by those, division is exact
    total = torch.zeros_like(v)
    for sigmas, share in (_SHARES_OF_X if flips_others else _SHARES).items():
        scales = scales_within(rule, v, sigmas * sigma, sigmas, doubt)
        total.add_(squared_swing(rule, v, coded, sigmas * own, scales), alpha=share)
    is_open, scales = open_scales(rule, v)
    total = torch.where(is_open, (coded - v).square() + largest_change(rule, v, scales).square() / 3, total)
    if isinstance(rule, BatchScale) and rule.is_bound:
        total.masked_fill_(
            (coded - v).norm(dim=-1, keepdim=True) > _MOST_LOST * v.norm(dim=-1, keepdim=True), torch.inf
        )
    return total
