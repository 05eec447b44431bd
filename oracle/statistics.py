"""The three tests on z = (output − truth)/σ, with limits that follow from one false-alarm rate."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.chunks import WITNESSES

FALSE_ALARM_RATE = 1e-6  # nominal, for one verdict
_RATE = FALSE_ALARM_RATE / 7  # for elements, and for each of three kinds of group and three kinds of fit
# A witness has about twelve roundings of like size. A kernel that orders its steps otherwise may have three more.
_MODEL_ERROR = 1 / 4
_LEAST_LENGTH = 1e-140  # of a direction. The squares of a shorter one underflow, and its length would come out as zero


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

    For z of covariance C, a Gram matrix's diagonal estimates tr C, and its other entries' mean square tr C².
    Given those and ‖C‖, the heaviest tail is that of n = tr C²/‖C‖² equal eigenvalues, for which Chernoff's bound
    is P(Σz² > tr C + n·‖C‖·x) ≤ exp(−n·(x − ln(1 + x))/2). The floor of 2t is the bound for one element that uses
    its whole budget.
    """
    W, t = grams.shape[-1], math.log(max(1, groups) / _RATE)
    others = grams * (1 - torch.eye(W, dtype=grams.dtype, device=grams.device))
    # Scaled first, since the squares of very small entries underflow.
    largest = others.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(grams.dtype).tiny)
    others /= largest
    norm = torch.linalg.matrix_norm(others)
    share = _top_share(others / norm.clamp(min=1)[:, None, None]).double()
    norm = norm * largest[:, 0, 0]
    goal = 2 * t * share.square()
    x = goal + (2 * goal).sqrt()  # Laurent and Massart's bound; Newton's steps from there stay above the root
    for _ in range(2):
        x = x - (x - x.log1p() - goal) * (1 + x) / x
    excess = norm / math.sqrt(W * (W - 1)) * x / share
    # The two halves of the witnesses apply the routing weight at different places, and so need not round equally
    # often. A kernel is of one kind or the other, not their average.
    mean = grams.diagonal(dim1=1, dim2=2).unflatten(1, (2, -1)).mean(2).amax(1)
    return (mean + torch.maximum(excess, mean * _MODEL_ERROR)).clamp(min=2 * t)


def least_group_limits(means: Tensor, elements: Tensor | int, groups: int) -> Tensor:
    """A lower bound on `group_limits`, from the witnesses' mean Σz² alone.

    The tail is lightest if all the n `elements` are independent and alike. The root of x − ln(1 + x) = g = 2t/n
    lies above √(2g) + g/2.
    """
    t = math.log(max(1, groups) / _RATE)
    goal = 2 * t / torch.as_tensor(elements, device=means.device)
    return (means * (1 + ((2 * goal).sqrt() + goal / 2).clamp(min=_MODEL_ERROR))).clamp(min=2 * t)


def _top_share(others: Tensor) -> Tensor:
    """‖C‖/√(tr C²), from Gram matrices with no diagonal, scaled to a norm of 1.

    Chance alone gives such a matrix eigenvalues up to 2/√W, and moves a true one, θ, to θ + b/(W·θ), where
    b = 1 − θ² is the share of the rest. One below 1/√W does not show, so that is the least returned.
    """
    W = others.shape[-1]
    # (tr G¹⁶)^(1/16) is just above the top eigenvalue, and is three batched products instead of n eigenproblems.
    for _ in range(3):
        others = others @ others
    seen = (torch.linalg.matrix_norm(others) ** (1 / 8)).clamp(min=2 / math.sqrt(W))
    return (seen + (seen.square() - 4 * (1 - seen.square()) / W).clamp(min=0).sqrt()) / 2


def fit_limits(scatter: Tensor, norms: Tensor, fits: int) -> Tensor:
    """The largest |z·d| that correct rounding gives, from the witnesses' rms of it and the lengths of d.

    The floor keeps a lucky set of witnesses from promising less than half the budget.
    """
    return student_limit(fits) * torch.maximum(scatter, norms / 2).clamp(min=_LEAST_LENGTH)


def student_limit(tests: int) -> float:
    """In units of an rms that is an estimate from W samples, so that the tail is Student's.

    By Mills' ratio, for W = 64 and a ≥ 6, P(|T| > a) ≤ (1 + a²/W)^(−W/2) / 5.9.
    """
    return max(6, math.sqrt(WITNESSES * ((max(1, tests) / _RATE / 5.9) ** (2 / WITNESSES) - 1)))


def worst(scores: list[Scores]) -> tuple[float, Scores, int]:
    """The largest ratio, with its test and its place there."""
    value, test = max(((float(each.ratios.max()), each) for each in scores if len(each.ratios)), key=lambda p: p[0])
    return value, test, int(test.ratios.argmax())
