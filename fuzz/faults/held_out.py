"""Faults written after the oracle was finished, to see how it does on what it was not built against."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.dtypes import FP8
from moecheck.core.formats.base import nibbles
from moecheck.core.formats.fp8 import FP8_MAX
from moecheck.core.problem import Problem, Projection
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.model import Batch, Model


def _place_in_group(expert: Tensor) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and how many pairs of its expert come before each of those."""
    ordered, order = expert.sort(stable=True)
    return order, torch.arange(len(order), device=order.device) - torch.searchsorted(ordered, ordered)


@planted("adapter", "", "adapter scaled")
class ScaleOfLargestRank(Model):
    """alpha is divided by the buffer's rank, not by each adapter's own."""

    def factors(self, name: str, batch: Batch) -> tuple[Tensor, Tensor]:
        a, b = super().factors(name, batch)
        return a, b * (a != 0).any(2).float().mean(1)[:, None, None]


@planted("adapter", "", "wrong adapter")
class DownAdapterReadsUp(Model):
    """The down adapter is given the up projection's buffer, not the activation's."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        self.up = up
        return super().activate(gate, up)

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        return super().adapter(name, self.up if name == "down" else v, batch)


@planted("slots", "", "wrong adapter", "adapter missing")
class BlockTakesFirstSlot(Model):
    """Each block of 16 pairs gets the adapter of its first."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        order, place = _place_in_group(batch.expert)
        first = order[torch.arange(len(order), device=order.device) - place % 16]
        return replace(batch, slot=batch.slot.index_put((order,), batch.slot[first]))


@planted("arithmetic", "", "lower precision")
class ShrinkKeptInFp8(Model):
    """The low-rank product is stored in FP8 between the shrink and the expand."""

    def shrink(self, v: Tensor, a: Tensor) -> Tensor:
        return super().shrink(v, a).clamp(-FP8_MAX, FP8_MAX).to(FP8).float()


@planted("arithmetic", "", "activation")
class UpClampedAboveOnly(Model):
    """Up is clamped as the gate is, with no lower limit."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        f = self.p.activation
        if f.name != "swiglu_oai":
            return super().activate(gate, up)
        return super().activate(gate, torch.zeros_like(up)) * (up.clamp(max=f.limit) + 1)


@planted("arithmetic", "", "weight decoding")
class Mxfp4HalfFlushed(Model):
    """MXFP4's one subnormal value, ½, is flushed to zero."""

    def decode(self, q: Projection) -> Tensor:
        dense = super().decode(q)
        return dense * (nibbles(q.weight) & 7 != 1) if q.format == "mxfp4" else dense


@planted("arithmetic", "", "wrong expert")
class DownBiasOfFirstExpert(Model):
    """The down bias is read without its expert's offset."""

    def bias(self, name: str, batch: Batch) -> Tensor:
        return super().bias(name, replace(batch, expert=batch.expert * (name != "down")))


@planted("expert parallel", "", "routing weight", "output scaled")
class WeightsRenormalizedLocally(Model):
    """The routing weights of a rank's own experts are scaled up to the sum of all k."""

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        weight = batch.weight.view(self.p.topk_ids.shape)
        local = (weight * (batch.expert >= 0).view_as(weight)).sum(1, keepdim=True)
        return super().weigh(out, replace(batch, weight=(weight * (weight.sum(1, keepdim=True) / local)).flatten()))


@planted("align", "", "expert missing")
class CapacityDropsPairs(Model):
    """An expert takes 1.25 times the mean load, rounded up to a block of 16, and the rest are dropped."""

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        order, place = _place_in_group(batch.expert)
        capacity = 16 * -(-5 * len(order) // (64 * p.experts))
        return replace(batch, expert=batch.expert.index_fill(0, order[place >= capacity], -1))


@planted("degenerate", "", "expert missing")
class TopKRoundedDown(Model):
    """The sum over a token's experts is unrolled for the power of two below k."""

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return weighted.unflatten(0, self.p.topk_ids.shape)[:, : 2 ** (self.p.top_k.bit_length() - 1)].sum(1)
