"""SGLang's `MoeLoraRunner` on its Triton matmuls. It takes its plan for decoding; that for prefill is a tactic."""

from dataclasses import replace

from moecheck.core.supports import Supports
from moecheck.targets.sglang import calls, source_tree
from moecheck.targets.sglang.experts import ON_ANY_PATH, target

_MODULES = (
    "srt.lora.moe.runner",
    "srt.lora.moe.base_gemm_provider.triton",
    "kernels.ops.moe.ep_moe_kernels",
    "kernels.ops.lora.moe.activation_delta",
)
_SUPPORTS = Supports(
    dtypes=("bfloat16",),
    weight_formats=("plain",),
    activations=("silu", "silu_no_mul", "relu2_no_mul"),
    bias=False,
    shared_factors=True,
    excludes=ON_ANY_PATH,
)

TARGET = replace(target(calls.lora_runner, _SUPPORTS, *_MODULES, prefill=False), tactics={"prefill": {"prefill": True}})
if "cpu" in TARGET.devices:
    source_tree.allow_tables_on_the_cpu()
