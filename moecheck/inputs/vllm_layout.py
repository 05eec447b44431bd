"""A `Problem` from tensors as vLLM's fused MoE takes them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation, as_activation
from moecheck.core.errors import InputError
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Problem, Projection

Factors = Tensor | Sequence[Tensor] | None


def from_vllm(
    hidden_states: Tensor,  # [T, H]
    w13: Tensor,  # [E_local, 2I, H]; for MXFP4 uint8 [E_local, 2I, H/2], not swizzled
    w2: Tensor,  # [E_local, H, I]
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | Activation | Callable[..., Tensor] = "silu",
    w13_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w13_bias: Tensor | None = None,
    w2_bias: Tensor | None = None,
    w13_lora_a: Factors = None,  # [L, E_local, R, H]: one for gate and one for up, or one for both
    w13_lora_b: Factors = None,  # two of [L, E_local, I, R], or one of [L, E_local, 2I, R]
    w2_lora_a: Factors = None,
    w2_lora_b: Factors = None,
    token_lora_mapping: Tensor | None = None,  # [T], −1 for none
    adapter_enabled: Tensor | None = None,  # [L] or [L + 1]; by default all are
    expert_map: Tensor | None = None,
    fp8_activations: bool = False,
    interleaved: bool | None = None,
    weight_format: str | None = None,  # plain, FP8 and MXFP4 weights need not give it
) -> Problem:
    """The rows of `w13` are gate's and then up's, or `interleaved` with gate even: the default for `swigluoai`.

    `hidden_states` is copied, so call this before a kernel that works in place.
    """
    if topk_ids.is_floating_point():
        raise InputError(f"topk_ids is {topk_ids.dtype}: topk_weights comes first, and then topk_ids")
    activation = as_activation("swiglu_oai" if activation == "swigluoai" else activation)
    if interleaved is None:
        interleaved = activation.name == "swiglu_oai"
    if w13.ndim != 3 or w13.shape[1] % 2:
        raise InputError(f"w13 must be [E, 2I, H]; got {list(w13.shape)}")

    def halves(tensor: Tensor | None, dim: int) -> Sequence[Tensor | None]:
        if tensor is not None and tensor.ndim <= dim:
            raise InputError(f"a tensor of shape {list(tensor.shape)} has no dimension for the rows of w13")
        if tensor is None or tensor.shape[dim] == 1:  # one scale for both
            return tensor, tensor
        if tensor.shape[dim] % 2:
            raise InputError(f"a tensor of shape {list(tensor.shape)} cannot be split between gate and up")
        return [part.contiguous() for part in split_gate_up(tensor, bool(interleaved), dim)]

    a, b = _slices(w13_lora_a), _slices(w13_lora_b)
    both: dict[str, Sequence[Any]] = {
        "weight": halves(w13, 1),
        "scales": halves(_scales(w13, w13_scale), 1),
        "bias": halves(w13_bias, 1),
        "lora_a": a * 2 if len(a) == 1 else a,
        "lora_b": halves(b[0], 2) if len(b) == 1 else b,
    }
    gate, up = (
        Projection(**{name: pair[half] for name, pair in both.items()}, weight_format=weight_format) for half in (0, 1)
    )
    down = Projection(
        weight=w2,
        scales=_scales(w2, w2_scale),
        bias=w2_bias,
        lora_a=_slices(w2_lora_a)[0],
        lora_b=_slices(w2_lora_b)[0],
        weight_format=weight_format,
    )

    slots = next((len(q.lora_a) for q in (gate, down) if q.lora_a is not None), 0)
    if slots and token_lora_mapping is None:
        raise InputError("adapters need token_lora_mapping: each token's slot, or −1")
    none = torch.full(topk_ids.shape[:1], -1, device=topk_ids.device)
    return Problem(
        *(hidden_states.detach().clone(), topk_ids.int(), topk_weights.float(), gate, up, down, activation),
        token_slot=(none if token_lora_mapping is None else token_lora_mapping).int(),
        slot_enabled=none.new_ones(slots).bool() if adapter_enabled is None else adapter_enabled[:slots].bool(),
        expert_map=None if expert_map is None else expert_map.int(),
        fp8_activations=fp8_activations,
    )


def _slices(factors: Factors) -> list[Tensor | None]:
    slices: list[Tensor | None] = [factors] if factors is None or isinstance(factors, Tensor) else list(factors)
    if len(slices) not in (1, 2):
        raise InputError(f"an adapter's factor comes in one or two slices; got {len(slices)}")
    return slices


def _scales(weight: Tensor, scales: Tensor | None) -> Tensor | None:
    """Float scales for a whole tensor come as [E], or [E, 2] for gate and up; those for each row as [E, out]."""
    if scales is None or weight.dtype == torch.uint8:
        return scales
    return scales.float().reshape(*scales.shape, *[1] * (3 - scales.ndim))
