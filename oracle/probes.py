"""Recognising an exact probe: a problem on which no correct kernel rounds, so that no budget is needed."""

import torch
from torch import Tensor

from moecheck.core.problem import Problem
from moecheck.oracle.copies import Arithmetic, expert_terms
from moecheck.oracle.pairs import Pairs

_BITS = 8  # of bfloat16, the coarsest format that a sum is kept in
# A probe's outputs are multiples of 2⁻⁸ of their row's largest sum. Scaling to FP8 and back is inexact in float32,
# by 2⁻²³, so they are compared on a grid halfway between the two.
PROBE_GRID = 2.0**-16
_OPEN_GATE = 24  # from here on a sigmoid or erf is 1 in float32


def probe_steps(p: Problem) -> Tensor | None:
    """[T, 1]: how close to the truth each row must be, if `p` is an exact probe. Else None."""
    plain_formula = not p.rank and all(q.bias is None for q in p.projections.values())
    plain_formula &= p.activation.name in ("silu", "gelu") and p.shared is None and not p.weight_on_input
    if not plain_formula or not p.x.numel() or not _one_product(p.x):
        return None
    watch = _Watch()
    terms = expert_terms(p, Pairs.of(p), watch)[:, :, 0]
    # Multiples of one step whose sizes add up to at most 2⁸ steps give exact sums in any order.
    bound = terms.abs().sum(1).amax(1, keepdim=True)
    in_steps = terms / torch.exp2(bound.clamp(min=1e-30).log2().ceil() - _BITS)[:, None]
    if watch.exact and bool(((in_steps - in_steps.round()).abs() < 1e-9).all()) and bound.max() < 2**15:
        return bound * PROBE_GRID
    return None


def _one_product(v: Tensor) -> bool:
    """With one value a row, a matmul has nothing to sum, and scaling to FP8 makes that value exactly 448."""
    return bool(((v != 0).sum(-1) <= 1).all())


class _Watch(Arithmetic):
    def __init__(self) -> None:
        super().__init__(1, torch.float64)
        self.exact = True

    def round(self, place: str, value: Tensor, grid: str) -> Tensor:
        if grid == "gate":
            self.exact &= bool(((value == 0) | (value >= _OPEN_GATE)).all())
        if place == "hidden":
            self.exact &= _one_product(value)
        if place != "activation":
            self._must_fit(value)
        return value

    def multiply(self, v: Tensor, w: Tensor, place: str | None) -> Tensor:
        self._must_fit(w)
        return v @ w.T

    def _must_fit(self, value: Tensor) -> None:
        """Few enough bits that the product of two such values is exact too, in both 16-bit formats."""
        fraction, exponent = torch.frexp(value)
        whole = (fraction * 16 - (fraction * 16).round()).abs() < 1e-9
        self.exact &= bool((whole & (exponent.abs() < 14)).all())
