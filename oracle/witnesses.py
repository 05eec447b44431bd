"""Witnesses: copies of the layer that really round, each onto a grid of its own.

The budget takes errors as independent, and they are not: equal values round alike, sums of one sign drift, and
one loud channel can carry a row. `round(v·c)/c` keeps all that, while `c` makes each copy a fresh draw.
"""

import functools
import math
import zlib

import numpy as np
import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.chunks import WITNESSES
from moecheck.core.formats import FP8
from moecheck.core.problem import Projection
from moecheck.oracle.copies import Arithmetic, expert_terms, summed
from moecheck.oracle.pairs import Pairs
from moecheck.oracle.pieces import Subject
from moecheck.oracle.rounding import (
    APPROXIMATE_TANH_ERROR,
    FUNCTION_ERROR,
    MEASURED_TANH_ERROR,
    U32,
    Contract,
    fp8_input_scales,
)

_NOISE_TABLE = 2**21 - 9  # a prime, so that no row length repeats it in step
# `Contract.variance` is for a value just above a power of two. Over an octave, the mean is 3/(8·ln 2) of that.
_MEAN_OVER_AN_OCTAVE = 0.54


def witness_outputs(p: Subject, contract: Contract) -> Tensor:
    """[T, WITNESSES, H]: outputs of as many correct kernels."""
    how = _Rounding(contract, p.x.device)
    return summed(expert_terms(p, Pairs.of(p), how), how)


def added_outputs(total: Tensor | None, outputs: Tensor, contract: Contract) -> Tensor:
    """A new tensor with the witnesses' outputs on one more rank added, as ranks add theirs."""
    if total is None:
        return outputs.clone()
    return _Rounding(contract, outputs.device).round("output", total + outputs, "down")


def routing_weight_errors(p: Subject, contract: Contract) -> tuple[Tensor, Tensor]:
    """The relative error of each routing weight: in the witnesses, [T, k, WITNESSES], and on the true grid, [T, k]."""
    how, exact = _Rounding(contract, p.x.device), p.topk_weights.double()
    drawn = how.round("routing_weight", exact.to(how.dtype)[:, :, None, None], "weight")[..., 0]
    nearest = exact.to(contract.format_at("routing_weight"))
    return (drawn / exact[:, :, None] - 1).nan_to_num(0, 0, 0), (nearest / exact - 1).nan_to_num(0, 0, 0)


