"""A problem as the tensors and settings that SGLang's layer would hold."""

from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.layouts import grown, joined, joined_projection, packed_zeros, padded, unsigned
from moecheck.core.problem import Problem, Projection


def arguments(p: Problem) -> tuple[dict[str, Tensor], dict[str, Any]]:
    rule = p.up.input_quantization
    if rule and rule.name == "fp8-group":
        p = padded(p, 1, FP8_BLOCK)  # or gate and up would share a block of scales
    # Two models have this activation. gpt-oss has biases, and interleaves gate and up; MiniMax-M3 does neither.
    is_interleaved = p.activation.name == "swiglu_oai" and p.up.bias is not None
    first = joined_projection(p, is_interleaved)
    tensors = {
        "x": p.x,
        "topk_ids": p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids].masked_fill(p.topk_ids < 0, -1),
        "topk_weights": p.topk_weights,
        **_weights("13", first),
        **_weights("2", p.down),
        **(_adapters(p, is_interleaved) if p.slots and p.rank else {}),
    }
    config = {
        "num_experts": p.experts,
        "num_local_experts": p.local_experts,
        "apply_router_weight_on_input": p.weight_on_input,
        "is_gated": p.activation.gated,
        "gate_up_interleaved": is_interleaved,
        **_activation(p.activation),
    }
    return tensors, {"config": config, "quantization": _quantization(first), "shared_outer": p.shared_factors}


def _activation(a: Activation) -> dict[str, Any]:
    if a.name == "swiglu_oai":
        return {"activation": "silu", "gemm1_alpha": a.alpha, "gemm1_clamp_limit": a.limit}
    if a.name == "swiglu_step":
        return {"activation": "silu", "gemm1_clamp_limit": a.limit}
    if a.name == "situ":
        return {"activation": "situ", "gemm1_alpha": a.gate_cap, "gemm1_clamp_limit": a.up_cap or None}
    return {"activation": a.curve}


def _weights(number: str, q: Projection) -> dict[str, Tensor]:
    rule = q.input_quantization
    is_weight_only = q.storage.has_groups and rule is None
    tensors = {
        f"w{number}_weight": unsigned(q.weight) if is_weight_only else q.weight,
        f"w{number}_scale": q.scales if q.scales is None or is_weight_only else q.scales.float(),
        f"w{number}_zp": packed_zeros(q),
        f"b{number}": q.bias,
    }
    if rule and rule.scaling == "static":
        tensors[f"a{number}_scale"] = torch.tensor([rule.scale], device=q.weight.device)
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _quantization(q: Projection) -> dict[str, Any]:
    if q.scales is None:
        return {}
    if (rule := q.input_quantization) is None:
        bits, group = 8 // q.storage.packing, q.shape[2] // q.scales.shape[2]
        return {f"use_{q.format}_w{bits}a16": True, "block_shape": [0, group]}
    settings: dict[str, Any] = {f"use_{rule.codes}_w8a8": True, "per_channel_quant": not rule.group}
    if rule.group:  # our INT8 weights have scales for each row, and FP8 for each block of rows
        settings["block_shape"] = [1 if rule.codes == "int8" else rule.group, rule.group]
    return settings


def _adapters(p: Problem, is_interleaved: bool) -> dict[str, Tensor]:
    """As its memory pool holds them. Tokens with no adapter have a slot too, whose rank is 0."""
    slots = p.slots + bool((p.token_slot < 0).any())
    gate: Any = p.gate
    up: Any = p.up
    down: Any = p.down
    stored = slice(1 if p.shared_factors else None)  # the experts of a factor that all may share
    factors = {
        "gate_up_lora_a": joined(gate and gate.lora_a, up.lora_a, 2, interleaved=False)[:, stored],
        "gate_up_lora_b": joined(gate and gate.lora_b, up.lora_b, 2, is_interleaved),
        "down_lora_a": down.lora_a,
        "down_lora_b": down.lora_b[:, stored],
    }
    return {name: grown(each, slots, *each.shape[1:]).contiguous() for name, each in factors.items()} | {
        "lora_ranks": grown(p.slot_enabled.int() * p.rank, slots),
        "token_slot": p.token_slot.masked_fill(p.token_slot < 0, p.slots),
    }
