"""vLLM's routed experts, with the layer in place of its back end wherever the layer can take them.

vLLM's own quantization method still makes the parameters and loads the checkpoint. Only what it does next is replaced.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.fused_moe_modular_method import FusedMoEModularMethod
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from moecheck import __version__
from moecheck.core.case import MAX_SLOTS
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.interpreter.patching import wrap
from moecheck.optimized.aligning import MAX_EXPERTS
from moecheck.optimized.limits import require_activation
from moecheck.serving import SETTING, weights
from moecheck.serving.experts import MoecheckExperts

_LOG = init_logger("vllm.moecheck")  # under vLLM's, so that its lines are shown
_DECIDING = ("__init__", "_get_quant_method", "forward_modular")


def _get_quant_method(original: Callable[..., Any], layer: Any, *args: Any) -> Any:
    method, config = original(layer, *args), get_current_vllm_config()
    if reason := refusal(layer, method, config):
        _LOG.warning_once("moecheck leaves routed experts to vLLM, since %s.", reason)
        return method
    config.additional_config["moecheck"] = __version__  # compiled graphs are cached by this, and hold the padding
    lora = config.lora_config
    slots, rank = (lora.max_loras, lora.max_expert_lora_rank or lora.max_lora_rank) if lora else (0, 0)
    method.experts_cls = MoecheckExperts
    method.maybe_roundup_sizes = functools.partial(_sizes, type(method).__name__)
    method.process_weights_after_loading = functools.partial(_take_over, slots=slots, rank=rank)
    method.supports_pre_processed_weights = False
    return method


def refusal(layer: Any, method: Any, config: Any) -> str | None:
    parallel, lora, offload = layer.moe_config.moe_parallel_config, config.lora_config, config.offload_config
    try:
        require_activation(weights.activation_of(layer))
    except (InputError, Unsupported) as error:
        return str(error)
    own_ways = (getattr(type(layer), name) is not getattr(RoutedExperts, name) for name in _DECIDING)
    obstacles = {
        f"{type(layer).__name__} has its own way to run them": any(own_ways),
        "they are split by data, context or sequence": parallel.dp_size * parallel.pcp_size * parallel.sp_size > 1,
        "load balancing moves them": parallel.enable_eplb,
        "a shared expert is fused into them": layer.expert_map_manager.num_fused_shared_experts,
        "vLLM's back end pads them by itself": method.skip_forward_padding or method.has_unpadded_output,
        "sleep mode reloads them": config.model_config and config.model_config.enable_sleep_mode,
        "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        f"there are over {MAX_EXPERTS}": layer.global_num_experts > MAX_EXPERTS,
        f"--max-loras is over {MAX_SLOTS}": lora and lora.max_loras > MAX_SLOTS,
        "their adapters are fully sharded": lora and lora.fully_sharded_loras,
    }
    return weights.refusal(method, layer.params_dtype) or next((why for why, has in obstacles.items() if has), None)


def _sizes(method_name: str, hidden: int, intermediate: int, *_: Any) -> tuple[int, int]:
    """The layer needs no padding. gpt-oss's loader gives each rank whole blocks."""
    return hidden, intermediate + -intermediate % MXFP4_BLOCK * (method_name == weights.GPT_OSS)


def _take_over(layer: Any, slots: int, rank: int) -> None:
    method = layer.quant_method
    if method.moe_kernel is not None:
        raise NotImplementedError(f"moecheck's experts cannot reload their weights. Start vLLM without {SETTING}")
    p = weights.read(layer)
    experts = MoecheckExperts(layer.moe_config, p, slots, rank, weights.is_interleaved(layer))
    # A call reads only the number of experts from these. Code that would read more fails, and gets no wrong values.
    stored = [name for name, _ in layer.named_parameters(recurse=False) if name.startswith(("w13_", "w2_"))]
    for name in {*stored, "w13_weight", "w2_weight"}:
        setattr(layer, name, torch.nn.Parameter(p.x.new_empty(p.local_experts, 0, 0), requires_grad=False))
    method.moe_quant_config = experts.quant_config
    method.moe_kernel = FusedMoEKernel(MoEPrepareAndFinalizeNoDPEPModular(), experts)
    layer._replace_quant_method(FusedMoEModularMethod(method, method.moe_kernel))
    _LOG.info_once(
        "moecheck serves routed experts: %s weights, with its %s kernels.", p.up.format, experts.layer.kernels
    )


# Models such as gpt-oss have subclasses, which a replacement that is registered for this class would miss.
wrap(RoutedExperts, "_get_quant_method", _get_quant_method)
