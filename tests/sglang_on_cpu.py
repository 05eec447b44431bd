"""SGLang's loaders, LoRA manager and MoE layers on a CPU, from the Python files of its wheel. It changes its process
for good. The Triton kernels are interpreted, and torch stands in for the compiled ones."""

import importlib
import json
import os
import sys
from unittest import mock

import torch
import transformers

from moecheck import interpreter
from moecheck.targets.sglang import source_tree

UNUSED = ["torchvision", "torchvision.transforms", "torchvision.transforms.functional", "sentencepiece", "gguf", "dill"]
UNUSED += ["sgl_kernel", "vllm", "vllm._custom_ops"]


def install():
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", TORCH_COMPILE_DISABLE="1")
    interpreter.enable()
    assert transformers.AutoModelForCausalLM  # it looks for its optional packages once
    sys.modules.update({name: mock.MagicMock(__path__=[], __spec__=mock.Mock()) for name in UNUSED}, meteorjson=json)
    tensor = torch.tensor
    torch.tensor = lambda *args, pin_memory=False, **kwargs: tensor(*args, **kwargs)

    experts = importlib.import_module("sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe")
    experts._has_vllm_ops = False
    aligning = sys.modules["sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size"]
    aligning.sgl_moe_align_block_size = source_tree._align
    tiles = sys.modules["sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config"]
    tiles.get_device_name = torch.cuda.get_device_name
    importlib.import_module("sglang.srt.lora.lora_moe_runners").moe_lora_align_block_size = source_tree._align_by_slot
    adapting = importlib.import_module("sglang.kernels.ops.lora.moe.fused_moe_lora_kernel")
    adapting.fused_moe_lora = adapting._fused_moe_lora  # its torch operation is registered for CUDA alone
