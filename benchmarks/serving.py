"""A vLLM engine with and without our plugin: tokens a second, time to the first token, and the audit's verdict.

python benchmarks/serving.py {qwen3-30b-a3b,gpt-oss-20b} DIR [--layers 16] [--engine-arg NAME=JSON]

DIR gets a checkpoint with random weights and two adapters. Each engine has its own process, and the same requests.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from moecheck import watch
from moecheck.engines.vllm import serving
from moecheck.inputs.presets import PRESETS, Preset
from moecheck.serving import SETTING, register

REQUESTS, RANK, ROUNDS, VOCABULARY = 16, 16, 5, 1024


def noise(*shape: int, scale: float = 0.02) -> torch.Tensor:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return (scale * torch.randn(shape, device=device)).bfloat16().cpu()


def config_of(preset: Preset, layers: int) -> Any:
    sizes = {"hidden_size": preset.hidden, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    sizes["num_experts_per_tok"] = preset.router.top_k
    if preset.weight_format == "mxfp4":
        return transformers.GptOssConfig(
            **sizes,
            num_local_experts=preset.experts,
            intermediate_size=preset.intermediate,
            architectures=["GptOssForCausalLM"],
        )
    return transformers.Qwen3MoeConfig(
        **sizes,
        num_experts=preset.experts,
        moe_intermediate_size=preset.intermediate,
        head_dim=128,
        architectures=["Qwen3MoeForCausalLM"],
    )


def stored(name: str, shape: torch.Size, preset: Preset) -> dict[str, torch.Tensor]:
    """One parameter of transformers' model, as the real checkpoints have it."""
    if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return {name: torch.ones(shape, dtype=torch.bfloat16) if "norm" in name else noise(*shape)}
    if preset.weight_format == "mxfp4":
        blocks = (shape[0], shape[2], shape[1] // 32)
        return {
            f"{name}_blocks": torch.randint(256, (*blocks, 16), dtype=torch.uint8),
            f"{name}_scales": torch.randint(119, 122, blocks, dtype=torch.uint8),
        }
    experts, _, kind = name.rpartition(".")
    kinds = ("down_proj",) if kind == "down_proj" else ("gate_proj", "up_proj")
    parts = ((e, part) for e in range(shape[0]) for part in kinds)
    return {f"{experts}.{e}.{part}.weight": noise(shape[1] // len(kinds), shape[2]) for e, part in parts}


def write(preset: Preset, layers: int, folder: Path) -> None:
    torch.manual_seed(0)
    config, E, H, I = config_of(preset, layers), preset.experts, preset.hidden, preset.intermediate
    with torch.device("meta"):
        parameters = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    if preset.weight_format == "mxfp4":
        config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder / "model")
    tensors = {key: each for name, meta in parameters.items() for key, each in stored(name, meta.shape, preset).items()}
    save_file(tensors, folder / "model/model.safetensors")
    for adapter in (folder / "a", folder / "b"):
        factors = {}
        for layer in range(layers):
            experts = f"base_model.model.model.layers.{layer}.mlp.experts"
            for module, inputs, outputs in ((f"{experts}.base_layer", H, 2 * I), (experts, I, H)):
                factors[f"{module}.lora_A.weight"] = noise(E * RANK, inputs, scale=0.05)
                factors[f"{module}.lora_B.weight"] = noise(outputs, E * RANK, scale=0.05)
        adapter.mkdir()
        save_file(factors, adapter / "adapter_model.safetensors")
        settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": []}
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
        (adapter / "adapter_config.json").write_text(json.dumps(settings))


def median_seconds(call: Callable[[], object]) -> float:
    """The first round compiles, and does not count. `timeit` keeps the garbage collector off."""
    return statistics.median(timeit.repeat(call, number=1, repeat=1 + ROUNDS)[1:])


def measure(options: argparse.Namespace, with_plugin: bool) -> dict[str, Any]:
    """The engine is started as `audit` starts it, so its graphs also copy each MoE call's tensors."""
    os.environ[SETTING] = str(int(with_plugin))
    register()  # vLLM does it too, if moecheck is installed and not only on the path
    from vllm import SamplingParams

    checkpoint, adapters = str(options.folder / "model"), [str(options.folder / name) for name in "ab"]
    arguments = {name: json.loads(value) for name, value in (each.split("=", 1) for each in options.engine_arg)}
    longest = options.prompt + options.new
    llm = serving.load(checkpoint, adapters, torch.bfloat16, longest, {"lora_target_modules": ["experts"]} | arguments)
    ids = torch.randint(VOCABULARY, (REQUESTS, options.prompt), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [serving._request(1 + number % 2, adapters[number % 2]) for number in range(REQUESTS)]

    def seconds(tokens: int) -> float:
        sampling = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False, seed=0)
        prompts = [{"prompt_token_ids": each} for each in ids]
        return median_seconds(lambda: llm.generate(prompts, sampling, lora_request=requests, use_tqdm=False))

    found = {"first token, ms": 1000 * seconds(1), "tokens a second": REQUESTS * options.new / seconds(options.new)}
    with watch(llm, checkpoint, adapters, calls=2) as seen:
        serving.run(llm, adapters, [ids[0][:8]])
    return found | {"audit": str(seen), "experts": sorted({each.back_end for each in seen.results})}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["qwen3-30b-a3b", "gpt-oss-20b"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128, help="tokens of each request")
    parser.add_argument("--new", type=int, default=128, help="tokens that each generates")
    parser.add_argument("--engine-arg", action="append", default=[], help="an argument of vLLM's LLM")
    options = parser.parse_args()
    if not options.folder.exists():
        write(PRESETS[options.model], options.layers, options.folder)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        theirs, ours = (pool.submit(measure, options, with_plugin).result() for with_plugin in (False, True))
    print(f"vLLM: {theirs}\nwith the plugin: {ours}")
    print({name: round(ours[name] / theirs[name], 2) for name in ("tokens a second", "first token, ms")})


if __name__ == "__main__":
    main()
