"""vLLM's Marlin experts: weights in 4 or 8 bits, and inputs in 16."""

from typing import Any

from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.targets.vllm.adapters import is_recent
from moecheck.targets.vllm.experts import vllm_target
from moecheck.targets.vllm.library import MOE, find, start
from moecheck.targets.vllm.marlin_weights import ONE_GLOBAL_SCALE

_SINCE_0_35: dict[str, Any] = {
    "weight_formats": ("mxfp4", "mxfp8", "nvfp4", "int4", "int8"),
    "dtypes": ("bfloat16", "float16"),
    "zero_points": True,
    "activation_parameters": True,
    "repeated_ids": True,
    "excludes": {
        **ONE_GLOBAL_SCALE,
        "scales that are powers of two go with bfloat16": {"weight_format": ("mxfp4", "mxfp8"), "dtype": "float16"},
        "vLLM gives NVFP4 no biases": {"weight_format": "nvfp4", "bias": True},
        "Marlin's INT8 has no zero points": {"weight_format": "int8", "zero_points": True},
    },
}

start()
TARGET = vllm_target(
    find("MarlinExperts", f"{MOE}.experts.marlin_moe", f"{MOE}.fused_marlin_moe"),
    "marlin",
    Precision(set(USUAL_PLACES) - {"partial_sum"}),
    **(_SINCE_0_35 if is_recent() else {}),
)