class _Rounding(Arithmetic):
    def __init__(self, contract: Contract, device: torch.device) -> None:
        # float32 is twice as fast on a CPU, and 2¹³ times finer than a 16-bit output. A GPU might make it TF32.
        coarse = contract.dtype != torch.float32 and device.type == "cpu" and not _cpu_matmul_is_reduced()
        super().__init__(WITNESSES, torch.float32 if coarse else torch.float64)
        self.contract, self.device = contract, device
        self.merges_adapters, self.shrink_parts = contract.declares("merged_weight"), contract.shrink_parts

    def round(self, place: str, value: Tensor, grid: str) -> Tensor:
        to, phase = self.contract.format_at(place), _phases(grid, self.dtype, self.device)
        if place not in ("activation", "tanh_sigmoid") or to == self.dtype:
            return self._round(to, value, phase)
        # An activation is full of values that every kernel holds exactly: a clamp's limit, a saturated sigmoid or
        # erf. A grid that missed them would bias all such elements alike, and hide real biases of that size.
        nearest = value.to(to).to(self.dtype)
        if grid == "activation.constant":
            return nearest
        inexact = nearest.ne_(value)
        rounded = self._round(to, value, phase, inexact)
        if grid not in ("activation.share", "activation.erf"):
            return rounded
        top = value.ceil().clamp_(1, 2).copysign_(value)
        step = top * (torch.finfo(to).eps / 2 * (1 + phase / 8))
        from_top = top - ((top - value) / step).round_().mul_(step)
        return rounded.lerp_(from_top, value.abs().gt_(0.5).mul_(inexact))

    def _round(self, to: torch.dtype, value: Tensor, phase: Tensor, shifted: Tensor | None = None) -> Tensor:
        """Where `shifted` is 0, onto the true grid.

        Choices are made by multiplying with 0 or 1, which is exact, and on a CPU five times as fast as `where`.
        """
        if to == self.dtype:
            return value
        # Within 1/16 a value keeps its step size. A subnormal is only a few steps large, so it needs more.
        c = 1 + phase / 16
        if to == torch.float16:
            c = (value.abs().ge_(torch.finfo(to).tiny) * c).clamp_(min=1 - phase / 2)
        if shifted is not None:
            c = (shifted * c.sub_(1)).add_(1)
        scaled = value * c
        return scaled.copy_(scaled.to(to)).div_(c)

    def quantized(self, v: Tensor, q: Projection) -> Tensor:
        # Here c is below one, so that the largest value stays within the format.
        step = fp8_input_scales(v, q).clamp(min=1e-30) / (1 - _phases("fp8", self.dtype, self.device) / 16)
        return (v / step).to(FP8).to(self.dtype) * step

    def multiply(self, v: Tensor, w: Tensor, place: str | None) -> Tensor:
        if place is None or not self.contract.declares(place):
            return v @ w.T
        to, phases = self.contract.format_at(place), _phases(place, self.dtype, self.device)
        copies = zip(v.expand(-1, self.copies, -1).unbind(1), phases, strict=True)
        return torch.stack([rows @ self._round(to, w, phase).T for rows, phase in copies], dim=1)

    def accumulated(self, total: Tensor, squares: Tensor, terms: int, name: str) -> Tensor:
        drift = self.contract.drift(terms, base="." not in name) * self._normal(f"{name}.drift", self.copies, 1)
        noise = self._normal(name, len(total), self.copies, total.shape[2])
        columns: Tensor | int = total.shape[2]
        if (alike := _equal_columns(squares)).any():
            noise, columns = torch.where(alike, noise[:, :, :1], noise), torch.where(alike, 1, columns)
        variance = squares * self.contract.scatter(terms)
        if roundings := self.contract.split_roundings(terms):
            split = self.contract.split_variance(total[:, :1], squares, columns)
            variance.add_(split, alpha=_MEAN_OVER_AN_OCTAVE * roundings)
        return (total * (1 + drift)).addcmul_(noise, variance.sqrt())

    def carried(self, start: Tensor, terms: int, name: str) -> Tensor:
        # A base that was rounded to 16 bits has left its accumulator. Added to a term on the same grid it also gives
        # many exact ties, and the least drift would break them all one way.
        if name.endswith(".b") and self.contract.format_at("product") != torch.float32:
            return start
        drift, scatter = self.contract.carried(terms)
        noise = self._normal(f"{name}.carried", len(start), self.copies, start.shape[2])
        return torch.addcmul(
            start * (1 + drift * self._normal(f"{name}.drift", self.copies, 1)), start, noise, value=scatter**0.5
        )

    def repeated(self, total: Tensor, squares: Tensor, terms: Tensor | int, start: Tensor | None, name: str) -> Tensor:
        """Each is rounded to the accumulator's grid in the same way, by up to u of the partial sum, so errors add up.

        Which way depends on their last bits. So equal sums err alike, as under a drift, but others each their own way.
        """
        longest = terms if isinstance(terms, int) else int(terms.max()) if terms.numel() else 0
        # Equal slices of K add up in the same way, on their own grid.
        slices, coarse_u = self.contract.slices(longest), torch.finfo(self.contract.format_at("split_k")).eps / 2
        # Shorter sums than this stay under a sixteenth of the output's own rounding.
        if slices == 1 and longest * U32 < torch.finfo(self.contract.dtype).eps / 32:
            return total
        # By Cauchy and Schwarz, only equal products reach 1.
        if not (equal := total.square().mean(1, keepdim=True) > 0.999 * terms * squares).any():
            return total
        partial = total.abs() / 2 + (0 if start is None else start.abs())
        sizes = ((squares, 67), (partial.mean(1, keepdim=True), 8191))
        key = sum((size.log2().nan_to_num(0, 0, 0) * 2**12).long() * prime for size, prime in sizes)
        at = key + zlib.crc32(name.encode()) + torch.arange(self.copies, device=self.device)[:, None]
        uniform = torch.erf(_noise_table(self.dtype, self.device)[at % _NOISE_TABLE] / 2**0.5)
        return total + uniform * torch.where(equal, (terms * U32 + slices * coarse_u * (slices > 1)) * partial, 0)

    def approximate(self, value: Tensor) -> Tensor:
        if self.dtype == torch.float32:  # torch's own float32 function has just erred as a kernel's would
            return value
        return value + self._wobble("function", value, FUNCTION_ERROR)

    def _wobble(self, name: str, value: Tensor, error: float) -> Tensor:
        """A relative `error` of `value`, in part each element's own and in part common to a copy."""
        noise = self._normal(name, len(value), self.copies, value.shape[2])
        return value * (error / 2 * (noise + self._normal(f"{name}.bias", self.copies, 1)))

    def sigmoid(self, argument: Tensor) -> Tensor:
        """Made from a tanh if that is allowed, which is the less accurate way."""
        contract = self.contract
        if not contract.declares("tanh_sigmoid") and not contract.declares("approximate_tanh"):
            return self.approximate(torch.sigmoid(argument))
        exact = torch.tanh(argument / 2)
        tanh = self.approximate(exact)
        # Beside a tanh that is rounded to bfloat16, the instruction's error is a 64th of the variance.
        if contract.declares("approximate_tanh") and contract.format_at("tanh_sigmoid") != torch.bfloat16:
            # A fit allows at least 6σ, and so the whole error with one sign.
            bias = APPROXIMATE_TANH_ERROR / 6 * self._normal("tanh.bias", self.copies, 1)
            coarse = self._round(torch.float16, exact, _phases("tanh", self.dtype, self.device)).mul_(1 + bias)
            gap = 1 - exact.abs()
            tanh = tanh + coarse.sub_(exact).clamp_(-gap, gap)
            if self.dtype == torch.float64:  # beside float16's own rounding it is nothing
                tanh = tanh + self._wobble("tanh", exact, MEASURED_TANH_ERROR)
        return (self.round("tanh_sigmoid", tanh, "activation.erf") + 1).div_(2)

    def activated(self, f: Activation, gate: Tensor, up: Tensor, hidden: Tensor) -> Tensor:
        """A very noisy input may only now and then cross a bend of the activation, and in none of the copies.

        Its error is a sum of at most four uniform ones, so it stays within 4σ. If a quarter of the swing over that
        range is far more than the copies show, which on a straight stretch it cannot be, it is added as noise.
        """
        (gate, gate_variance), (up, up_variance) = _moments(gate), _moments(up)
        gate_step, up_step, middle = 4 * gate_variance.sqrt(), 4 * up_variance.sqrt(), f.gating(gate, up)
        corners = [f.gating(gate + a * gate_step, up + b * up_step) for a in (-1, 1) for b in (-1, 1)]
        swing = (torch.stack(corners) - middle).abs().amax(0) / 4
        unseen = torch.where(swing.square() > 3 * _moments(hidden)[1], swing, 0)
        return hidden.addcmul(self._normal("bend", len(hidden), self.copies, hidden.shape[2]), unseen)

    def split_weight(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        first = torch.arange(self.copies, device=self.device)[:, None] >= self.copies // 2
        return torch.where(first, weight, 1), torch.where(first, 1, weight)

    def _normal(self, name: str, *shape: int) -> Tensor:
        table, size = _noise_table(self.dtype, self.device), math.prod(shape)
        start = zlib.crc32(name.encode()) % _NOISE_TABLE
        if start + size > len(table):
            periods, rest = divmod(size, _NOISE_TABLE)
            period = table[start : start + _NOISE_TABLE]
            return torch.cat([*[period] * periods, period[:rest]]).view(shape)
        return table[start : start + size].view(shape)


def _equal_columns(squares: Tensor) -> Tensor:
    """[P, 1, 1] bool. Equal rows of a weight give equal sums with equal errors, which no later matmul averages out."""
    largest = squares > (1 - 1e-5) * squares.amax(2, keepdim=True)
    return 2 * largest.sum(2, keepdim=True) > (squares > 0).sum(2, keepdim=True)


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance over the copies."""
    mean = values.mean(1, keepdim=True)
    return mean, (values - mean).square_().mean(1, keepdim=True)


def _cpu_matmul_is_reduced() -> bool:
    return torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]


@functools.cache
def _phases(grid: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[copies, 1] in [0, 1). Every second copy has one phase at all places, as a kernel has one grid.

    There is one in each 64th: copies whose grids nearly agree err alike, which the tests would take for a bias.
    Even spacing would not do. It is one float16 step of a value near a power of two, which all would round alike.
    """
    phases = (np.arange(WITNESSES) + np.random.RandomState(2).uniform(size=WITNESSES)) / WITNESSES
    phases[1::2] = np.random.RandomState(zlib.crc32(grid.encode())).permutation(phases[1::2])
    phases[::2] = np.random.RandomState(0).permutation(phases[::2])
    return torch.tensor(phases, dtype=dtype, device=device)[:, None]


@functools.cache
def _noise_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed standard normal values, twice over: a verdict is repeatable, and leaves torch's generator alone."""
    return torch.tensor(np.random.RandomState(1).standard_normal(_NOISE_TABLE), dtype=dtype, device=device).repeat(2)
