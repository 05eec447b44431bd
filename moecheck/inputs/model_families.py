"""What a model's tensors and config do not say about its experts, by model_type.

benchmarks/families.py compares each entry with transformers' own experts.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Family:
    activation: str = "silu"  # where the config names none
    fixed: bool = False  # whether its code ignores the activation that the config names
    # For each parameter of the activation, its key in the config and its default. Without a limit it is plain SiLU.
    parameters: Mapping[str, tuple[str, float | None]] = field(default_factory=dict)
    interleaved: str | None = None  # the fused tensor in which the rows of gate and up alternate
    weight_on_input: bool = False
    has_vision_experts: bool = False  # they follow the text experts, under the same names
    refusal: str | None = None  # completes "its experts …"


_OAI = {"alpha": ("swiglu_alpha", 1.702), "limit": ("swiglu_limit", 7.0)}
_SOFT_CAPS = {"gate_cap": ("mlp_gate_softcap", 4.0), "up_cap": ("mlp_up_softcap", 25.0)}
_ORDINARY = """
    afmoe axk1 axk2 beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 dots3_note
    ernie4_5_moe exaone_moe flex_olmo flint glm4_moe glm4_moe_lite glm4v_moe glm_moe_dsa granitemoe granitemoe_swa
    granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 jamba jetmoe kimi_k2 kimi_linear kolibri1 kolibri1_1 laguna
    lara_mini longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 mistral4 mistral_large4 mixtral olmoe
    param2moe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe
    sarvam_mla sarvam_moe solar_open unlimited_ocr zaya
"""
_ENTRIES = {
    _ORDINARY: Family(),
    "aria lfm2_moe": Family(fixed=True),
    "bailing_hybrid": Family("swiglu_step", True, {"limit": ("expert_swiglu_limit_list", None)}),
    "deepseek_v4 glm5_next hy_v4 hy_v4_vl": Family("swiglu_clamped", True, {"limit": ("swiglu_limit", 10.0)}),
    "diffusion_gemma gemma4": Family("gelu_tanh"),
    "doge": Family(refusal="are single neurons, which are looked up in two embedding tables"),
    "ergo muse_spark": Family(refusal="each normalize their output before the weighted sum"),
    "ernie4_5_vl_moe": Family(has_vision_experts=True),
    "gpt_oss": Family("swiglu_oai", True, _OAI, interleaved="gate_up_proj"),
    "inkling": Family(interleaved="w13"),
    "inkling2 inkling2_loop": Family("situ", True, _SOFT_CAPS, interleaved="w13"),
    "llama4": Family(weight_on_input=True),
    "minimax_m3_vl openai_privacy_filter": Family("swiglu_oai", True, _OAI),
    "nemotron_h": Family("relu2_no_mul"),
    "nllb-moe switch_transformers": Family(refusal="use plain ReLU, in an encoder and a decoder that both have layers"),
    "step3p5": Family("swiglu_step", True, {"limit": ("swiglu_limits", None)}),
}
FAMILIES = {name: family for names, family in _ENTRIES.items() for name in names.split()}
