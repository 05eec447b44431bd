"""Faults that need a parallel split, a sequence of calls, or a variant of the formula."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Group, Problem
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.full_model import Full
from moecheck.fuzz.faults.model import Batch, Model


@planted("tensor parallel", "31994", "down adapter missing")
class ShardedDownInFirstColumns(Full):
    """Every rank adds its share of a fully sharded down adapter to the first columns."""

    def first_column(self, group: Group) -> int:
        return 0


@planted("tensor parallel", "43865", "wrong adapter")
class GatheredRanksInterleaved(Full):
    """What the ranks shrank is gathered with the wrong stride."""

    def gather(self, low: Tensor, group: Group) -> Tensor:
        return group.all_gather(low[:, :, None], 2).flatten(1)


@planted("tensor parallel", "42718", "wrong adapter", "ranks missing")
class LocalRankOneBroadcast(Full):
    """Where each rank holds one rank of A, that size of 1 is broadcast in place of being gathered."""

    def gather(self, low: Tensor, group: Group) -> Tensor:
        return low.expand(-1, group.size) if low.shape[1] == 1 else super().gather(low, group)


@planted("tensor parallel", "", "down bias scaled")
class DownBiasOnEveryRank(Full):
    """The down bias is handed to every rank of the group, and each adds it."""

    def base(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        out, group = super().base(name, v, batch), self.p.tp_group
        if name != "down" or group is None:
            return out
        bias = group.all_reduce(torch.zeros_like(out) if self.p.down.bias is None else self.bias(name, batch))
        return out + bias * (group.rank > 0)


@planted("expert parallel", "46408", "wrong expert", "routing weight")
class NegativeIdWraps(Full):
    """An id of −1 indexes the expert map from its end."""

    def align(self, p: Problem) -> Batch:
        return Model.align(self, p)


@planted("expert parallel", "", "wrong expert", "expert missing", "routing weight")
class PlacementTakenAsContiguous(Full):
    """A local index is worked out as the global id less the rank's first."""

    def align(self, p: Problem) -> Batch:
        if p.expert_map is None:
            return super().align(p)
        offset = torch.arange(p.experts, device=p.x.device) - (p.expert_map >= 0).int().argmax()
        return super().align(replace(p, expert_map=torch.where((offset >= 0) & (offset < p.local_experts), offset, -1)))


@planted("expert parallel", "", "not finite")
class EmptyRankReturnsEarly(Full):
    """A rank with no experts returns its output buffer unwritten."""

    def __call__(self, p: Problem) -> Tensor:
        return super().__call__(p) if p.local_experts else torch.empty_like(p.x)


@planted("stateful", "", "stale state")
class WorkspaceOfFirstCall(Full):
    """The workspace is sized by the first call, and a later call's further pairs are dropped."""

    room = 0

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        self.room = self.room or len(batch.token)
        beyond = torch.arange(len(batch.token), device=p.x.device) >= self.room
        return replace(batch, expert=batch.expert.masked_fill(beyond, -1))


@planted("stateful", "", "stale state")
class AlignmentCachedByShape(Full):
    """The experts of the previous call are kept when the number of tokens is the same."""

    cached: Tensor | None = None

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        if self.cached is None or self.cached.shape != batch.expert.shape:
            self.cached = batch.expert
        return replace(batch, expert=self.cached)


@planted("variants", "", "shared expert missing", "expert missing")
class SharedExpertDropped(Full):
    """The shared expert's output is not added."""

    def shared_expert(self, p: Problem) -> Tensor:
        return torch.zeros_like(p.x)


@planted("variants", "", "routing weight")
class WeightAlwaysOnOutput(Full):
    """The routing weight goes on the output even where it belongs on the input."""

    def __call__(self, p: Problem) -> Tensor:
        return super().__call__(replace(p, weight_on_input=False))


@planted("variants", "", "rows permuted")
class XStrideIgnored(Full):
    """`x` is read as if its rows were H apart."""

    def __call__(self, p: Problem) -> Tensor:
        return super().__call__(replace(p, x=p.x.as_strided(p.x.shape, (p.hidden, 1))))
