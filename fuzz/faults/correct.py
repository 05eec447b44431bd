"""Correct kernels that round differently. An alarm on any of them is a false one."""

import math

import torch
from torch import Tensor

from moecheck.core.precision import USUAL_PLACES
from moecheck.fuzz.faults.model import Batch, Model

_OF_EVERY_OPERATION = frozenset(USUAL_PLACES) - {"split_k", "tanh_sigmoid", "approximate_tanh"}


class Fused(Model):
    """Keeps all in float32 but what must enter a tensor core."""

    rounds = frozenset({"shrink", "hidden"})


class Atomics(Model):
    """Adds each expert's share to the output in 16 bits, in the order of the experts."""

    rounds = Model.rounds | {"partial_sum"}

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        shape = self.p.topk_ids.shape
        order = batch.expert.view(shape).argsort(dim=1, stable=True)
        total = torch.zeros_like(self.p.x, dtype=torch.float32)
        for share in weighted.unflatten(0, shape).take_along_dim(order[:, :, None], 1).unbind(1):
            total = self.round("partial_sum", total + share)
        return total


class Eager(Atomics):
    """As torch runs model code: every operation returns the dtype of `x`."""

    rounds = _OF_EVERY_OPERATION

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.p.activation(self.cast(gate), self.cast(up)).float()


class Stepwise(Atomics):
    """Rounds after every step of the formula: the product before its bias, each step of the activation."""

    rounds = _OF_EVERY_OPERATION

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        return self.round("product", super().matmul(v, w))


class SplitK(Model):
    """Sums four interleaved parts of K apart, and then the parts."""

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        return torch.stack([Model.matmul(self, v[:, i::4], w[:, :, i::4]) for i in range(4)]).sum(0)


class SerialSplitK(Stepwise):
    """As cuBLAS at its worst: slices of K are added to the output one after another, in its dtype."""

    rounds = Stepwise.rounds | {"split_k"}

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        K = v.shape[1]
        depth = 64 * math.ceil(3 * math.sqrt(K) / 64)
        total = w.new_zeros(w.shape[:2])
        for rows, tile in zip(v.split(depth, 1), w.split(depth, 2), strict=True):
            total = self.round("split_k", total + self.round("split_k", Model.matmul(self, rows, tile)))
        return total


class TanhSigmoid(Stepwise):
    """Makes its sigmoid from a tanh of 11 bits, which is all that the hardware's instruction promises."""

    rounds = Stepwise.rounds | {"tanh_sigmoid", "approximate_tanh"}

    def sigmoid(self, argument: Tensor) -> Tensor:
        return 0.5 * self.round("tanh_sigmoid", torch.tanh(argument / 2).half().float()) + 0.5


class WeightFirst(Model):
    """Applies the routing weight to the activation's result, before the down projection."""

    def stages(self, batch: Batch) -> dict[str, Tensor]:
        x = self.p.x[batch.token].float()
        hidden = self.activate(self.project("gate", x, batch), self.project("up", x, batch))
        return {"down": self.project("down", self.round("hidden", hidden * batch.weight[:, None]), batch)}

    def bias(self, name: str, batch: Batch) -> Tensor:
        return super().bias(name, batch) * (batch.weight[:, None] if name == "down" else 1)

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return out


class Truncating(Fused):
    """Accumulates as Hopper's tensor cores do: 16 products a step, each cut to 25 bits of the largest."""

    def matmul(self, v: Tensor, w: Tensor) -> Tensor:
        total = w.new_zeros(*w.shape[:2], 1, dtype=torch.float64)
        for products in (w.double() * v[:, None]).split(16, 2):
            terms = torch.cat([total, products], 2)
            total = _cut(terms, terms.abs().amax(2, keepdim=True), 25).sum(2, keepdim=True)
            total = _cut(total, total, 23)
        return total[:, :, 0].float()


def _cut(values: Tensor, leading: Tensor, bits: int) -> Tensor:
    """Drop what lies more than `bits` below the leading bit of `leading`."""
    step = torch.exp2((torch.frexp(leading).exponent - 1 - bits).double())
    return (values / step).trunc() * step


CORRECT: dict[str, type[Model]] = {
    "fused": Fused,
    "unfused": Model,
    "eager": Eager,
    "stepwise": Stepwise,
    "split-k": SplitK,
    "serial-split-k": SerialSplitK,
    "tanh-sigmoid": TanhSigmoid,
    "atomics": Atomics,
    "weight-first": WeightFirst,
    "truncating": Truncating,
}
