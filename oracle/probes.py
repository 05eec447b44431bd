"""Recognising an exact probe: a problem on which no correct kernel rounds, so that no budget is needed."""

import torch
from torch import Tensor

from moecheck.oracle.formula import Arithmetic, Site, expert_terms
from moecheck.oracle.matmuls import Matmul
from moecheck.oracle.subject import Subject

_BITS = 8  # of bfloat16, the coarsest format that a sum is kept in
# A probe's outputs are multiples of 2⁻⁸ of their row's largest sum. Scaling to FP8 and back is inexact in float32,
# by 2⁻²³, so they are compared on a grid halfway between the two.
PROBE_GRID = 2.0**-16
_OPEN_GATE = 24  # from here on a sigmoid or erf is 1 in float32


def probe_steps(s: Subject) -> Tensor | None:
    """[T, 1]: how close to the truth each row must be, if `s` is an exact probe. Else None."""
    if len(s.projections) < 3 or not s.activation or not s.activation.formula.holds_exact_probes:
        return None
    has_more = s.rank or s.shared or s.weighted == "input" or any(q.bias is not None for q in s.projections.values())
    if has_more or s.follows_quantization or not s.x.numel() or not _one_product(s.x):
        return None
    watch = _Watch()
    terms = expert_terms(s, watch)[:, :, 0]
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
    exact = True

    def round(self, site: Site, value: Tensor) -> Tensor:
        if site.grid == "gate":
            self.exact &= bool(((value == 0) | (value >= _OPEN_GATE)).all())
        if site.place == "hidden":
            self.exact &= _one_product(value)
        return self._fitting(value)

    def multiply(self, matmul: Matmul, v: Tensor, start: Tensor | None = None, part: int = 0) -> Tensor:
        return matmul((v, lambda rows, matrices: torch.bmm(rows, self._fitting(matrices))))[0]

    def _fitting(self, value: Tensor) -> Tensor:
        """Few enough bits that the product of two such values is exact too, in both 16-bit formats."""
        fraction, exponent = torch.frexp(value)
        whole = (fraction * 16 - (fraction * 16).round()).abs() < 1e-9
        self.exact &= bool((whole & (exponent.abs() < 14)).all())
        return value
