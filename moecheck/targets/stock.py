"""Layers made of stock kernels, with their default settings. They are right, so an alarm on any of them is a false one.

They share one plain layer that takes every variant of the formula. Each has its own matmul or activation.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.problem import Problem, Projection
from moecheck.core.supports import Supports
from moecheck.core.target import FunctionTarget
from moecheck.targets import split_k

# Rows [P, K] sorted by group, weights [G, N, K], and the number of rows in each group, to [P, N].
Matmul = Callable[[Tensor, Tensor, list[int]], Tensor]
Activate = Callable[[Activation, Tensor | None, Tensor], Tensor]

_GROUPS_AT_ONCE, _WEIGHTS_AT_ONCE = 512, 2**26  # `grouped_mm` takes under 1,024 groups
_ROW_BYTES = 16  # what `grouped_mm` needs rows to be a multiple of


class _Groups:
    """Rows sorted by their group. It is worked out on the host, so that a call waits for the device only once."""

    def __init__(self, groups: Tensor, device: torch.device) -> None:
        """`groups` [P] has −1 for a row that is in none."""
        ordered, order = groups.sort(stable=True)
        used, counts = ordered[ordered >= 0].unique_consecutive(return_counts=True)
        self._order, self._used = (each.to(device, non_blocking=True) for each in (order[ordered >= 0], used))
        self._counts = counts.tolist()

    def multiply(self, matmul: Matmul, v: Tensor, weights: Callable[[Tensor], Tensor], width: int) -> Tensor:
        """Each row times its group's weight, or zeros. Weights are fetched a few at a time."""
        out = v.new_zeros(len(v), width)
        step, start = max(1, min(_GROUPS_AT_ONCE, _WEIGHTS_AT_ONCE // (width * v.shape[1]))), 0
        for first in range(0, len(self._counts), step):
            counts = self._counts[first : first + step]
            rows = self._order[start : start + sum(counts)]
            out[rows] = matmul(v[rows], weights(self._used[first : first + step]), counts)
            start += len(rows)
        return out


def _layer(matmul: Matmul, activate: Activate, p: Problem) -> Tensor:
    """Every operation returns the dtype of `x`, and experts are added up in it."""
    p = p.without_padding()
    ids = p.topk_ids.long()
    local = ids if p.expert_map is None else torch.where(ids >= 0, p.expert_map[ids], -1)
    enabled = torch.cat([p.slot_enabled, p.slot_enabled.new_zeros(1)])
    slots = torch.where(enabled[p.token_slot], p.token_slot, -1)
    routing = torch.cat([local, slots[:, None]], 1).cpu()
    token, choice = torch.where(routing[:, :-1] >= 0)
    expert, slot = routing[token, choice], routing[token, -1]
    by_expert = _Groups(expert, p.x.device)
    by_adapter = _Groups(torch.where(slot >= 0, slot * p.local_experts + expert, -1), p.x.device)
    token, choice, expert = torch.stack([token, choice, expert]).to(p.x.device, non_blocking=True)
    weight = p.topk_weights[token, choice, None].to(p.x.dtype)

    def project(q: Projection, v: Tensor, is_down: bool = False) -> Tensor:
        rule = q.input_quantization
        coded = v if rule is None else rule(v.float()).to(v.dtype)
        out = by_expert.multiply(matmul, coded, lambda used: q.dense(used).to(v.dtype), q.shape[1])
        if q.bias is not None:
            out = out + q.bias[expert]
        if q.lora_a is None or q.lora_b is None:
            return out
        a, b = q.lora_a.flatten(0, 1), q.lora_b.flatten(0, 1)
        low = by_adapter.multiply(matmul, v, a.__getitem__, a.shape[1])
        if p.tp_group is not None:
            low = p.tp_group.all_reduce(low) if is_down else p.tp_group.all_gather(low, 1)
        term = by_adapter.multiply(matmul, low, b.__getitem__, b.shape[1])
        before = p.tp_group.rank * term.shape[1] if p.tp_group is not None and is_down else 0
        return out + torch.nn.functional.pad(term, (before, out.shape[1] - before - term.shape[1]))

    x = p.x[token] * weight if p.weight_on_input else p.x[token]
    hidden = activate(p.activation, None if p.gate is None else project(p.gate, x), project(p.up, x))
    shares = project(p.down, hidden, is_down=True)
    shared = p.shared_layer()
    out = p.x.new_zeros(p.x.shape) if shared is None else _layer(matmul, activate, shared)
    by_choice = out.new_zeros(p.top_k, *out.shape)
    by_choice[choice, token] = shares if p.weight_on_input else shares * weight
    return functools.reduce(torch.add, by_choice, out)


def _linear(v: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    if (
        v.is_cpu and v.dtype == torch.bfloat16 and (lacking := -v.shape[1] % 32)
    ):  # see docs/bugs.md: there torch's own matmul may spread a NaN
        v, weights = (torch.nn.functional.pad(each, (0, lacking)) for each in (v, weights))
    return torch.cat([torch.nn.functional.linear(*each) for each in zip(v.split(counts), weights, strict=True)])


def _grouped_mm(v: Tensor, weights: Tensor, counts: list[int]) -> Tensor:
    _, N, K = weights.shape
    more_outputs, more_inputs = (-size % (_ROW_BYTES // v.itemsize) for size in (N, K))
    v = torch.nn.functional.pad(v, (0, more_inputs))
    weights = torch.nn.functional.pad(weights, (0, more_inputs, 0, more_outputs))
    ends = torch.tensor(counts).cumsum(0).int().to(v.device, non_blocking=True)
    return torch.nn.functional.grouped_mm(v, weights.mT, offs=ends)[:, :N]


def _eager(f: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    return f(gate, up)


def _compiled(f: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """On two elements more than are needed, since sizes of 0 and 1 would be compiled apart."""
    gate, other = (up, torch.ones_like(up)) if gate is None else (gate, up)
    flat = [torch.nn.functional.pad(each.flatten(), (0, 2)) for each in (gate, other)]
    return _compiled_gating(f)(*flat)[:-2].view(up.shape)


@functools.cache
def _compiled_gating(f: Activation) -> Callable[[Tensor, Tensor], Tensor]:
    # Past the default limit of 8 variants it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 128)
    return torch.compile(functools.partial(f.formula.function, **f.parameters), dynamic=True, fullgraph=True)


# FP8 weights with float scales would need a contract that rounds at `weight`.
_FORMATS = ("plain", "mxfp4", "int8", "int4", "nvfp4", "mxfp8", "nf4", "fp8-block-ue8m0")
_SUPPORTS = replace(Supports.everything(), weight_formats=_FORMATS, fp8_activations=False)

LINEAR = FunctionTarget(functools.partial(_layer, _linear, _eager), _SUPPORTS)
GROUPED_MM = FunctionTarget(functools.partial(_layer, _grouped_mm, _eager), _SUPPORTS)
COMPILED = FunctionTarget(functools.partial(_layer, _linear, _compiled), _SUPPORTS, devices=("cuda",))
SPLIT_K = FunctionTarget(functools.partial(_layer, split_k.matmul, split_k.activate), _SUPPORTS)
