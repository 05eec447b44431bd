"""The model of a kernel with every opt-in: the formula's variants, −1 experts, and fully sharded adapters."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.problem import Group, Problem
from moecheck.core.supports import Supports
from moecheck.fuzz.faults.correct import Stepwise
from moecheck.fuzz.faults.model import Batch, Model


class Full(Model):
    supports = Supports.everything()

    def __call__(self, p: Problem) -> Tensor:
        shared = p.shared_layer()
        self.from_shared = 0 if shared is None else self.shared_expert(shared).float()
        return super().__call__(p)

    def shared_expert(self, p: Problem) -> Tensor:
        return Full(p)(p)

    def align(self, p: Problem) -> Batch:
        batch = super().align(p)
        return replace(batch, expert=torch.where(p.topk_ids.flatten() >= 0, batch.expert, -1))

    def stages(self, batch: Batch) -> dict[str, Tensor]:
        x = self.rows(batch)
        first = {name: self.project(name, x, batch) for name in self.weights if name != "down"}
        gate, up = first.values() if self.p.gate else (first["up"], torch.ones_like(first["up"]))
        hidden = self.round("hidden", self.activate(gate, up))
        return first | {"hidden": hidden, "down": self.project("down", hidden, batch)}

    def rows(self, batch: Batch) -> Tensor:
        x = self.p.x[batch.token].float()
        return Model.weigh(self, x, batch) if self.p.weight_on_input else x

    def weigh(self, out: Tensor, batch: Batch) -> Tensor:
        return out if self.p.weight_on_input else super().weigh(out, batch)

    def combine(self, weighted: Tensor, batch: Batch) -> Tensor:
        return super().combine(weighted, batch) + self.from_shared

    def adapter(self, name: str, v: Tensor, batch: Batch) -> Tensor:
        if (group := self.p.tp_group) is None:
            return super().adapter(name, v, batch)
        a, b = self.factors(name, batch)
        low = self.cast(self.shrink(v, a))
        low = group.all_reduce(low) if name == "down" else self.gather(low, group)
        term = self.round("expand", self.matmul(low.float(), b))
        if name != "down":
            return term
        first, width = self.first_column(group), term.shape[1]
        return torch.nn.functional.pad(term, (first, self.p.hidden - first - width))

    def gather(self, low: Tensor, group: Group) -> Tensor:
        return group.all_gather(low, 1)

    def first_column(self, group: Group) -> int:
        return group.rank * self.p.hidden // group.size


Full.twin = Full


class FullStepwise(Full, Stepwise):
    """The same, rounding wherever the default contract lets it."""

    rounds = Stepwise.rounds
