"""SGLang's two paths that add adapters between the kernels of its Triton experts."""

from dataclasses import replace

from moecheck.targets.sglang import calls
from moecheck.targets.sglang.experts import SUPPORTS, target

_MODULES = (
    "srt.lora.lora_moe_runners",
    "kernels.ops.lora.moe.fused_moe_lora_kernel",
    "kernels.ops.lora.moe.virtual_experts",
)
_SUPPORTS = replace(
    SUPPORTS,
    max_slots=None,
    shared_a=True,
    shared_factors=True,
    excludes={
        **SUPPORTS.excludes,
        "without adapters SGLang takes the path of sglang-experts": {"slots": 0},
        "gpt-oss has one A for gate and up": {"activation": "swiglu_oai", "bias": True, "shared_a": False},
    },
)

CLASSIC = target(calls.lora_hooks, _SUPPORTS, *_MODULES, virtual_experts=False)
VIRTUAL = target(calls.lora_hooks, _SUPPORTS, *_MODULES, virtual_experts=True)
