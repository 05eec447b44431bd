"""Serves with the plugin, in an engine and in a layer of each kind of checkpoint, and prints the verdicts as JSON.

MOECHECK_VLLM=1 python -m tests.vllm_plugin GPT_OSS_IN_MXFP4 ADAPTER ADAPTER
"""

import importlib
import json
import sys
from dataclasses import replace
from unittest import mock

import torch

from moecheck import Case, judge, watch
from moecheck.engines.vllm import serving
from moecheck.inputs.building import build
from moecheck.serving import register
from moecheck.system.device import pick_device
from moecheck.targets.vllm import calls, served
from moecheck.targets.vllm.checkpoint_weights import by_expert
from moecheck.targets.vllm.schemes import SCHEMES
from tests import vllm_on_cpu
from tests.vllm_faults import ARGUMENTS, ON_A_GPU, PROMPT

CASE = Case(4, 128, 128, 3, 2, ranks=(8, 4, 4), disabled=(2,))
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
MODELOPT = {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "group_size": 16}
# A scheme of compressed-tensors, changes to the case, and another container's config with its names for the tensors.
LAYERS = {
    "no adapters": ("plain", {"ranks": (), "disabled": (), "dtype": "float16"}),
    "ungated": ("plain", {"activation": "relu2_no_mul", "top_k": 1, "weight_on_input": True}),
    "clamped": ("plain", {"activation": "swiglu_clamped"}),
    "fp8-channel": ("fp8-channel", {"input_quantization": "fp8-token"}),
    "fp8-block": (
        "fp8-block",
        {"input_quantization": "fp8-group"},
        FP8 | {"weight_block_size": [128, 128]},
        {"weight_scale": "weight_scale_inv"},
    ),
    "fp8-static": (
        "fp8-channel",
        {"weight_format": "fp8-tensor", "input_quantization": "fp8-static"},
        FP8 | {"activation_scheme": "static"},
    ),
    "int4": ("int4", {"zero_points": True}),
    "int8": ("int8", {}),
    "nvfp4": ("nvfp4", {}),
    "modelopt": ("nvfp4", {}, MODELOPT, {"weight_packed": "weight", "weight_global_scale": "weight_scale_2"}),
    "left to vLLM": ("int8-channel", {"group_size": -1, "input_quantization": "int8-token"}),
}


def layer_verdict(scheme_name, changes, config=None, names=None):
    scheme = SCHEMES[scheme_name]
    p = build(replace(CASE, **{"weight_format": scheme.weight_format} | changes), pick_device())
    with mock.patch.object(served, "with_one_global_scale", lambda p: p):  # only Marlin needs that
        call = served.bare_call(scheme, "auto", p)
    tensors = dict(call.tensors)
    for name, tensor in by_expert(p, scheme.container):
        module, _, part = f"experts.{name}".rpartition(".")
        if names and part in names:
            del tensors[f"{module}.{part}"]
            tensors[f"{module}.{names[part]}"] = 1 / tensor if names[part] == "weight_scale_2" else tensor
        rule = p.projections[module.rpartition(".")[2].removesuffix("_proj")].input_quantization
        if rule and rule.has_given_scale:
            tensors[f"{module}.input_scale"] = torch.tensor(rule.scale)
    layer = calls.Served(tensors, call.settings | ({"quantization_config": config} if config else {}))
    rules, verdict = served.rules_of(layer.experts), judge(p, layer(tensors), served.PRECISION)
    assert (rules[0].name if rules else "none") == changes.get("input_quantization", "none")
    return [type(served.kernel_of(layer.experts)).__name__, verdict.status, verdict.reason]


def engine_verdicts(checkpoint, adapters):
    arguments = ARGUMENTS | (ON_A_GPU | {"moe_backend": "auto"} if torch.cuda.is_available() else {})
    llm = serving.load(checkpoint, adapters, torch.bfloat16, len(PROMPT), arguments)
    generate, ids = serving._generate, []

    def noting_slots(*arguments, **sampling):
        generate(*arguments, **sampling)
        ids.extend(llm.apply_model(lambda model: list(model.lora_manager.lora_index_to_id)))

    with watch(llm, checkpoint, adapters) as seen, mock.patch.object(serving, "_generate", noting_slots):
        serving.run(llm, adapters, [PROMPT])
    (layer,) = llm.apply_model(lambda model: model.model.layers[1].mlp.experts)
    slots = layer.w2_lora_b_stacked[0]
    return {
        "engine": [[each.status, each.back_end, each.reason] for each in seen.results],
        "evicted for": dict(zip(ids[0], ids[-1], strict=True)),
        "weights left in vLLM": sum(each.numel() for each in layer.base_layer.routed_experts.parameters()),
        "slots left in vLLM": slots.untyped_storage().nbytes() / slots[0].nbytes,
    }


def choose_marlin():
    """On a CPU vLLM would find no back end for these formats, and stop before the plugin takes the layer."""
    marlin = importlib.import_module("vllm.model_executor.layers.fused_moe.experts.marlin_moe").MarlinExperts
    nvfp4 = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_w4a4_nvfp4"
    for name, kind in (("mxfp4", "mxfp4"), (nvfp4, "nvfp4"), ("modelopt", "nvfp4")):
        oracle = importlib.import_module(f"vllm.model_executor.layers.fused_moe.oracle.{kind}")
        back_ends = oracle.Mxfp4MoeBackend if kind == "mxfp4" else oracle.NvFp4MoeBackend
        module = importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
        setattr(module, f"select_{kind}_moe_backend", mock.Mock(return_value=(back_ends.MARLIN, marlin)))


@torch.inference_mode()
def main(checkpoint, *adapters):
    if not torch.cuda.is_available():
        vllm_on_cpu.install()
        choose_marlin()
    register()
    found = engine_verdicts(checkpoint, adapters) | {name: layer_verdict(*each) for name, each in LAYERS.items()}
    sys.stdout.write(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
