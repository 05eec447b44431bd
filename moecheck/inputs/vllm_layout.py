"""A `Problem` from tensors as vLLM's fused MoE takes them."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem, Projection
from moecheck.inputs.vllm_settings import input_rules, read_activation, with_quant_config
from moecheck.inputs.vllm_weights import decoded, format_of, gate_and_up, halves, projection

Factors = Tensor | Sequence[Tensor] | None


def from_vllm(
    hidden_states: Tensor,  # [T, H]
    w13: Tensor,  # [E_local, 2I, H], or I rows if ungated; with 4 bits uint8 [E_local, 2I, H/2], not swizzled
    w2: Tensor,  # [E_local, H, I]
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: str | Enum | Activation | Callable[..., Tensor] = "silu",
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
    weight_format: str | None = None,  # the tensors tell all but NF4
    w13_zp: Tensor | None = None,  # like the scales; for INT4 also two rows a byte
    w2_zp: Tensor | None = None,
    w13_global_scale: Tensor | None = None,  # of NVFP4, as a multiplier: [E_local], or [E_local, 2] for gate and up
    w2_global_scale: Tensor | None = None,
    input_quantization: str | InputQuantization | None = None,
    a1_scale: Tensor | float | None = None,  # of a static rule, as a multiplier
    a2_scale: Tensor | float | None = None,
    swiglu_limit: float | None = None,
    swiglu_alpha: float | None = None,
    swiglu_beta: float | None = None,
    activation_situ_beta: float | None = None,
    activation_situ_linear_beta: float | None = None,
    apply_router_weight_on_input: bool = False,
    global_num_experts: int = -1,
    quant_config: Any = None,  # vLLM's FusedMoEQuantConfig, for the arguments above that are not given
) -> Problem:
    """The rows of `w13` are gate's and then up's, or `interleaved` with gate even: the default for `swigluoai`.

    `hidden_states` is copied, so call this before a kernel that works in place.
    """
    given = dict(locals())
    if topk_ids.is_floating_point():
        raise InputError(f"topk_ids is {topk_ids.dtype}: topk_weights comes first, and then topk_ids")
    if hidden_states.ndim != 2 or w13.ndim != 3:
        raise InputError(f"w13 must be [E, 2I, H] and x [T, H]; got {list(w13.shape)} and {list(hidden_states.shape)}")
    if quant_config is not None:
        given = with_quant_config(given, quant_config)
    name = given["weight_format"] or format_of(w13, given["w13_scale"], hidden_states.shape[1])
    first, second = (_fields(given, stem, name) for stem in ("w13", "w2"))
    down = projection(second | {"lora_a": _slices(w2_lora_a)[0], "lora_b": _slices(w2_lora_b)[0]}, name)

    named = activation.value if isinstance(activation, Enum) else activation
    formula = read_activation(named, w13.shape[1] != down.shape[2], given)
    if interleaved is None:
        interleaved = formula.name == "swiglu_oai" and named != "swigluoai_uninterleave"
    gate, up = _first_projections(first, _slices(w13_lora_a), _slices(w13_lora_b), name, formula.gated, interleaved)

    slots = next((len(q.lora_a) for q in (up, gate, down) if q is not None and q.lora_a is not None), 0)
    if slots and token_lora_mapping is None:
        raise InputError("adapters need token_lora_mapping: each token's slot, or −1")
    none = torch.full(topk_ids.shape[:1], -1, device=topk_ids.device)
    p = Problem(
        *(hidden_states.detach().clone(), topk_ids.int(), topk_weights.float(), gate, up, down, formula),
        token_slot=(none if token_lora_mapping is None else token_lora_mapping).int(),
        slot_enabled=none.new_ones(slots).bool() if adapter_enabled is None else adapter_enabled[:slots].bool(),
        expert_map=None if expert_map is None else expert_map.int(),
        fp8_activations=fp8_activations,
        weight_on_input=apply_router_weight_on_input,
    )
    if global_num_experts not in (-1, p.experts):
        raise InputError(f"global_num_experts is {global_num_experts}, but w13 and expert_map make it {p.experts}")
    rules = input_rules(given["input_quantization"], given["a1_scale"], given["a2_scale"], up.format)
    return p.with_input_quantization(*rules)


def _fields(given: dict[str, Any], stem: str, weight_format: str | None) -> dict[str, Any]:
    """Of `w13` or `w2`, without adapters."""
    whole = given[f"{stem}_global_scale"]
    return decoded(weight_format, given[stem], given[f"{stem}_scale"], given[f"{stem}_zp"]) | {
        "bias": given[f"{stem}_bias"],
        "global_scales": whole[:, None] if whole is not None and whole.ndim == 1 else whole,
    }


def _first_projections(
    w13: dict[str, Any],
    a: list[Tensor | None],
    b: list[Tensor | None],
    weight_format: str | None,
    gated: bool,
    interleaved: bool,
) -> tuple[Projection | None, Projection]:
    if not gated:
        if len(a) + len(b) > 2:
            raise InputError("ungated experts have one slice of each of w13's factors")
        return None, projection(w13 | {"lora_a": a[0], "lora_b": b[0]}, weight_format)
    if w13["weight"].shape[1] % 2:
        raise InputError(f"w13 must be [E, 2I, H]; got {list(w13['weight'].shape)}")
    factors = zip(a * 2 if len(a) == 1 else a, halves(b[0], 2, interleaved) if len(b) == 1 else b, strict=True)
    gate, up = (
        projection(fields | {"lora_a": lora_a, "lora_b": lora_b}, weight_format)
        for fields, (lora_a, lora_b) in zip(gate_and_up(w13, interleaved), factors, strict=True)
    )
    return gate, up


def _slices(factors: Factors) -> list[Tensor | None]:
    slices: list[Tensor | None] = [factors] if factors is None or isinstance(factors, Tensor) else list(factors)
    if len(slices) not in (1, 2):
        raise InputError(f"an adapter's factor comes in one or two slices; got {len(slices)}")
    return slices
