"""A target is a function from a `Problem` to its output. Put your kernel's call in place of this one.

moecheck check --target examples/my_layer.py:my_layer
moecheck check --target examples/my_layer.py:forgets_the_down_adapter
"""

from dataclasses import replace

import torch

import moecheck


def my_layer(p: moecheck.Problem) -> torch.Tensor:
    experts = p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids]
    out = torch.zeros_like(p.x, dtype=torch.float32)
    for e in range(p.local_experts):
        token, choice = torch.where(experts == e)
        x, slots = p.x[token].float(), p.token_slot[token]
        hidden = p.activation(project(p, p.gate, e, x, slots), project(p, p.up, e, x, slots))
        out[token] += p.topk_weights[token, choice, None] * project(p, p.down, e, hidden, slots)
    return out.to(p.x.dtype)


def project(p: moecheck.Problem, q: moecheck.Projection, e: int, v: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    out = v @ q.dense(e).T
    if q.bias is not None:
        out += q.bias[e]
    if q.lora_a is not None:
        for slot in torch.where(p.slot_enabled)[0]:
            rows = slots == slot
            out[rows] += v[rows] @ q.lora_a[slot, e].float().T @ q.lora_b[slot, e].float().T
    return out


def forgets_the_down_adapter(p: moecheck.Problem) -> torch.Tensor:
    """A wrong layer, to see what a failure looks like."""
    return my_layer(replace(p, down=p.down.without_adapters()))
