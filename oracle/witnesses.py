"""Witnesses: copies of the layer that really round, each onto a grid of its own.

The budget takes errors as independent, and they are not: equal values round alike, sums of one sign drift, and
one loud channel can carry a row. `round(v·c)/c` keeps all that, while `c` makes each copy a fresh draw.
"""

import functools
import math
import zlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.activation_steps import Step, run_steps
from moecheck.core.chunks import WITNESSES
from moecheck.core.input_quantization import InputQuantization
from moecheck.oracle import codes
from moecheck.oracle.formula import Arithmetic, Site, exact_input
from moecheck.oracle.matmuls import Matmul, times_squares
from moecheck.oracle.rounding import APPROXIMATE_TANH_ERROR, FUNCTION_ERROR, MEASURED_TANH_ERROR, U32, Contract
from moecheck.oracle.subject import Subject

_NOISE_TABLE = 2**21 - 9  # a prime, so that no row length repeats it in step
# `Contract.variance` is for a value just above a power of two. Over an octave, the mean is 3/(8·ln 2) of that.
_MEAN_OVER_AN_OCTAVE = 0.54
_REACH = 5  # in σ of the copies: a sum of a few uniform errors goes no further


def witness_dtype(contract: Contract, device: torch.device) -> torch.dtype:
    """float32 is twice as fast on a CPU, and 2¹³ times finer than a 16-bit output. A GPU might make it TF32."""
    reduced = torch.backends.mkldnn.matmul.fp32_precision not in ("none", "ieee")  # type: ignore[attr-defined]
    reduced |= torch.is_autocast_enabled("cpu")
    is_coarse = contract.dtype != torch.float32 and device.type == "cpu" and not reduced
    return torch.float32 if is_coarse else torch.float64


class Grid(NamedTuple):
    phase: Tensor  # [copies, 1] in [0, 1)
    normal: Tensor  # c. Within 1/16 of one, a value keeps its step size
    subnormal: Tensor  # a subnormal is only a few steps large, so it needs more


