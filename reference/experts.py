"""out[t] = Σ w · down(activation(gate(x[t]), up(x[t]))), where each projection is v·Wᵀ + bias + (v·Aᵀ)·Bᵀ.

Where a projection quantizes its inputs, W gets the quantized v and the adapter the v that came in.
"""

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.problem import Problem, Projection
from moecheck.reference.quantizing import quantized
from moecheck.reference.weights import weight


def layer(p: Problem) -> Tensor:
    """The layer's output, [T, H] in float64. With an expert map, this rank's partial sum."""
    p = p.without_padding()
    experts = local_ids(p.topk_ids, p.expert_map)
    slots = token_slots(p.token_slot, p.slot_enabled)
    weights = torch.where(experts >= 0, p.topk_weights, 0).double()
    x = p.x.double()[:, None] * p.topk_weights[:, :, None] if p.weight_on_input else p.x.double()[:, None]
    gate = None if p.gate is None else project_all(p.gate, experts, x, slots)
    hidden = activate(p.activation, gate, project_all(p.up, experts, x, slots))
    outputs = project_all(p.down, experts, hidden.masked_fill(experts[:, :, None] < 0, 0), slots)
    routed = combine(outputs, torch.ones_like(weights) if p.weight_on_input else weights)
    shared = p.shared_layer()
    return routed if shared is None else routed + layer(shared)


def project_all(projection: Projection, experts: Tensor, v: Tensor, slots: Tensor) -> Tensor:
    """`v` [T, k or 1, in] through the local `experts` [T, k]: [T, k, out], with zeros where there is none."""
    coded = quantized(projection.input_quantization, v).expand(*experts.shape, -1)
    v, out = v.expand_as(coded), v.new_zeros(*experts.shape, projection.shape[1])
    for e in experts[experts >= 0].unique().tolist():
        token, choice = torch.where(experts == e)
        out[token, choice] = project(projection, e, v[token, choice], slots[token], coded[token, choice])
    return out


def project(projection: Projection, e: int, v: Tensor, slot: Tensor, coded: Tensor | None = None) -> Tensor:
    """Rows `v` [n, in] through local expert `e`, each with the adapter in its `slot` [n]."""
    out = (quantized(projection.input_quantization, v) if coded is None else coded) @ weight(projection, e).T
    if projection.bias is not None:
        out += projection.bias[e].double()
    if projection.lora_a is not None and projection.lora_b is not None:
        for s in slot[slot >= 0].unique().tolist():
            a, b = projection.lora_a[s, e].double(), projection.lora_b[s, e].double()
            rows = torch.where(slot == s)
            out[rows] += (v[rows] @ a.T) @ b.T
    return out


def activate(activation: Activation, gate: Tensor | None, up: Tensor) -> Tensor:
    """The formulas are in core/formulas.py."""
    return activation(None if gate is None else gate.double(), up.double())


def combine(outputs: Tensor, topk_weights: Tensor) -> Tensor:
    """The weighted sum of each token's expert outputs: [T, k, H] to [T, H]."""
    return torch.einsum("tkh,tk->th", outputs.double(), topk_weights.double())


def local_ids(topk_ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """The local expert of each pair, or −1 where it has none on this rank."""
    ids = topk_ids.long()
    return ids if expert_map is None else torch.where(ids >= 0, expert_map.long()[ids], -1)


def token_slots(token_slot: Tensor, slot_enabled: Tensor) -> Tensor:
    """The slot that applies to each token, or −1 for the base model."""
    enabled = torch.where(slot_enabled)[0]
    return torch.where(torch.isin(token_slot.long(), enabled), token_slot.long(), -1)
