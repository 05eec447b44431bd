"""vLLM's Triton experts, with their subclass for integer groups. Without a GPU they run in the interpreter."""

from dataclasses import replace
from typing import Any

import torch

from moecheck.core.formats.base import WHOLE_ROW
from moecheck.core.formats.fp8 import FP8_FORMATS, UE8M0_FORMAT
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem
from moecheck.core.target import Layer, PreparedTarget
from moecheck.targets.vllm.adapters import is_recent
from moecheck.targets.vllm.experts import vllm_target
from moecheck.targets.vllm.library import MOE, find
from moecheck.targets.vllm.weights import GROUPED, is_dense

# FP8 products with no block scales stay on the tensor cores for the whole sum. The interpreter sums them in float32.
_FP8_SPAN = 2**17 if torch.cuda.is_available() else Precision.fp8_span
_ROUNDS = set(USUAL_PLACES) - {"partial_sum"}  # the top-k sum is float32
_PRECISION = Precision(_ROUNDS, tf32=True, fp8_span=_FP8_SPAN, fp8_group_span=128)
_MODULES = (f"{MOE}.experts.triton_moe", f"{MOE}.fused_moe")

_FP8_ROWS, _FP8_BLOCKS, _INTEGERS = FP8_FORMATS[:2], ("fp8-block", UE8M0_FORMAT), ("int4", "int8")
_FORMATS = ("plain", *_FP8_ROWS, *_FP8_BLOCKS, *_INTEGERS)
_INT8_RULES = ("int8-token", "int8-tensor", "int8-static")
# Rules for the inputs, and the weights that they go with.
_PAIRS = {
    ("fp8-token", "fp8-tensor", "fp8-static"): _FP8_ROWS,
    ("fp8-group", "fp8-group-ue8m0"): _FP8_BLOCKS,
    _INT8_RULES: ("int8",),
}
_IN_GROUPS = {"weight_format": _INTEGERS, "group_size": {"min": 1}}
_EXCLUDES: dict[str, dict[str, Any]] = {
    **{
        f"inputs in {' or '.join(rules)} go with {' or '.join(formats)} weights": {
            "input_quantization": rules,
            "weight_format": tuple(each for each in _FORMATS if each not in formats),
        }
        for rules, formats in _PAIRS.items()
    },
    "INT8 inputs go with a scale for each whole row of the weights": _IN_GROUPS | {"input_quantization": _INT8_RULES},
    "INT8 inputs with dynamic scales go with bfloat16": {
        "input_quantization": ("int8-token", "int8-tensor"),
        "dtype": ("float16", "float32"),
    },
    "vLLM refuses adapters with static INT8": {"input_quantization": "int8-static", "slots": {"min": 1}},
    "with static INT8 vLLM weights the first matmul's result, and not its input": {
        "input_quantization": "int8-static",
        "weight_on_input": True,
    },
    "INT4 needs groups": {"weight_format": "int4", "group_size": WHOLE_ROW},
    "zero points need groups": {"zero_points": True, "group_size": WHOLE_ROW},
    "integer weights in groups take no biases": _IN_GROUPS | {"bias": True},
    "integer weights in groups take no SiTU": _IN_GROUPS | {"activation": "situ"},
}
# The interpreter would pass these, since it has no descriptors of adapters, no shared memory and no CUDA errors.
_WITH_ADAPTERS = {"slots": {"min": 1}}
_FAIL_ON_A_GPU_ALONE: dict[str, dict[str, Any]] = {
    "only a GPU shows what vLLM does with adapters on such an H": _WITH_ADAPTERS | {"hidden": {"not_multiple_of": 8}},
    "only a GPU shows what vLLM does with adapters on such an I": _WITH_ADAPTERS
    | {"local_intermediate": {"not_multiple_of": 8}},
    "only a GPU shows what vLLM does with adapters and int64 ids": _WITH_ADAPTERS | {"indices": "int64"},
    "only a GPU shows what vLLM does with an empty batch in FP8": {"weight_format": _FP8_ROWS, "empty_call": True},
    "only a GPU shows what vLLM does with float32 adapters of this rank": {
        "dtype": "float32",
        "rank": {"min": 65, "max": 128},
    },
}


def _target(dual_stream: bool) -> PreparedTarget:
    common: dict[str, Any] = {"precision": _PRECISION, "dual_stream": dual_stream, "runs_from_source": True}
    if not is_recent():
        return vllm_target(find("TritonExperts", *_MODULES), **common)
    dense = vllm_target(
        find("TritonExperts", *_MODULES),
        **common,
        weight_formats=_FORMATS,
        zero_points=True,
        input_quantizations=("none", *(rule for rules in _PAIRS for rule in rules)),
        activation_parameters=True,
        repeated_ids=True,
        excludes=_EXCLUDES | ({} if torch.cuda.is_available() else _FAIL_ON_A_GPU_ALONE),
    )
    grouped = vllm_target(find("TritonWNA16Experts", *_MODULES), GROUPED, **common)

    def prepare(p: Problem) -> Layer:
        return (dense if is_dense(p) else grouped).prepare(p)

    return replace(dense, prepare=prepare)


TARGET = _target(dual_stream=False)
DUAL_STREAM = replace(_target(dual_stream=True), devices=("cuda",))