class Witnesses(Arithmetic):
    """A few of them leave out errors that seldom matter. That only lowers their limits, and so calls all the sooner."""

    contract: Contract

    def __init__(self, contract: Contract, device: torch.device, copies: int) -> None:
        self.contract, self.device, self.copies = contract, device, copies
        self.dtype, self._are_few = witness_dtype(contract, device), copies < WITNESSES
        self._skips_float32 = self._are_few and contract.dtype != torch.float32

    def round(self, site: Site, value: Tensor) -> Tensor:
        return self._round(self.contract.format_at(site.place), value, self._grid(site.grid))

    def _round(self, to: torch.dtype, value: Tensor, grid: Grid, shifted: Tensor | None = None) -> Tensor:
        """Where `shifted` is 0, onto the true grid.

        Choices are made by multiplying with 0 or 1, which is exact, and on a CPU five times as fast as `where`.
        """
        if to == self.dtype:
            return value
        c = grid.normal
        if to == torch.float16:
            c = value.abs().ge_(torch.finfo(to).tiny).mul(c).clamp_(min=grid.subnormal)
        if shifted is not None:
            c = torch.addcmul(1 - shifted, shifted, c)
        scaled = value * c
        return scaled.copy_(scaled.to(to)).div_(c)

    def quantize(self, s: Subject, name: str, v: Tensor, early: Tensor | None) -> Tensor:
        """Each copy quantizes its own values, and so flips codes as a kernel does.

        A flip goes one way only, so the copies' mean is not the truth. The tests would take that for one error that is
        common to all elements. So the copies are centred on the truth, and that mean comes back as noise.
        """
        rule = s.matmuls[name, "weight"].quantization
        assert rule is not None
        shifted = 1 - self._grid("inputs").phase / 16  # below one, so that the largest value stays within the format
        if not s.projections[name].input_quantization:
            scales = rule.scales(rule.amax(v)).clamp(min=1e-30) / shifted
            return (v / scales).to(torch.float8_e4m3fn).to(self.dtype) * scales
        v = v if early is None else v / early.masked_fill(early == 0, 1)
        exact = exact_input(s, name)
        coded, exact = super().quantize(s, name, exact, None).to(self.dtype), exact.to(self.dtype)
        is_open, largest = codes.open_scales(rule, exact)
        own = self._quantized(rule, v, exact, is_open, largest / shifted)
        mean = own.mean(1, keepdim=True)
        variance = (mean - coded).square_()
        if not self._are_few:
            rare, together = self._rare_flips(rule, exact, coded, _moments(v)[1].sqrt_())
            own, variance = own.add_(together), variance.add_(rare)
            if s.weighted == "input" and name != "down":
                own = own.add_(self._flips_by_weighting(s, rule, coded))
        own = own.add_(coded - mean).addcmul_(self._keyed_normal("flips", exact), variance.sqrt_())
        own = own if early is None else own.mul_(early)
        return own if rule.has_power_of_two_scales else self.round(Site("decoded", "inputs"), own)

    def _quantized(self, rule: InputQuantization, v: Tensor, exact: Tensor, is_open: Tensor, other: Tensor) -> Tensor:
        """With the `other` scales where the rule leaves them open. A kernel may break all exact ties the same way."""
        if isinstance(rule, codes.BatchScale) and rule.is_bound:
            # Under any smaller scale. One near the truth's would give a value of a few steps the truth's own code.
            most = torch.minimum(codes.largest_change(rule, exact, rule.scales(exact)), exact.abs())
            return v + self._keyed_normal("any scale", exact) * (most / 3**0.5)
        doubt, common = codes.scaling_doubt(self.contract, rule, exact), self._normal("scales", self.copies, 1)
        amax = rule.amax(v) * (1 + doubt * (common + self._keyed_normal("amax", rule.amax(exact))) / 2**0.5)
        scales = torch.where(is_open, other, rule.scales(amax) * (1 + codes.scale_doubt(rule, doubt) * common))
        if not rule.has_power_of_two_scales:
            v = v * (1 + doubt * (self._keyed_normal("quotient", exact) - common) / 2**0.5)
        return rule.encode(v, scales).mul_(scales)

    def _rare_flips(self, rule: InputQuantization, v: Tensor, coded: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """For those that may be in none of the copies: the variance of single codes, and the noise of whole groups.

        Under its next scale a group has other codes too, which may flip in turn. So it gets twice the share. A float
        scale that is off moves all of its group's values at once, so the flips that it causes come together.
        """
        doubt, amax = codes.scaling_doubt(self.contract, rule, v), rule.amax(v)
        scales, together = codes.scales_within(rule, v, _REACH * sigma, _REACH, doubt), v.new_zeros(())
        is_rounded = rule.scaling not in ("float", "static")
        if rule.scaling != "static":
            share = codes.RARE_FLIP * (1 + is_rounded)
            for side, change in enumerate(rule.encode(v, scales) * scales - coded):
                together = together + self._keyed_normal(f"scale {side}", amax) * change * share**0.5
        scales = rule.scales(amax)[None] if is_rounded else scales
        reach = _REACH * (sigma if rule.has_power_of_two_scales else sigma + doubt * v.abs())
        return codes.squared_swing(rule, v, coded, reach, scales) * codes.RARE_FLIP, together

    def _flips_by_weighting(self, s: Subject, rule: InputQuantization, coded: Tensor) -> Tensor:
        """A kernel rounds the routing weight, its product with x, or both. Each way's flips come together."""
        x, weight = s.x[s.pairs[0]].double()[:, None], s.topk_weights[s.pairs].double()[:, None, None]
        rounded, of_product = weight.to(self.contract.format_at("routing_weight")), self.contract.format_at("weighted")
        ways = (x * rounded, (x * weight).to(of_product), (x * rounded).to(of_product))
        changes = (reference.quantized(rule, v.double()).to(self.dtype) - coded for v in ways)
        noise = (self._keyed_normal(f"weighting {n}", weight) * change for n, change in enumerate(changes))
        return torch.stack([*noise]).sum(0) * codes.FLIP_OF_X**0.5

    def _keyed_normal(self, name: str, keys: Tensor) -> Tensor:
        """[P, copies, n] from `keys` [P, 1, n]. Equal values flip together, and so get equal noise."""
        first = (keys.float().view(torch.int32).long() * 67_867_967 + zlib.crc32(name.encode())) % _NOISE_TABLE
        return _noise_table(self.dtype, self.device).unfold(0, self.copies, 1)[first[:, 0]].mT

    def multiply(self, matmul: Matmul, v: Tensor, start: Tensor | None = None, part: int = 0) -> Tensor:
        contract, (N, K) = self.contract, matmul.shape
        if self._skips_float32 and contract.slices(K) == 1 and not matmul.fp8_inputs:
            return matmul((v, torch.bmm))[0]
        name, v2 = f"{matmul.projection}.{matmul.factor}.{part}", v.square().mean(1, keepdim=True)
        total, squares = matmul((v, torch.bmm), (v2, times_squares))
        noise, columns = self._normal(name, len(total), self.copies, N), squares.new_full((), N)
        if not self._are_few:
            terms = v2.count_nonzero(2)[:, :, None] if matmul.factor == "b" else K  # ranks past a slot's are zero
            total = self._repeated(total, squares, terms, start, name)
            if (alike := _equal_columns(squares)).any():
                noise, columns = torch.where(alike, noise[:, :, :1], noise), torch.where(alike, 1, columns)
        variance = squares * contract.scatter(K)
        if roundings := contract.split_roundings(K):
            variance.add_(
                contract.split_variance(total[:, :1], squares, columns), alpha=_MEAN_OVER_AN_OCTAVE * roundings
            )
        drift = contract.drift(K, matmul.fp8_inputs) * self._normal(f"{name}.drift", self.copies, 1)
        return (total * (1 + drift)).addcmul_(noise, variance.sqrt_())

    def _repeated(self, total: Tensor, squares: Tensor, terms: Tensor | int, start: Tensor | None, name: str) -> Tensor:
        """Equal products are rounded to the accumulator's grid in the same way, by up to u of the partial sum.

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

    def weight_error(self, matmul: Matmul, place: str, v: Tensor) -> Tensor:
        def errors(rows: Tensor, w: Tensor) -> Tensor:
            to, grids = self.contract.format_at(place), map(Grid, *self._grid(place))
            copies = zip(rows.unflatten(1, (-1, self.copies)).unbind(2), grids, strict=True)
            return torch.stack([each @ (self._round(to, w, grid) - w) for each, grid in copies], 2)

        return matmul((v.expand(-1, self.copies, -1), errors))[0]

    def carried(self, matmul: Matmul, start: Tensor) -> Tensor:
        # A base that was rounded to 16 bits has left its accumulator. Added to a term on the same grid it also gives
        # many exact ties, and the least drift would break them all one way.
        if self._skips_float32 or (matmul.factor == "b" and self.contract.format_at("product") != torch.float32):
            return start
        (drift, scatter), name = self.contract.carried(matmul.shape[1]), f"{matmul.projection}.{matmul.factor}.0"
        noise = self._normal(f"{name}.carried", len(start), self.copies, start.shape[2])
        drifted = start * (1 + drift * self._normal(f"{name}.drift", self.copies, 1))
        return drifted.addcmul_(start, noise, value=scatter**0.5)

    def round_hidden(self, site: Site, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first = torch.arange(self.copies, device=self.device)[:, None] >= self.copies // 2
        early = torch.where(first, weight, 1)
        return self.round(site, hidden * early), early, torch.where(first, 1, weight)

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> Tensor:
        """A very noisy input may only now and then cross a bend of the activation, and in none of the copies.

        Its error is a sum of at most four uniform ones, so it stays within 4σ. If a quarter of the swing over that
        range is far more than the copies show, which on a straight stretch it cannot be, it is added as noise.
        """
        hidden = run_steps(f, gate, up, self._step)
        if self._are_few:
            return hidden
        (gate, gate_variance), (up, up_variance) = _moments(gate), _moments(up)
        gate_step, up_step, middle = 4 * gate_variance.sqrt(), 4 * up_variance.sqrt(), f.gating(gate, up)
        corners = [f.gating(gate + a * gate_step, up + b * up_step) for a in (-1, 1) for b in (-1, 1)]
        swing = (torch.stack(corners) - middle).abs().amax(0) / 4
        unseen = torch.where(swing.square() > 3 * _moments(hidden)[1], swing, 0)
        return hidden.addcmul(self._normal("bend", len(hidden), self.copies, hidden.shape[2]), unseen)

    def _step(self, step: Step, values: dict[int, Tensor]) -> Tensor:
        if step.name == "sigmoid" and self.contract.allows_tanh_sigmoid:  # the less accurate way
            tanh = self._tanh(torch.tanh(values[min(step.operands)] / 2), "tanh_sigmoid")
            value = (self._round_step("tanh_sigmoid", tanh, "tanh", saturates=True) + 1).div_(2)
        elif step.name == "tanh":
            value = self._tanh(step(values), "activation")
        else:
            value = step(values, constants_in=self.contract.format_at("activation"))
            value = (
                self._approximate(value, f"function {step.number}", FUNCTION_ERROR) if step.is_approximate else value
            )
        return self._round_step("activation", value, f"step {step.number}", step.saturates) if step.rounds else value

    def _round_step(self, place: str, value: Tensor, name: str, saturates: bool) -> Tensor:
        """An activation is full of values that every kernel holds exactly: a clamp's limit, a saturated sigmoid.

        A grid that missed them would bias all such elements alike, and hide real biases of that size.
        """
        to, grid = self.contract.format_at(place), self._grid(name)
        if to == self.dtype:
            return value
        inexact = value.to(to).to(self.dtype).ne_(value)
        rounded = self._round(to, value, grid, inexact)
        if not saturates:
            return rounded
        top = value.ceil().clamp_(1, 2).copysign_(value)
        step = top * (torch.finfo(to).eps / 2 * (1 + grid.phase / 8))
        from_top = top - ((top - value) / step).round_().mul_(step)
        return rounded.lerp_(from_top, value.abs().gt_(0.5).mul_(inexact))

    def _tanh(self, exact: Tensor, place: str) -> Tensor:
        """As a GPU has it, before it is rounded at `place`."""
        tanh = self._approximate(exact, "function", FUNCTION_ERROR)
        # Beside a tanh that is rounded to bfloat16, the instruction's error is a 64th of the variance.
        if not self.contract.declares("approximate_tanh") or self.contract.format_at(place) == torch.bfloat16:
            return tanh
        # A fit allows at least 6σ, and so the whole error with one sign.
        bias = APPROXIMATE_TANH_ERROR / 6 * self._normal("tanh.bias", self.copies, 1)
        coarse, gap = self._round(torch.float16, exact, self._grid("hardware")).mul_(1 + bias), 1 - exact.abs()
        return self._approximate(tanh, "tanh", MEASURED_TANH_ERROR) + coarse.sub_(exact).clamp_(-gap, gap)

    def _approximate(self, value: Tensor, name: str, error: float) -> Tensor:
        """With a relative `error`, in part each element's own and in part common to a copy."""
        if self.dtype == torch.float32:  # torch's own float32 function has just erred, and a 16-bit rounding follows
            return value
        noise = self._normal(name, len(value), self.copies, value.shape[2])
        return value * (1 + error / 2 * (noise + self._normal(f"{name}.bias", self.copies, 1)))

    def _grid(self, name: str) -> Grid:
        return _grid(name, self.copies, self.dtype, self.device)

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


@functools.cache
def _grid(name: str, copies: int, dtype: torch.dtype, device: torch.device) -> Grid:
    """Every second copy has one phase at all places, as a kernel has one grid.

    They are spread evenly, but for a jitter: copies whose grids nearly agree err alike, which the tests would
    take for a bias, and a 64th is one float16 step of a value near a power of two, which all would round alike.
    """
    phases = (np.arange(copies) + np.random.RandomState(2).uniform(size=copies)) / copies
    phases[1::2] = np.random.RandomState(zlib.crc32(name.encode())).permutation(phases[1::2])
    phases[::2] = np.random.RandomState(0).permutation(phases[::2])
    phase = torch.tensor(phases, dtype=dtype, device=device)[:, None]
    return Grid(phase, normal=1 + phase / 16, subnormal=1 - phase / 2)


@functools.cache
def _noise_table(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed standard normal values, twice over: a verdict is repeatable, and leaves torch's generator alone."""
    return torch.tensor(np.random.RandomState(1).standard_normal(_NOISE_TABLE), dtype=dtype, device=device).repeat(2)
