"""The three tests on z = (output − truth)/σ, with limits that follow from one false-alarm rate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

FALSE_ALARM_RATE = 1e-6  # nominal, for one verdict
_RATE = FALSE_ALARM_RATE / 7  # for elements, and for each of three kinds of group and three kinds of fit


@dataclass(frozen=True)
class Scores:
    """One test's statistic over its limit, for each thing tested. Above 1 rejects."""

    test: str
    ratios: Tensor  # [things]
    members: Tensor | None = None  # [things, T] bool; None if thing `t` is token `t`
    labels: tuple[str, ...] = ()


def element_limit(elements: int) -> float:
    """Rounding errors are sub-Gaussian: P(|z| > a) ≤ 2·exp(−a²/2), summed over the elements."""
    return math.sqrt(2 * math.log(2 * max(1, elements) / _RATE))


def group_limits(grams: Tensor, groups: int) -> Tensor:
    """The largest Σz² that correct rounding gives, from the Gram matrices [n, W, W] of the witnesses' z.

    For z of covariance C, Hsu, Kakade and Zhang bound P(Σz² > tr C + 2·√(t·tr C²) + 2·t·‖C‖) by exp(−t).
    A Gram matrix's diagonal estimates tr C, its other entries' mean square tr C², and their top eigenvalue
    ‖C‖·(W − 1). The floor of 2t is the bound for one element that uses its whole budget.
    """
    W, t = grams.shape[-1], math.log(max(1, groups) / _RATE)
    mean = grams.diagonal(dim1=1, dim2=2).mean(1)
    others = grams * (1 - torch.eye(W, dtype=grams.dtype, device=grams.device))
    norm = torch.linalg.matrix_norm(others)
    # (tr G¹⁶)^(1/16) is just above the top eigenvalue, and is three batched products instead of n eigenproblems.
    power = others / norm.clamp(min=1e-30)[:, None, None]
    for _ in range(3):
        power = power @ power
    top = norm * torch.linalg.matrix_norm(power) ** (1 / 8) / (W - 1)
    return (mean + 2 * norm * math.sqrt(t / (W * (W - 1))) + 2 * t * top).double().clamp(min=2 * t)


def fit_limits(projections: Tensor, norms: Tensor, fits: int) -> Tensor:
    """The largest |z·d| that correct rounding gives, from the witnesses' [n, W] and the lengths of d, [n].

    Their rms is an estimate from W samples, so the tail is Student's: P(|T| > a) ≤ (1 + a²/W)^(−W/2).
    The floor keeps a lucky set of witnesses from promising less than half the budget.
    """
    W = projections.shape[-1]
    multiple = math.sqrt(W * ((max(1, fits) / _RATE) ** (2 / W) - 1))
    return multiple * torch.maximum(projections.square().mean(-1).sqrt(), norms / 2).clamp(min=1e-300)


def worst(scores: list[Scores]) -> tuple[float, Scores, int]:
    """The largest ratio, with its test and its place there. One that is NaN counts as a rejection."""
    peaks = [(each.ratios.nan_to_num(1e100).max(0), each) for each in scores if len(each.ratios)]
    (value, index), test = max(peaks, key=lambda peak: float(peak[0].values))
    return float(value), test, int(index)
