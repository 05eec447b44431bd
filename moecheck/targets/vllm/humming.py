"""vLLM's experts on Humming: weights in 4 or 8 bits, inputs in 16, and no adapters."""

import importlib.util
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import InputError
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem
from moecheck.targets.vllm import library
from moecheck.targets.vllm.checkpoint_weights import as_checkpoint
from moecheck.targets.vllm.experts import moe_config, vllm_target
from moecheck.targets.vllm.humming_tables import compile_only_what_runs
from moecheck.targets.vllm.library import MOE, QUANTIZATION, find
from moecheck.targets.vllm.weights import Weights

library.start()
if not importlib.util.find_spec("humming"):
    raise InputError("Humming was not found: `pip install humming-kernels`")
compile_only_what_runs()
_INDEXED: Any = find("HummingIndexedExperts", f"{MOE}.experts.fused_humming_moe")


class HummingExperts(_INDEXED):
    def get_global_valid_shape_m(self, topk_ids: Tensor) -> int:
        """What it is with no data parallelism. vLLM asks the engine's forward context, and there is none."""
        return topk_ids.numel()


def _pack(p: Problem) -> tuple[Any, Any, Any]:
    config, tensors = as_checkpoint(p)
    if "w13_bias" in tensors:  # past the first rank of tensor parallelism, vLLM has zeros for down's
        tensors.setdefault("w2_bias", p.x.new_zeros(p.local_experts, p.hidden))
    layer: Any = torch.nn.Module()
    layer.moe_config, layer.params_dtype = moe_config(p), p.x.dtype
    for name, tensor in tensors.items():
        layer.register_parameter(name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    find("convert_to_humming_moe_kernel_format", f"{QUANTIZATION}.humming.moe")(
        layer,
        quant_config=config,
        input_schema=find("HummingInputSchema", "utils.humming")(),
        allow_input_schema_fallback=False,
    )
    return layer.w13_weight, layer.w2_weight, find("get_humming_moe_quant_config", f"{QUANTIZATION}.humming.moe")(layer)


TARGET = replace(
    vllm_target(
        HummingExperts,
        Weights(_pack),
        Precision(set(USUAL_PLACES) - {"partial_sum"}),
        dtypes=("bfloat16", "float16"),
        weight_formats=("mxfp4", "mxfp8", "nvfp4", "int4", "int8"),
        group_sizes=(32, 64, 128),
        zero_points=True,
        hidden_multiple=32,
        intermediate_multiple=32,
        weight_on_input=False,
        activation_parameters=True,
        repeated_ids=True,
        excludes={
            "scales that are powers of two go with bfloat16": {"weight_format": ("mxfp4", "mxfp8"), "dtype": "float16"},
            "interleaved, gate and up have one global scale": {
                "activation": "swiglu_oai",
                "unequal_global_scales": True,
            },
        },
    ),
    source=library.source(),
)
