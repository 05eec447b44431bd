"""How large each permitted error is. docs/oracle.md derives these at more length."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.precision import Precision

U32 = 2.0**-24
# A GPU's fast exponential, division and erf are each good to about two units in the last place of float32.
FUNCTION_ERROR = 4 * U32
# PTX promises `tanh.approx` to the first relative error. On an H100 it keeps to 1.0e-5, which is within the second.
# Near ±1 it is taken to err by its distance from there, and by the second: else a few loud gates would hide all others.
APPROXIMATE_TANH_ERROR, MEASURED_TANH_ERROR = 2.0**-11, 2.0**-16


@dataclass(frozen=True)
class Contract:
    """A `Precision`, for activations of one dtype."""

    precision: Precision
    dtype: torch.dtype
    shrink_parts: int = 1  # the ranks that each shrink a slice of I for a fully sharded down adapter, and add up

    def declares(self, place: str) -> bool:
        return place in self.precision.rounds

    def format_at(self, place: str) -> torch.dtype:
        if place in self.precision.rounds:
            return TORCH_DTYPES.get(self.precision.intermediates or "", self.dtype)
        return self.dtype if place == "output" else torch.float32

    @property
    def allows_tanh_sigmoid(self) -> bool:
        return self.declares("tanh_sigmoid") or self.declares("approximate_tanh")

    def variance(self, place: str, squared: Tensor) -> Tensor:
        """The most that rounding adds at `place`, for values whose squares are given.

        The error is uniform within half a step either way. Half a step is at most u·|v|, which gives
        (u·v)²/3; among subnormals the step is fixed. GPUs may flush all but float16's to zero.
        """
        info = torch.finfo(to := self.format_at(place))
        smallest = info.tiny * (info.eps / 2 if to == torch.float16 else 1)
        return (squared * (info.eps**2 / 12)).clamp_(min=smallest**2 / 3)

    @property
    def scaling_doubt(self) -> float:
        """The relative σ of a quantized input's scale, and of the quotient by it.

        In float32, x/s, x·(1/s) and x·(448/amax) differ in their last two bits, which decides every exact tie.
        """
        return max(4 * U32, torch.finfo(self.format_at("input_scaling")).eps / 12**0.5)

    def drift(self, terms: int, fp8_inputs: InputQuantization | None) -> float:
        """The relative bias that summing `terms` products may have, as a standard deviation.

        Tensor cores cut each product to 25 bits of the running sum, losing 2⁻²⁶ of it on average, and the
        running sum averages half the total. TF32 cuts both operands to 11 bits, losing 2⁻¹¹ of each. A
        matmul on FP8 inputs keeps 13 bits, not 25, for as long as its sum stays on the tensor cores.
        """
        span = self.precision.fp8_span_in_groups if fp8_inputs and fp8_inputs.group else self.precision.fp8_span
        fp8 = min(terms, span) * 2.0**-15 if fp8_inputs else 0
        return terms * 2.0**-27 + fp8 + (2.0**-10 if self._tf32 else 0)

    def scatter(self, terms: int) -> float:
        """The variance of such a sum's remaining error, as a share of the sum of its squared products, S.

        Partial sum j has a mean square of S·j/K, so K float32 roundings add u²/3 · S·K/2. A truncating
        accumulator loses u of a partial sum, about √S/2, every 16 products, and the sign seldom changes.
        TF32's cut is uniform over up to 2⁻¹⁰ of each of two operands.
        """
        return U32**2 * terms / 6 + (terms * 2.0**-29) ** 2 + (2 * 2.0**-20 / 12 if self._tf32 else 0)

    def carried(self, terms: int) -> tuple[float, float]:
        """The drift and the scatter, as above, of a value that the accumulator holds while `terms` products are added.

        A kernel may start from the bias, and add an adapter's products to the finished base. That value is then in
        every partial sum whole, where the sum itself is in them by half on average.
        """
        return terms * 2.0**-26, U32**2 * terms / 3

    def slices(self, terms: int) -> int:
        """The most slices of K whose sums may be kept in 16 bits. docs/oracle.md has cuBLAS's, which lie within this.

        A slice has at least 64 products. More than about √K of them would take longer to add up than to compute.
        """
        if self.format_at("split_k") == torch.float32:
            return 1
        return max(1, min(math.ceil(terms / 64), math.ceil(math.sqrt(terms) / 3)))

    def split_variance(self, total: Tensor, squares: Tensor, columns: Tensor | int) -> Tensor:
        """The most that split-K adds to one sum [..., N] for each rounding of `split_roundings`.

        Partial sums do not shrink where the total cancels: their mean square is that of `squares`. Few distinct
        `columns` do not average that out, and a single one may hold 17 times as much, a little over 4σ. A total beyond
        3σ comes from terms of one sign, whose running sums j/S of it have 2/3 of its square for each such rounding.
        """
        one_signed = (total.square() - 9 * squares).clamp_(min=0)
        return self.variance("split_k", torch.add(squares * (1 + 16 / columns), one_signed, alpha=2 / 3))

    def split_roundings(self, terms: int) -> float:
        """Each of S slices holds 1/S of the squares, and running sum j holds j/S. The last sum is the product."""
        S = self.slices(terms)
        return (S + 1) / 2 - 1 / S

    @property
    def _tf32(self) -> bool:
        return self.precision.tf32 and self.dtype == torch.float32
