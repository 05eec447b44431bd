"""vLLM's whole engine on a CPU, from the Python files of its CUDA wheel. It changes its process for good.

The scheduler, the loaders, the LoRA manager and the MoE layer are vLLM's, and its Triton experts are interpreted.
Torch stands in for the compiled operations. Attention returns its queries, which the experts cannot tell.
"""

import importlib
import os
from unittest import mock

import torch

from moecheck import interpreter
from moecheck.targets.vllm import cuda_stand_ins


def install():
    os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(CUDA_VISIBLE_DEVICES="", VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
    interpreter.enable()
    vars(torch.ops._C).update(vars(cuda_stand_ins.ACTIVATIONS), init_cpu_memory_env=mock.Mock())
    vars(torch.ops._C).update(compute_slot_mapping_kernel_impl=mock.Mock(), rotary_embedding=mock.Mock())

    from vllm import _cpu_ops, _custom_ops
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.get_punica_wrapper = classmethod(lambda _: "vllm.lora.punica_wrapper.punica_gpu.PunicaWrapperGPU")
    hopper = mock.Mock(wraps=CpuPlatform())
    for name in ("is_cuda", "is_cuda_alike", "has_device_capability", "supports_fp8"):
        getattr(hopper, name).return_value = True
    hopper.is_cpu.return_value = False
    for name in ("config", "experts.triton_moe", "oracle.int_wna16"):
        importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}").current_platform = hopper
    # On a CPU with AMX, dense layers would be packed for a compiled kernel.
    importlib.import_module("vllm.model_executor.layers.utils").check_cpu_sgl_kernel = lambda *_: False
    for name in ("moe_align_block_size", "moe_lora_align_block_size", "moe_sum", "scaled_fp8_quant"):
        setattr(_custom_ops, name, getattr(cuda_stand_ins, name))
    _cpu_ops.cpu_attn_get_scheduler_metadata = _cpu_ops.cpu_attn_reshape_and_cache = mock.Mock()
    _cpu_ops.cpu_attention_with_kv_cache = lambda query, output, **_: output.copy_(query)
