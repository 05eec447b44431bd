"""Plants faults in layer 2 of a running vLLM engine, one at a time, and prints what `watch` says as JSON.

Starting vLLM takes long, so the same process also judges some targets of its registry.

python -m tests.vllm_faults CHECKPOINT ADAPTER ADAPTER
"""

import contextlib
import io
import json
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from moecheck import load_target, watch
from moecheck.engines.vllm import serving
from moecheck.fuzz.search.space import Space
from moecheck.harness.run_case import run_case
from moecheck.runs.scripts import write_script
from moecheck.system.device import pick_device
from tests import vllm_on_cpu

PROMPT = [3, 4, 5]
ARGUMENTS = {
    "enforce_eager": not torch.cuda.is_available(),
    "moe_backend": "triton",
    "lora_target_modules": ["experts"],
    "kv_cache_memory_bytes": 2**24,
    "max_num_batched_tokens": 64,
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}
ON_A_GPU = {
    "attention_backend": "TRITON_ATTN",
    "gpu_memory_utilization": 0.05,
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]},
}


@contextlib.contextmanager
def changed(tensor, values):
    before = tensor.clone()
    tensor.copy_(values)
    yield
    tensor.copy_(before)


def faults(layer):
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation

    experts, down_b = layer.base_layer.routed_experts, layer.w2_lora_b_stacked[0]
    return {
        "not loaded": changed(layer.adapter_enabled, torch.zeros_like(layer.adapter_enabled)),
        "wrong scale": changed(down_b, down_b / 2),
        "swapped": changed(experts.w13_weight, experts.w13_weight.roll(experts.w13_weight.shape[1] // 2, 1)),
        "wrong kernel": mock.patch.object(experts, "activation", MoEActivation.GELU),
        "stale slot": mock.patch.multiple(layer, set_lora=mock.DEFAULT, reset_lora=mock.DEFAULT),
    }


def served_layers():
    """Verdicts on vLLM's layers for `--moe-backend triton` with an adapter, and the last one's script."""
    found = {}
    for scheme in ("plain", "fp8-block", "int8-channel", "int4"):
        target = load_target(f"vllm/{scheme}/triton")
        space = Space(target.supports)
        case = space.suited(space.smallest, {"tokens": 3, "intermediate": 128, "ranks": (8,)})
        result = run_case(case, target, pick_device())
        found[scheme] = [target.notes[0], result.status, result.signature]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        write_script(target, result, Path(folder))
        with contextlib.suppress(SystemExit):
            runpy.run_path(f"{folder}/reproduce.py", run_name="__main__")
    return found | {"script": printed.getvalue().splitlines()[-1]}


@torch.inference_mode()
def main(checkpoint, *adapters):
    if not torch.cuda.is_available():
        vllm_on_cpu.install()
    arguments = ARGUMENTS | (ON_A_GPU if torch.cuda.is_available() else {})
    llm = serving.load(checkpoint, adapters, torch.bfloat16, len(PROMPT), arguments)
    first, second = (serving._request(number + 1, path) for number, path in enumerate(adapters))

    def watched(*requests):
        with watch(llm, checkpoint, adapters) as seen:
            serving._generate(llm, [PROMPT], requests)
        return [[each.layer, each.status, each.side, each.reason, each.back_end] for each in seen.results]

    found = {"none": watched(None, first, second)}
    (layer,) = llm.apply_model(lambda model: model.model.layers[2].mlp.experts)
    with mock.patch.object(serving, "_NEW_TOKENS", 1):
        for name, planted in faults(layer).items():
            with planted:
                # A new id takes the slot that was used least recently, which is the second adapter's.
                found[name] = watched(serving._request(3, adapters[0]) if name == "stale slot" else first)
    found["served"] = served_layers()
    sys.stdout.write(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
