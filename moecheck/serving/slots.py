"""Handing the adapters that vLLM loads to the layer.

vLLM scales and slices an adapter into its slot of a layer's buffers. Where the experts are ours, all those slots are
one piece of memory, from which the adapter is packed at once.
"""

from collections.abc import Callable
from typing import Any

from vllm.lora.layers.fused_moe import FusedMoE3DWithLoRA, FusedMoEWithLoRA

from moecheck.interpreter.patching import wrap
from moecheck.serving.experts import MoecheckExperts


def _experts_of(layer: Any) -> MoecheckExperts | None:
    experts = layer._moe_kernel.fused_experts
    return experts if isinstance(experts, MoecheckExperts) else None


def _with_one_slot(*names: str) -> Callable[..., None]:
    def create(original: Callable[..., None], layer: Any, slots: int, config: Any) -> None:
        if _experts_of(layer) is None:
            return original(layer, slots, config)
        original(layer, 1, config)
        for name in names:
            setattr(layer, name, tuple(each.expand(slots, -1, -1, -1) for each in getattr(layer, name)))
        layer.adapter_enabled = layer.adapter_enabled.bool()  # as the kernels read it
        return None

    return create


def _set_lora(original: Callable[..., None], layer: Any, index: int, *args: Any, **kwargs: Any) -> None:
    original(layer, index, *args, **kwargs)
    if experts := _experts_of(layer):
        buffers = layer.w13_lora_a_stacked, layer.w13_lora_b_stacked, layer.w2_lora_a_stacked + layer.w2_lora_b_stacked
        w13_a, w13_b, down = ([each[:1] for each in factors] for factors in buffers)
        experts.set_slot(index, w13_a, w13_b, down)


# vLLM tells these classes apart by their names, so subclasses would not do.
wrap(FusedMoEWithLoRA, "_create_lora_a_weights", _with_one_slot("w13_lora_a_stacked", "w2_lora_a_stacked"))
for _kind in (FusedMoEWithLoRA, FusedMoE3DWithLoRA):
    wrap(_kind, "_create_lora_b_weights", _with_one_slot("w13_lora_b_stacked", "w2_lora_b_stacked"))
    wrap(_kind, "set_lora", _set_lora)
