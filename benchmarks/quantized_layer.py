"""One layer of a real model, quantized by compressed-tensors, read by moecheck, and judged with adapters.

    python benchmarks/quantized_layer.py FOLDER [--schemes W4A16,NVFP4] [OPTIONS OF moecheck check]
    python benchmarks/quantized_layer.py FOLDER --device cuda --target optimized

Each scheme is written to a checkpoint under FOLDER, and what moecheck reads is compared with what the library
decompresses. One that is there already is only judged, which needs neither the library nor the model.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts

Weights = dict[str, Tensor]  # gate, up and down, each [E, out, in]

_CPU = torch.device("cpu")
# As if calibration had seen inputs up to these values in expert 0, and a hundredth more in each next one.
CALIBRATED = {"gate": 4.0, "up": 4.0, "down": 2.0}


def write(weights: Weights, scheme_name: str, config: dict[str, Any], layer: int, folder: Path) -> Weights:
    """A checkpoint with a module for each expert, as llm-compressor saves one. Returns the library's own values."""
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme

    model = nn.ModuleList(nn.ModuleDict() for _ in weights["down"])
    for name, stacked in weights.items():
        for e, weight in enumerate(stacked):
            model[e][f"{name}_proj"] = linear = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
            linear.weight = nn.Parameter(weight.clone(), requires_grad=False)
    scheme = preset_name_to_scheme(scheme_name, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}), show_progress=False)
    for e, expert in enumerate(model):
        for name, linear in expert.items():
            _calibrate(linear, CALIBRATED[name.removesuffix("_proj")] * (1 + e / 100))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {f"model.layers.{layer}.mlp.experts.{key}": each.contiguous() for key, each in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    compressor.update_config(str(folder))

    def decompressed(linear: Any) -> Tensor:
        state = linear.state_dict()
        if state["weight_scale"].dtype == torch.bfloat16:  # it multiplies in the dtype of the scales
            state["weight_scale"] = state["weight_scale"].float()
        library = BaseCompressor.get_value_from_registry(linear.quantization_scheme.format)
        return library.decompress(state, linear.quantization_scheme)["weight"]

    return {name: torch.stack([decompressed(expert[f"{name}_proj"]) for expert in model]) for name in weights}


def _calibrate(linear: Any, largest_input: float) -> None:
    """Scales from the smallest and largest values, as llm-compressor's plainest observer sets them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = linear.quantization_scheme, linear.weight.data
    rows, groups = linear.weight_scale.shape if linear.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.view(rows, len(weight) // rows, groups, -1)
    if hasattr(linear, "weight_global_scale"):
        linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    whole = getattr(linear, "weight_global_scale", None)
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights, whole)
    linear.weight_scale.data = scales.view(linear.weight_scale.shape).to(weight.dtype)
    if hasattr(linear, "weight_zero_point"):
        linear.weight_zero_point.data = zeros.view(linear.weight_zero_point.shape)
    largest = torch.tensor([largest_input])
    if hasattr(linear, "input_global_scale"):
        linear.input_global_scale.data = generate_gparam(-largest, largest)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data = calculate_qparams(-largest, largest, scheme.input_activations)[0]


def read(model: str, layer: int) -> Weights:
    stored = StoredExperts.find(Checkpoint(model), layer)
    projections = stored.read(range(stored.case(0).experts), torch.float32, _CPU)
    return {name: q.dense(slice(None)) for name, q in projections.items()}


def differing(ours: Weights, theirs: Weights) -> int:
    """How many weights differ, in the dtype that the library gives them: bfloat16 for FP4, and else float32."""
    return sum(int((ours[name].to(each.dtype) != each).sum()) for name, each in theirs.items())


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layer", type=int, default=22, help="the one that examples/train_adapter.py adapts")
    parser.add_argument("--schemes", default="W4A16,NVFP4", help="presets of compressed-tensors")
    parser.add_argument("--target", default="stock-linear")
    options, others = parser.parse_known_args()

    failed = False
    for scheme in options.schemes.split(","):
        folder = options.folder / scheme
        if not (folder / "config.json").exists():
            plain = {name: each.bfloat16() for name, each in read(options.model, options.layer).items()}
            theirs = write(plain, scheme, Checkpoint(options.model).config, options.layer, folder)
            count = differing(read(str(folder), options.layer), theirs)
            total = sum(each.numel() for each in theirs.values())
            print(f"{scheme}: {count:,} of {total:,} weights differ from the library's", flush=True)
            failed |= count > 0
        command = [sys.executable, "-m", "moecheck", "check", "--model", str(folder), "--target", options.target]
        failed |= subprocess.run([*command, *others]).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
