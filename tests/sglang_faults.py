"""Audits SGLang, then plants faults in its layer 2 one at a time, and prints what `watch` says as JSON.

python -m tests.sglang_faults CHECKPOINT FUSED_ADAPTER ADAPTER ADAPTER
"""

import contextlib
import json
import sys
from unittest import mock

import torch

from moecheck import cli, watch
from moecheck.engines.sglang import serving
from tests import sglang_on_cpu
from tests.vllm_faults import changed


def audited(checkpoint, adapters):
    """The command's exit status, the manager that it made, and the adapters in its slots after each step."""
    options = ["--engine=sglang", f"--model={checkpoint}", "--tokens=2", *(f"--adapter={each}" for each in adapters)]
    original, slots = serving.step, []

    def step(manager, *arguments):
        original(manager, *arguments)
        slots.append([manager.lora_refs[uid].lora_path for uid in manager.memory_pool.buffer_id_to_uid if uid])

    with mock.patch.object(serving, "step", side_effect=step) as stepped:
        return cli._app(["audit"])(["audit", *options], standalone_mode=False), stepped.call_args.args[0], slots


def faults(layer):
    w13, down_b, config = layer.base_layer.w13_weight, layer.down_lora_b_weights, layer.moe_runner_config
    return {
        "routed scaling": mock.patch.object(config, "routed_scaling_factor", 2.5),
        "wrong scale": changed(down_b, down_b / 2),
        "swapped": changed(w13, w13.roll(w13.shape[1] // 2, 1)),
        "wrong kernel": mock.patch.object(config, "activation", "gelu"),
        "stale slot": changed(down_b, down_b.roll(1, 0)),
    }


def main(checkpoint, fused, *adapters):
    if not torch.cuda.is_available():
        sglang_on_cpu.install()
    status, manager, slots = audited(checkpoint, adapters)
    first, second = list(manager.lora_refs)[:2]

    def watched(request, planted):
        with planted, watch(manager, checkpoint, [*adapters, fused]) as seen:
            serving.step(manager, [request], 2)
        return [[each.layer, each.status, each.side, each.reason] for each in seen.results]

    with torch.inference_mode():
        manager.fetch_new_loras({None, first, second})
        planted = faults(manager.base_model.model.layers[2].mlp.experts)
        found = {"status": status, "slots": slots} | {name: watched(first, each) for name, each in planted.items()}
        found["fused"] = watched(serving.added(manager, fused), contextlib.nullcontext())
    sys.stdout.write(json.dumps(found) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
