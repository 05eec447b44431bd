"""Small checkpoints with two adapters each, as transformers and PEFT write them."""

import pytest
import torch

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 32}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.125}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=6, moe_intermediate_size=48, mlp_only_layers=[0]),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES, num_local_experts=4, intermediate_size=48),
}


def write(family, folder):
    """Returns the folders of the checkpoint and of its adapters."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](), dtype=torch.bfloat16)
    model.save_pretrained(folder / "model")
    for name, rank in (("a", 4), ("b", 2)):
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        settings = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=[], target_parameters=targets)
        adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder / "model"), settings)
        for key, weight in adapted.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(weight, std=0.1)
        adapted.save_pretrained(folder / name)
    return [str(folder / name) for name in ("model", "a", "b")]
