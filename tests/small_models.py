"""Small checkpoints with two adapters each, as transformers and PEFT write them."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "head_dim": 32}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.125}
CONFIGS = {
    "qwen3": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=6, moe_intermediate_size=48, mlp_only_layers=[0]),
    "qwen3, all sparse": lambda: transformers.Qwen3MoeConfig(**SIZES, num_experts=6, moe_intermediate_size=48),
    "gpt-oss": lambda: transformers.GptOssConfig(**SIZES, num_local_experts=4, intermediate_size=96),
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


def write_by_expert(folder, rank):
    """An adapter of the Qwen3 with factors for each expert, as PEFT writes for experts that are modules."""
    config, tensors, generator = CONFIGS["qwen3"](), {}, torch.Generator().manual_seed(rank)
    H, I = config.hidden_size, config.moe_intermediate_size
    shapes = {"gate_proj": (I, H), "up_proj": (I, H), "down_proj": (H, I)}
    for layer, expert, name in itertools.product((1, 2), range(config.num_experts), shapes):
        module, (outputs, inputs) = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}", shapes[name]
        tensors[f"{module}.lora_A.weight"] = torch.randn(rank, inputs, generator=generator) / 8
        tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank, generator=generator) / 8
    peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(shapes)).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def to_mxfp4(folder):
    """Give the gpt-oss in that folder other experts, in MXFP4."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
        tensors[f"{name}_bias"] = torch.randn_like(tensors[f"{name}_bias"]) / 4
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
