"""What one of SGLang's layers holds: its runner, its rule for inputs, its base weights, and a token's adapter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.engines.calls import Held
from moecheck.inputs.vllm_layout import from_vllm
from moecheck.inputs.vllm_settings import input_rules

TRITON_RUNNERS = ("triton", "lora_triton")  # they take weights as they were loaded


def unwrapped(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def runner_of(module: Any) -> str:
    """As `--moe-runner-backend` names it."""
    kind = getattr(module, "_lora_runner_backend", None) or getattr(unwrapped(module).runner, "runner_backend", None)
    return kind.value if kind else "built-in"


def rules_of(module: Any) -> tuple[InputQuantization, InputQuantization] | None:
    """How its kernel quantizes x, and down's input."""
    experts, runner = unwrapped(module), runner_of(module)
    if experts.quant_config is None or "marlin" in runner:
        return None
    if (info := _triton_weights(module)) is None or info.use_mxfp8:
        raise InputError(f"it is not known how the {runner} runner quantizes its inputs")
    if not (info.use_fp8_w8a8 or info.use_int8_w8a8):
        return None
    codes, scales = "fp8" if info.use_fp8_w8a8 else "int8", (info.a13_scale, info.a2_scale)
    if info.block_shape:
        if codes != "fp8" or info.w2_block_shape:
            raise InputError("its inputs are quantized in groups, by a rule that cannot be followed")
        return InputQuantization(info.block_shape[1]), InputQuantization(info.block_shape[1])
    scaling = "static" if scales[0] is not None else "token" if info.per_channel_quant else "tensor"
    first, second = input_rules(f"{codes}-{scaling}", scales[0], scales[1], weight_family="")
    return (first, second) if first and second else None


def held_by(module: Any, experts: Sequence[int], token: int) -> Held:
    """The adapter is the one in the slot that the kernel was told to use for that token."""
    return Held(_base(module, list(experts)), _factors(module, list(experts), token))


def _triton_weights(module: Any) -> Any:
    method = unwrapped(module).quant_method
    if runner_of(module) not in TRITON_RUNNERS or not hasattr(method, "get_triton_quant_info"):
        return None
    return method.get_triton_quant_info(unwrapped(module))


def _base(module: Any, experts: list[int]) -> dict[str, Projection] | None:
    if (info := _triton_weights(module)) is None:
        return None
    config, w13, w2 = module.moe_runner_config, info.w13_weight.detach()[experts], info.w2_weight.detach()[experts]
    found = {name: getattr(info, name) for name in ("w13_scale", "w2_scale", "w13_zp", "w2_zp")}
    found |= {"w13_bias": info.b13, "w2_bias": info.b2}
    tensors: dict[str, Any] = {name: each.detach()[experts] for name, each in found.items() if each is not None}
    x, ids = w2.new_zeros(0, w2.shape[1], dtype=config.params_dtype), w2.new_zeros(0, 1, dtype=torch.int32)
    activation = "silu" if config.is_gated else "silu_no_mul"
    interleaved = _is_interleaved(config) or info.fuse_swiglu_interleaved
    try:
        return from_vllm(
            x, w13, w2, ids.float(), ids, activation=activation, interleaved=interleaved, **tensors
        ).projections
    except InputError:
        return None


def _factors(module: Any, experts: list[int], token: int) -> dict[str, tuple[Tensor, Tensor]]:
    if not getattr(module, "set_lora", False) or (batch := module.lora_backend.batch_info) is None:
        return {}
    is_new_runner = runner_of(module).startswith("lora_")
    slot = int((batch.token_slots if is_new_runner else batch.moe_lora_info.token_lora_mapping)[token])
    if slot < 0 or not (is_new_runner or batch.moe_lora_info.adapter_enabled[slot]):
        return {}

    def chosen(name: str) -> Tensor:
        return getattr(module, f"{name}_weights")[slot].expand(module.num_local_experts, -1, -1)[experts]

    a, b, config = chosen("gate_up_lora_a"), chosen("gate_up_lora_b"), module.moe_runner_config
    down = {"down": (chosen("down_lora_a"), chosen("down_lora_b"))}
    if not config.is_gated:
        return {"up": (a, b)} | down
    a_sides = a.chunk(2, 1) if a.shape[1] > b.shape[2] else (a, a)
    sides = zip(a_sides, split_gate_up(b, _is_interleaved(config)), strict=True)
    return dict(zip(("gate", "up"), sides, strict=True)) | down


def _is_interleaved(config: Any) -> bool:
    """As the base weights are. An adapter's B is added to their product, row for row."""
    return config.gemm1_alpha is not None and config.gate_up_interleaved
