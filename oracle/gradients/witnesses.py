"""Copies of the backward pass that round wherever the contract allows, each on grids of its own.

A place of the contract stands for a value and for its gradient alike. Equal values round alike in a copy, as they do in
a kernel, so errors that do not average out are seen.
"""

import functools
import math
import random
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.activation_steps import Step, run_steps
from moecheck.core.chunks import BUDGET_ELEMENTS, WITNESSES
from moecheck.core.problem import Problem
from moecheck.oracle.gradients.formula import Exact, PullBack, differentiated
from moecheck.oracle.rounding import APPROXIMATE_TANH_ERROR, FUNCTION_ERROR, MEASURED_TANH_ERROR, Contract
from moecheck.oracle.witnesses import witness_dtype

# An activation's input may be this many σ off, and lie across an edge that no witness crossed. There the slope jumps.
# With a quarter of the jump as noise, such a crossing is a z of 4, which every limit allows.
_REACH, _JUMP_SHARE = 6, 1 / 4
_STOCK = 2**21  # normal deviates
_LEAST_ROWS = 64  # of a weight that is rounded for each copy at once
_NEAR_OVERFLOW = 0.9  # of the largest float16


class Witnesses(Exact):
    copies = WITNESSES

    def __init__(self, contract: Contract, device: torch.device) -> None:
        self.contract, self._device = contract, device
        self._generator, self._places = torch.Generator(device).manual_seed(0), random.Random(0)
        self.dtype = witness_dtype(contract, device)

    def round(self, place: str, grid: str, value: Tensor) -> Tensor:
        """To the format of that place, on a grid that is stretched by up to two. No copy then has luck with a value."""
        to, shift = self.contract.format_at(place), _shifts(grid, self._device, self.dtype)
        shift = shift.view(-1, *[1] * (value.ndim - 1))
        rounded = value * shift
        rounded.copy_(rounded.to(to)).div_(shift)
        if grid == "weight":  # a weight of one is common, and exact in any kernel
            rounded = torch.where(value.to(to) == value, value, rounded)
        largest = _NEAR_OVERFLOW * torch.finfo(to).max
        if to == torch.float16 and value.numel() and not all(abs(each) <= largest for each in value.aminmax()):
            rounded.masked_fill_(value.abs() > largest, torch.inf)
        return rounded

    def matrices(self, p: Problem, name: str, expert: int, slot: int, back: bool) -> Iterator[Tensor]:
        q, (weight,), place, delta = p.projections[name], super().matrices(p, name, expert, slot, back), "", None
        if self.contract.declares("weight") and q.storage.is_quantized:
            place = "weight"
        elif self.contract.declares("decoded") and q.storage.is_decoded_first:
            place = "decoded"
        if self.merges and slot >= 0 and q.lora_a is not None and q.lora_b is not None:
            delta = q.lora_b[slot, expert].to(self.dtype) @ q.lora_a[slot, expert].to(self.dtype)
            delta = delta.T if back else delta
        affordable = BUDGET_ELEMENTS[self._device.type] // (self.copies * weight.shape[1])
        step = max(_LEAST_ROWS, affordable) if place or delta is not None else len(weight)
        for rows in (slice(start, start + step) for start in range(0, len(weight), step)):
            piece = self.round(place, f"{name}.weight", weight[None, rows]) if place else weight[rows]
            if delta is not None:
                merged = piece + self.round("merged_weight", f"{name}.delta", delta[None, rows])
                piece = self.round("merged_weight", f"{name}.merged", merged) - delta[rows]
            yield piece

    def multiply(self, parts: list[tuple[Tensor, Tensor]]) -> Tensor:
        squares = [v[:1].square() @ (matrix if matrix.ndim == 2 else matrix[0]).square().T for v, matrix in parts]
        return self.summed(super().multiply(parts), torch.cat(squares, 1), parts[0][0].shape[2])

    def summed(self, total: Tensor, squares: Tensor, terms: int) -> Tensor:
        """An accumulator's errors are those of the forward pass, and are drawn as noise."""
        contract, total = self.contract, total.expand(self.copies, -1, -1)
        variance = squares * contract.scatter(terms)
        if contract.slices(terms) > 1:
            split = contract.split_variance(total[:1], squares, total.shape[2]) * contract.split_roundings(terms)
            may_overflow = squares > (torch.finfo(contract.format_at("split_k")).max / 6) ** 2
            variance = (variance + split + contract.variance("split_k", squares)).masked_fill(may_overflow, torch.inf)
        drift = 1 + contract.drift(terms, fp8_inputs=None) * self._normal(self.copies, 1, 1)
        return (total * drift).addcmul_(self._normal(*total.shape), variance.sqrt())

    def over_pairs(self, total: Tensor, squares: Tensor, pairs: int) -> Tensor:
        """With `gradient_sum`, running sum j of n holds j/n of the squares, or of a total that has one sign."""
        total = self.summed(total, squares, pairs)
        if not self.contract.declares("gradient_sum"):
            return total
        variance = self.contract.variance("gradient_sum", squares + total[:1].square() * 2 / 3) * (pairs + 1) / 2
        return total.addcmul_(self._normal(*total.shape), variance.sqrt())

    @property
    def merges(self) -> bool:
        return self.contract.declares("merged_weight")

    def through_merged(self, gradient: Tensor, factor: Tensor) -> Tensor:
        """That gradient is rounded once as a product, and once more as it is scaled."""
        rounded = self.round("merged_weight", "d delta", self.round("merged_weight", "d merged", gradient[None]))
        return self.multiply([(rounded, factor)]) - gradient @ factor.T

    def weighting(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The second half of the copies weight the activation's result."""
        is_early = torch.arange(self.copies, device=self._device)[:, None, None] >= self.copies // 2
        return torch.where(is_early, weight, 1), torch.where(is_early, 1, weight)

    def activate(self, f: Activation, gate: Tensor, up: Tensor) -> tuple[Tensor, PullBack]:
        gate, up = torch.broadcast_tensors(gate, up)
        hidden, pull_back = differentiated(lambda g, u: run_steps(f, g, u, self._step), gate, up)
        jumps = [self._jump_noise(each) for each in _jumps(f, gate, up)]

        def with_jumps(gradient: Tensor) -> tuple[Tensor, Tensor]:
            d_gate, d_up = pull_back(gradient)
            return d_gate + gradient * jumps[1], d_up + gradient * jumps[2]

        return hidden + jumps[0], with_jumps

    def _jump_noise(self, jump: Tensor) -> Tensor:
        """Values cross each by itself or, if they are equal, all together."""
        normal = self._normal(self.copies, *jump.shape[1:]) + self._normal(self.copies, 1, 1)
        return normal * (jump * _JUMP_SHARE)

    def _step(self, step: Step, values: dict[int, Tensor]) -> Tensor:
        # A gradient is rounded on its way into each step, before it is added to that of any other.
        grid = f"step {step.number}"
        given = {n: _Rounded.apply(values[n], self, "", f"d {grid}.{n}") for n in step.operands}
        if step.name in ("sigmoid", "tanh"):
            return _Saturating.apply(given[min(step.operands)], self, step)
        result = step(given)
        if not result.is_floating_point():
            return result
        if step.is_approximate:
            result = result * (1 + FUNCTION_ERROR * self._normal(*result.shape))
        return _Rounded.apply(result, self, grid * step.rounds, f"d {grid}")

    def saturated(self, step: Step, argument: Tensor) -> Tensor:
        contract, is_sigmoid = self.contract, step.name == "sigmoid"
        argument = self.round("activation", f"step {step.number}.in", argument)
        result = argument.sigmoid() if is_sigmoid else argument.tanh()
        if not is_sigmoid or contract.allows_tanh_sigmoid:
            tanh = 2 * result - 1 if is_sigmoid else result
            size = FUNCTION_ERROR * tanh.abs()
            if contract.declares("approximate_tanh"):
                size += torch.minimum(APPROXIMATE_TANH_ERROR * tanh.abs(), 1 - tanh.abs()) + MEASURED_TANH_ERROR
            error = size * (self._normal(*tanh.shape) + self._normal(self.copies, 1, 1)) / 2
            if is_sigmoid:  # rounding never moves it further than to ±1, which every format holds
                room = 1 - tanh.abs()
                error = (error + (self.round("tanh_sigmoid", "tanh", tanh) - tanh).clamp(-room, room)) / 2
            result = result + error
        result = result * (1 + FUNCTION_ERROR * self._normal(*result.shape))
        return self.round("activation", f"step {step.number}", result)

    def _normal(self, *shape: int) -> Tensor:
        """Drawing would take a CPU longer than all else, so small ones are cut from a stock at a random place."""
        if (count := math.prod(shape)) > _STOCK // 2 or self._device.type != "cpu":
            return torch.randn(shape, generator=self._generator, device=self._device).to(self.dtype)
        start = self._places.randrange(_STOCK - count)
        return _stock()[start : start + count].view(shape).to(self.dtype)


class _Rounded(torch.autograd.Function):
    """Rounds a value, if it has a grid, and its gradient."""

    @staticmethod
    def forward(context: Any, value: Tensor, how: Witnesses, grid: str, gradient_grid: str) -> Tensor:
        context.how, context.grid = how, gradient_grid
        return how.round("activation", grid, value) if grid else value.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.how.round("activation", context.grid, gradient), None, None, None


class _Saturating(torch.autograd.Function):
    """Kernels find the slope of a sigmoid or a tanh from its rounded result, which cancels near one."""

    @staticmethod
    def forward(context: Any, argument: Tensor, how: Witnesses, step: Step) -> Tensor:
        result = how.saturated(step, argument)
        slope = result * (1 - result) if step.name == "sigmoid" else 1 - result.square()
        context.slope = how.round("activation", f"slope {step.number}", slope)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.slope, None, None


@functools.cache
def _stock() -> Tensor:
    with torch.inference_mode(False):
        return torch.randn(_STOCK, generator=torch.Generator().manual_seed(1))


@functools.cache
def _shifts(grid: str, device: torch.device, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(grid.encode()))
    with torch.inference_mode(False):
        return torch.rand(WITNESSES, generator=generator, dtype=torch.float64).neg_().exp2_().to(device, dtype)


def _jumps(f: Activation, gate: Tensor, up: Tensor) -> list[Tensor]:
    """Of the activation and of its two slopes, [1, pairs, I] each.

    These are second differences over the inputs' reach. They are tiny where it is smooth, and hold any jump whole.
    """
    middles = [each.mean(0, keepdim=True) for each in (gate, up)]
    gate_reach, up_reach = (_REACH * each.std(0, keepdim=True) for each in (gate, up))
    moves = gate.new_tensor([[0, -1, 1, 0, 0], [0, 0, 0, -1, 1]])[:, :, None, None]
    value, pull_back = differentiated(f.gating, middles[0] + moves[0] * gate_reach, middles[1] + moves[1] * up_reach)
    found = (value, *pull_back(torch.ones_like(value)))
    return [(v[1:2] + v[2:3] - 2 * v[:1]).abs() + (v[3:4] + v[4:5] - 2 * v[:1]).abs() for v in found]
