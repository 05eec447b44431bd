"""A problem as the layer of a served model, and what such a layer says of itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moecheck.core.bare_call import BareCall
from moecheck.core.errors import Unsupported
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem
from moecheck.inputs.vllm_settings import config_rule, input_rules
from moecheck.targets.vllm import calls
from moecheck.targets.vllm.activations import in_halves
from moecheck.targets.vllm.checkpoint_weights import by_expert
from moecheck.targets.vllm.marlin_weights import with_one_global_scale
from moecheck.targets.vllm.schemes import Scheme
from moecheck.targets.vllm.weights import group_size

# Marlin decodes weights to 16 bits. FP8 products with no block scales stay on the tensor cores for the whole sum.
PRECISION = Precision({*USUAL_PLACES, "weight"}, tf32=True, fp8_span=2**17, fp8_group_span=128)
BUFFER_RANKS = (8, 16, 32, 64, 128, 256)


def kernel_of(layer: Any) -> Any:
    """Of vLLM's `RoutedExperts`."""
    return layer.quant_method.moe_kernel.fused_experts


def rules_of(layer: Any) -> tuple[InputQuantization, InputQuantization] | None:
    """How its kernel quantizes x, and down's input."""
    if hasattr(kernel := kernel_of(layer), "input_rules"):
        return kernel.input_rules
    config = kernel.quant_config
    if config.quant_dtype == torch.float8_e4m3fn and config.block_shape is not None:
        from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

        rule = InputQuantization(config.block_shape[1], scaling="ceil" if is_deep_gemm_e8m0_used() else "float")
        return rule, rule
    name = config_rule(config)
    scales = (config.a1_scale, config.a2_scale) if name.endswith("static") else (None, None)
    first, second = input_rules(name, scales[0], scales[1], weight_family="")
    return (first, second) if first and second else None


def bare_call(scheme: Scheme, back_end: str, p: Problem) -> BareCall:
    activation, parameters = in_halves(p.activation)
    group = group_size(p.up) if p.up.storage.has_groups else 0
    rank = next(size for size in BUFFER_RANKS if size >= p.rank)
    settings = {
        "moe_backend": back_end,
        "quantization_config": scheme.config(group, has_zeros=p.up.zeros is not None) if scheme.container else None,
        "lora": {"max_loras": p.slots, "max_lora_rank": rank} if p.slots and p.rank else None,
        "layer": {
            "num_experts": p.experts,
            "top_k": p.top_k,
            "hidden_size": p.hidden,
            "intermediate_size": p.intermediate,
            "activation": activation,
            "apply_router_weight_on_input": p.weight_on_input,
            "ckpt_names": ("gate_proj", "down_proj", "up_proj") if p.gate else ("up_proj", "down_proj", None),
            **parameters,
        },
    }
    stored = {f"experts.{name}": tensor for name, tensor in by_expert(with_one_global_scale(p), scheme.container)}
    return BareCall(calls.call_once, stored | _factors(p) | _batch(p), settings, (calls.one_rank, calls.Served))


class ServedLayer:
    shares_its_workspace = True  # with all earlier layers, so a benchmark cannot tell its size

    def __init__(self, scheme: Scheme, back_end: str, p: Problem) -> None:
        call = bare_call(scheme, back_end, p)
        try:
            self.served = calls.Served(call.tensors, call.settings)
        except (ValueError, NotImplementedError, AssertionError, ImportError) as error:
            # A layer that vLLM will not build gives no wrong result: a server would not start.
            raise Unsupported(" ".join(str(error).split())[:300] or f"vLLM raised {type(error).__name__}") from error

    def set_adapters(self, p: Problem) -> None:
        self.served.set_adapters(_factors(p) | _batch(p))

    def __call__(self, p: Problem) -> Tensor:
        return self.served(_batch(p))

    def bound(self, p: Problem) -> tuple[Tensor, Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """For timing."""
        x, call = self.served.bound(_batch(p))
        return x, call, lambda output: output[:, : p.hidden]


def _factors(p: Problem) -> dict[str, Tensor]:
    projections = {"w1": p.gate or p.up, "w2": p.down, "w3": p.up}
    found = {f"{name}.{part}": getattr(q, part) for name, q in projections.items() for part in ("lora_a", "lora_b")}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _batch(p: Problem) -> dict[str, Tensor]:
    return {name: getattr(p, name) for name in ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled")}
