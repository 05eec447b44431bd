"""Small models of each family, made by transformers itself."""

import torch
import transformers

from moecheck import Router

E, K, H, I = 16, 3, 64, 96
_COMMON = {
    "hidden_size": H,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": K,
    "vocab_size": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_DEEPSEEK = {"n_routed_experts": E, "moe_intermediate_size": I, "intermediate_size": I, "first_k_dense_replace": 1}
_DEEPSEEK |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "q_lora_rank": 16, "kv_lora_rank": 16}
FAMILIES = {
    "gpt_oss": ({"num_local_experts": E, "intermediate_size": I, "head_dim": 32}, Router(K)),
    "mixtral": ({"num_local_experts": E, "intermediate_size": I}, Router(K)),
    "qwen3_moe": ({"num_experts": E, "moe_intermediate_size": I, "norm_topk_prob": True}, Router(K)),
    "olmoe": ({"num_experts": E, "intermediate_size": I}, Router(K, renormalize=False)),
    "deepseek_v3": (_DEEPSEEK, Router(K, "sigmoid", scale=2.5, groups=4, top_groups=2)),
    "granitemoe": ({"num_local_experts": E, "intermediate_size": I}, Router(K)),
}


def small_model(family, dtype, **changes):
    """A model whose layer 1 has experts, with weights large enough to reach gpt-oss's clamp."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **(_COMMON | FAMILIES[family][0] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(dtype).eval()
    for name, tensor in moe_block(model).state_dict().items():
        tensor.normal_(std=0.5 if "gate_up_proj" in name else 0.15)
    return model


def moe_block(model):
    layer = model.model.layers[1]
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
