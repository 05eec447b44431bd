"""The limits of the tests on some rows of one gradient, learned from the witnesses' errors."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.oracle import statistics
from moecheck.oracle.limits import standardized

# The witnesses' values lie anywhere between two powers of two, where a rounding has 0.735 of its largest rms. All of a
# kernel's may lie just above one.
_WORST_MANTISSA = 1 / 0.735
_UNDERFLOW = 2.0**-100  # float32 loses values under 2⁻¹²⁶, and later factors make such a loss larger
_GRADIENTS = 16  # at most, which share the false-alarm rate


class Ratios(NamedTuple):
    """Statistics over their limits. Above 1 rejects."""

    rows: Tensor  # [n]: the worst of each row's own tests
    pooled: float  # of all rows together
    z: Tensor  # [n, width]


@dataclass(frozen=True, eq=False)
class Limits:
    numbers: Tensor  # [n]
    truth: Tensor  # [n, width]
    sigma: Tensor
    element: float
    squares: Tensor  # [n + 1]: of each row's Σz², and of them all
    fits: Tensor  # [n + 1]: of z along the gradient itself

    @classmethod
    def of(cls, numbers: Tensor, truth: Tensor, witnessed: Tensor, least_sigma: Tensor, all_rows: int) -> "Limits":
        """`witnessed` [copies, n, width] is overwritten. `all_rows` counts those that were not chosen too."""
        least_sigma, kind = least_sigma.clamp(min=_UNDERFLOW), witnessed.dtype
        errors = witnessed.sub_(truth.to(kind))
        # In units of the largest, since the squares of small errors would underflow float32.
        unit = torch.maximum(errors.amax(0), -errors.amin(0)).clamp_(min=_UNDERFLOW)
        squares = torch.zeros_like(unit)
        for copy in errors.div_(unit):
            squares.addcmul_(copy, copy)
        unit = unit.double() * _WORST_MANTISSA
        sigma = torch.maximum(unit * (squares / len(errors)).sqrt(), least_sigma)
        z = errors.mul_((unit / sigma).to(kind)).nan_to_num_(0, 0, 0).transpose(0, 1)
        along, tests = truth / sigma, _GRADIENTS * (all_rows + 1)
        scatter = _with_total((z @ along.to(kind)[:, :, None])[:, :, 0].double()).square().mean(1).sqrt()
        return cls(
            numbers=numbers,
            truth=truth,
            sigma=sigma,
            element=statistics.student_limit(tests * truth.shape[1]),
            squares=statistics.group_limits(_with_total((z @ z.mT).double()), tests),
            fits=statistics.fit_limits(scatter, _with_total(along.square().sum(1)).sqrt(), tests),
        )

    @property
    def is_finite(self) -> bool:
        """Not if a correct kernel may overflow."""
        return all(bool(each.isfinite().all()) for each in (self.sigma, self.squares, self.fits))

    def ratios(self, values: Tensor) -> Ratios:
        z = standardized(values, self.truth, self.sigma)
        squares = (_with_total(z.square().sum(1)) / self.squares).sqrt()
        fits = _with_total((z * self.truth / self.sigma).sum(1)).abs() / self.fits
        worst = torch.maximum(squares, fits).nan_to_num(1e100, 1e100)
        return Ratios(torch.maximum(worst[:-1], z.abs().amax(1) / self.element), float(worst[-1]), z)

    def used(self, values: Tensor) -> float:
        found = self.ratios(values)
        return max(found.pooled, float(found.rows.max()))


def _with_total(by_row: Tensor) -> Tensor:
    return torch.cat([by_row, by_row.sum(0, keepdim=True)])
