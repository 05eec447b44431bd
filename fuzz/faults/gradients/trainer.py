"""A model of a training kernel whose backward pass is written by hand. Each step is a method, for a fault to change."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.backward import OF_TOKENS
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem, Projection
from moecheck.core.supports import Supports
from moecheck.fuzz.faults import catalog

FAULTS: dict[str, catalog.Fault] = {}
planted = functools.partial(catalog.planted, among=FAULTS)

Sums = dict[str, Tensor]  # the gradients so far, in float32, by the name of their tensor


class Group(NamedTuple):
    """The pairs of one local expert and slot."""

    expert: int
    slot: int  # −1 for no adapter
    token: Tensor
    choice: Tensor


@dataclass
class Saved:
    """Of a group's forward pass, by projection."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    shrunk: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)


class Trainer:
    """It computes in float32, and rounds what passes between kernels or is saved to the dtype of x."""

    supports = Supports(activations=ALL_ACTIVATIONS, negative_ids=True, repeated_ids=True, shared_a=True)
    precision = Precision()
    rounds = frozenset({"shrink", "gate_up", "hidden", "down", "weighted"})

    def __init__(self, p: Problem) -> None:
        self.dtype = p.x.dtype

    def set_adapters(self, p: Problem) -> None:
        """Each call brings them."""

    def __call__(self, p: Problem) -> Tensor:
        leaves = {name: each for name, each in p.named_tensors().items() if each.requires_grad}
        return _Function.apply(self, p, tuple(leaves), *leaves.values())

    def round(self, place: str, value: Tensor) -> Tensor:
        return value.to(self.dtype).float() if place in self.rounds else value

    def groups(self, p: Problem) -> list[Group]:
        ids = p.topk_ids.long()
        experts = ids if p.expert_map is None else torch.where(ids >= 0, p.expert_map[ids], -1)
        enabled = torch.cat([p.slot_enabled, p.slot_enabled.new_zeros(1)])
        slots = torch.where(enabled[p.token_slot], p.token_slot, -1)[:, None].expand_as(ids)
        keys = sorted({*zip(experts[experts >= 0].tolist(), slots[experts >= 0].tolist(), strict=True)})
        return [Group(e, slot, *torch.where((experts == e) & (slots == slot))) for e, slot in keys]

    def weights(self, p: Problem, group: Group) -> Tensor:
        return self.round("routing_weight", p.topk_weights[group.token, group.choice, None].float())

    def forward(self, p: Problem) -> tuple[Tensor, list[Saved]]:
        out, kept = torch.zeros_like(p.x, dtype=torch.float32), []
        for group in self.groups(p):
            kept.append(saved := self.expert(p, group))
            share = self.round("weighted", saved.outputs["down"] * self.weights(p, group))
            out = self.round("partial_sum", out.index_add(0, group.token, share))
        return out.to(self.dtype), kept

    def expert(self, p: Problem, group: Group) -> Saved:
        saved, x = Saved(), p.x[group.token].float()
        for name, q in p.projections.items():
            v = (
                x
                if name != "down"
                else self.round("hidden", p.activation(saved.outputs.get("gate"), saved.outputs["up"]))
            )
            out = self.round("product", v @ q.dense(group.expert).T)
            if q.bias is not None:
                out = self.round("bias", out + q.bias[group.expert])
            if factors := self.factors(q, group):
                saved.shrunk[name] = self.round("shrink", v @ factors[0].T)
                out = out + self.round("expand", saved.shrunk[name] @ factors[1].T)
            saved.inputs[name], saved.outputs[name] = v, self.round("down" if name == "down" else "gate_up", out)
        return saved

    def factors(self, q: Projection, group: Group) -> tuple[Tensor, Tensor] | None:
        if group.slot < 0 or q.lora_a is None or q.lora_b is None:
            return None
        return q.lora_a[group.slot, group.expert].float(), q.lora_b[group.slot, group.expert].float()

    def backward(self, p: Problem, kept: list[Saved], grad_output: Tensor, names: tuple[str, ...]) -> dict[str, Any]:
        tensors = p.named_tensors()
        sums = {name: self.new_sum(name, tensors[name]) for name in dict.fromkeys((*names, *OF_TOKENS))}
        for group, saved in zip(self.groups(p), kept, strict=True):
            self.group_back(p, group, self.restored(p, group, saved), self.incoming(grad_output, group), sums)
        return {name: self.finished(p, name, sums).to(tensors[name].dtype) for name in names}

    def new_sum(self, name: str, like: Tensor) -> Tensor:
        return like.new_zeros(like.shape, dtype=torch.float32)

    def restored(self, p: Problem, group: Group, saved: Saved) -> Saved:
        return saved

    def incoming(self, grad_output: Tensor, group: Group) -> Tensor:
        return grad_output[group.token].float()

    def group_back(self, p: Problem, group: Group, saved: Saved, incoming: Tensor, sums: Sums) -> None:
        sums["topk_weights"][group.token, group.choice] = self.of_routing_weight(p, group, saved, incoming)
        d_hidden = self.project_back(p, "down", group, saved, self.weighted(p, group, incoming), sums)
        self.firsts_back(p, group, saved, self.round("hidden", d_hidden), sums)

    def firsts_back(self, p: Problem, group: Group, saved: Saved, d_hidden: Tensor, sums: Sums) -> None:
        gate, up = (
            (saved.outputs["gate"], saved.outputs["up"]) if p.gate else (saved.outputs["up"], torch.ones_like(d_hidden))
        )
        gradients = self.activate_back(p.activation, gate, up, d_hidden)
        firsts = zip(list(p.projections)[:-1], gradients, strict=False)
        shares = [self.project_back(p, name, group, saved, self.round("gate_up", d), sums) for name, d in firsts]
        self.add_to_x(sums, group, self.round("down", functools.reduce(torch.add, shares)))

    def of_routing_weight(self, p: Problem, group: Group, saved: Saved, incoming: Tensor) -> Tensor:
        return self.round("routing_weight", (incoming * saved.outputs["down"]).sum(1))

    def weighted(self, p: Problem, group: Group, incoming: Tensor) -> Tensor:
        return self.round("weighted", incoming * self.weights(p, group))

    def activate_back(self, f: Activation, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
        return pulled_back(f.gating, gate, up, d_hidden)

    def project_back(self, p: Problem, name: str, group: Group, saved: Saved, d_out: Tensor, sums: Sums) -> Tensor:
        """The gradient of its input. Those of its own tensors go into `sums`."""
        v, d_v = saved.inputs[name], self.round("product", d_out @ self.weight_back(p, name, group))
        if f"{name}.weight" in sums:
            self.add_outer(sums, f"{name}.weight", (group.expert,), d_out, v)
        if f"{name}.bias" in sums:
            sums[f"{name}.bias"][group.expert] += d_out.sum(0)
        if not (factors := self.factors(p.projections[name], group)):
            return d_v
        d_shrunk, at = self.through_b(name, d_out, factors[1]), (group.slot, group.expert)
        self.add_outer(sums, f"{name}.lora_b", at, d_out, saved.shrunk[name])
        self.add_outer(sums, f"{name}.lora_a", at, d_shrunk, v)
        return d_v + self.through_a(name, d_shrunk, factors[0])

    def weight_back(self, p: Problem, name: str, group: Group) -> Tensor:
        return p.projections[name].dense(group.expert)

    def through_b(self, name: str, d_out: Tensor, b: Tensor) -> Tensor:
        return self.round("shrink", d_out @ b)

    def through_a(self, name: str, d_shrunk: Tensor, a: Tensor) -> Tensor:
        return self.round("expand", d_shrunk @ a)

    def add_outer(self, sums: Sums, name: str, at: tuple[int, ...], left: Tensor, right: Tensor) -> None:
        sums[name][at] += left.T @ right

    def add_to_x(self, sums: Sums, group: Group, share: Tensor) -> None:
        sums["x"] = self.round("partial_sum", sums["x"].index_add(0, group.token, share))

    def finished(self, p: Problem, name: str, sums: Sums) -> Tensor:
        return sums[name]


def pulled_back(function: Any, gate: Tensor, up: Tensor, d_hidden: Tensor) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        leaves = gate.detach().requires_grad_(), up.detach().requires_grad_()
        return torch.autograd.grad(function(*leaves), leaves, d_hidden)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, trainer: Trainer, p: Problem, names: tuple[str, ...], *_: Tensor) -> Tensor:
        output, kept = trainer.forward(p)
        context.kept = trainer, p, names, kept
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        trainer, p, names, kept = context.kept
        return None, None, None, *trainer.backward(p, kept, grad_output, names).values()
