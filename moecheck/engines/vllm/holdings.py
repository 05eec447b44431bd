"""What one of vLLM's layers holds: its base weights, and a token's adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.engines.calls import Held
from moecheck.inputs.vllm_layout import from_vllm
from moecheck.serving import EXPERTS_CLASS
from moecheck.targets.vllm.served import kernel_of

_AS_LOADED = ("TritonExperts",)  # with their subclasses. Other back ends repack, and may keep the shapes


def can_be_read(layer: Any) -> bool:
    """Our own plugin packs the adapters too."""
    return type(kernel_of(layer)).__name__ != EXPERTS_CLASS


def held_by(layer: Any, experts: Sequence[int], token: int) -> Held:
    """The adapter is the one in the slot that the kernel was told to use for that token."""
    return Held(_base(layer, list(experts)), _factors(layer, list(experts), token))


def _base(layer: Any, experts: list[int]) -> dict[str, Projection] | None:
    kernel = kernel_of(layer)
    if not any(kind.__name__ in _AS_LOADED for kind in type(kernel).__mro__):
        return None
    config, w13, w2 = kernel.quant_config, layer.w13_weight.detach()[experts], layer.w2_weight.detach()[experts]
    stored = {"w13_scale": "w1_scale", "w2_scale": "w2_scale", "w13_zp": "w1_zp", "w2_zp": "w2_zp"}
    stored |= {"w13_bias": "w1_bias", "w2_bias": "w2_bias"}
    found = {ours: getattr(config, theirs) for ours, theirs in stored.items()}
    tensors: dict[str, Any] = {name: each.detach()[experts] for name, each in found.items() if each is not None}
    x, ids = w2.new_zeros(0, w2.shape[1], dtype=layer.params_dtype), w2.new_zeros(0, 1, dtype=torch.int32)
    activation = "silu" if layer.moe_config.is_act_and_mul else "silu_no_mul"
    try:
        p = from_vllm(
            x, w13, w2, ids.float(), ids, activation=activation, interleaved=_is_interleaved(layer), **tensors
        )
    except InputError:
        return None
    return p.projections


def _factors(layer: Any, experts: list[int], token: int) -> dict[str, tuple[Tensor, Tensor]]:
    if (context := getattr(kernel_of(layer), "_lora_context", None)) is None:
        return {}
    slot = int(context.punica_wrapper.token_mapping_meta.token_lora_mapping[token])
    if slot < 0 or not context.adapter_enabled[slot]:
        return {}

    def chosen(stacked: Sequence[Tensor]) -> list[Tensor]:
        return [each[slot].expand(layer.local_num_experts, -1, -1)[experts] for each in stacked]

    a, b = chosen(context.w13_lora_a_stacked), chosen(context.w13_lora_b_stacked)
    names = ("gate", "up") if layer.moe_config.is_act_and_mul else ("up",)
    if len(b) < len(names):
        a, b = a * 2, list(split_gate_up(b[0], _is_interleaved(layer)))
    a, b = a + chosen(context.w2_lora_a_stacked), b + chosen(context.w2_lora_b_stacked)
    config = layer.moe_config
    H = config.hidden_dim_unpadded or config.hidden_dim
    I = config.intermediate_size_per_partition_unpadded or config.intermediate_size_per_partition
    sizes = [(I, H)] * len(names) + [(H, I)]
    return {
        name: (first[:, :, :inputs], second[:, :outputs])
        for name, first, second, (outputs, inputs) in zip((*names, "down"), a, b, sizes, strict=True)
    }


def _is_interleaved(layer: Any) -> bool:
    return layer.activation.value == "swigluoai"
