"""Loading vLLM's Triton kernels from its files alone, on a machine where vLLM itself cannot start.

With no driver vLLM replaces Triton by a placeholder, and its package needs compiled extensions. So the kernels' own
files are run as they are, and what they import from the rest of vLLM is stood in for.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.targets.stand_ins import SourceTree, missing
from moecheck.targets.vllm import cuda_stand_ins

CANNOT_RUN = (
    "without a GPU these paths do not run: TMA descriptors, programmatic dependent launch, vLLM's CUDA alignment, "
    "and fully sharded adapters"
)
STOOD_IN = (
    "without a GPU, torch stands in for vLLM's CUDA alignment, activations and sum, and for its quantization of FP8 by "
    "token and of FP8 and INT8 by tensor. TMA descriptors and programmatic dependent launch do not run"
)
_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTIZATION = "vllm.model_executor.layers.quantization.utils"
_LORA = "vllm.lora.ops.triton_ops"


class _Platform:
    """No accelerator of any make, but as many compute units as an H100, since they decide how work is cut."""

    simple_compile_backend = "eager"

    def num_compute_units(self, *_: Any) -> int:
        return 132

    def fp8_dtype(self) -> torch.dtype:
        return torch.float8_e4m3fn

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("is_", "has_", "supports_")):
            return lambda *_: False
        return missing(f"current_platform.{name}")


class _Hopper(_Platform):
    def is_cuda(self) -> bool:
        return True

    is_cuda_alike = is_cuda

    def is_device_capability(self, capability: int) -> bool:
        return capability == 90


class _Torch:
    """Only the files that are given it see these operations. Registered with torch, they would outlive the tree."""

    ops = SimpleNamespace(_C=cuda_stand_ins.ACTIVATIONS)
    accelerator = SimpleNamespace(empty_cache=lambda: None)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def _no(*_: Any) -> bool:
    return False


def _of_kernels(platform: _Platform) -> dict[str, dict[str, Any]]:
    levels = [f"{level}{once}" for level in ("debug", "info", "warning") for once in ("", "_once")]
    quiet = SimpleNamespace(**dict.fromkeys(levels, lambda *args, **_: logging.getLogger("vllm").debug(*args)))
    return {
        "vllm.distributed": {},
        "vllm.utils.mem_utils": {},
        "vllm.logger": {"init_logger": lambda _: quiet},
        "vllm.platforms": {"current_platform": platform},
        "vllm.triton_utils": {"triton": triton, "tl": tl, "HAS_TRITON": True},
        "vllm.triton_utils.allocation": {},
        "vllm.utils.torch_utils": {
            "direct_register_custom_op": lambda *_, **__: None,
            "async_tensor_h2d": lambda data, dtype, device, **_: torch.tensor(data, dtype=dtype, device=device),
        },
    }


def load(*modules: str) -> list[ModuleType]:
    """Those modules of `vllm.lora.ops.triton_ops`. No stand-in is left in `sys.modules`."""
    return SourceTree([f"{_LORA}.{name}" for name in modules], _of_kernels(_Platform())).modules


def _silu_and_mul_per_block_quant(gate_up: Tensor, group_size: int, quant_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    quantize = importlib.import_module(f"{_QUANTIZATION}.fp8_utils").per_token_group_quant_fp8
    return quantize(Activation("silu")(*gate_up.float().chunk(2, -1)), group_size, dtype=quant_dtype)


def _lora_config(max_loras: int, max_expert_lora_rank: int | None = None) -> SimpleNamespace:
    return SimpleNamespace(max_loras=max_loras, specialize_active_lora=False)


def _of_experts() -> dict[str, dict[str, Any]]:
    unused = [
        *("vllm.config.kernel", "vllm.distributed.parallel_state", "vllm.lora.layers", "vllm.model_executor.parameter"),
        *("vllm.model_executor.utils", "vllm.model_executor.determinism.batch_invariant_configs"),
        *("vllm.utils.flashinfer", f"{_MOE}.silu_mul_token_quant"),
        *(f"{_QUANTIZATION}.{name}_utils" for name in ("config", "mxfp4", "mxfp6", "mxfp8", "nvfp4_emulation", "w8a8")),
    ]
    operations = (
        "moe_align_block_size",
        "moe_lora_align_block_size",
        "moe_sum",
        "scaled_fp8_quant",
        "scaled_int8_quant",
    )
    return {name: {} for name in unused} | {
        "vllm._aiter_ops": {
            "rocm_aiter_ops": SimpleNamespace(is_fused_moe_enabled=_no, is_fusion_moe_shared_experts_enabled=_no)
        },
        "vllm._custom_ops": {
            **{name: getattr(cuda_stand_ins, name) for name in operations},
            "silu_and_mul_per_block_quant": _silu_and_mul_per_block_quant,
        },
        "vllm.config": {
            "ParallelConfig": object,
            "SchedulerConfig": SimpleNamespace(DEFAULT_MAX_NUM_BATCHED_TOKENS_FOR_BATCHED_DP=256),
        },
        "vllm.config.lora": {"LoRAConfig": _lora_config},
        "vllm.lora.utils": {"get_captured_lora_counts": lambda slots, _: [slots + 1]},
        "vllm.model_executor.custom_op": {
            "CustomOp": type("CustomOp", (), {"register": staticmethod(lambda _: lambda kind: kind)})
        },
        "vllm.utils.deep_gemm": {"is_deep_gemm_e8m0_used": _no},
        "vllm.utils.gpu_sync_debug": {"gpu_sync_allowed": lambda *_, **__: contextlib.nullcontext()},
        "vllm.utils.import_utils": {"has_triton_kernels": _no, "get_triton_kernels_version": lambda: None},
        "vllm.utils.mem_utils": {"get_max_shared_memory_bytes": lambda *_: 227 * 1024},
        "vllm.utils.platform_utils": {"get_device_name_as_file_name": lambda: "NVIDIA_H100_80GB_HBM3"},
        "vllm.v1.worker.ubatching": {"dbo_enabled": _no, "dbo_current_ubatch_id": lambda: 0},
        _MOE: {"get_config": lambda: None},
        f"{_MOE}.experts.fused_humming_moe": {"HummingIndexedExperts": type("HummingIndexedExperts", (), {})},
        f"{_MOE}.routed_experts_capturer": {"RoutedExpertsSink": object},
        f"{_MOE}.runner.shared_experts": {"SharedExperts": object},
    }


class Experts:
    """vLLM's modular kernel with its Triton experts and its adapters, on the paths that an H100 takes."""

    def __init__(self) -> None:
        spec = importlib.util.find_spec("vllm")
        self._tree = SourceTree([f"{_MOE}.experts.triton_moe"], _of_kernels(_Hopper()) | _of_experts())
        self._users, self._entered = 0, contextlib.ExitStack()
        with self.importable():
            sys.modules["vllm"].__spec__ = spec  # so that it can still be asked where vLLM is
            for name in (f"{_MOE}.activation", f"{_MOE}.utils", "vllm.v1.worker.workspace"):
                _names(name)["torch"] = _Torch()
            # Off CUDA, groups are quantized by the Triton twin of the CUDA kernel, and adapters use no descriptors.
            for name in (f"{_QUANTIZATION}.fp8_utils", f"{_LORA}.utils"):
                _names(name)["current_platform"] = _Platform()
            _names(_LORA).update(
                LoRAKernelMeta=_names(f"{_LORA}.lora_kernel_metadata")["LoRAKernelMeta"],
                fused_moe_lora=_names(f"{_LORA}.fused_moe_lora_op")["fused_moe_lora"],
                **{name: missing(name) for name in ("lora_expand", "lora_shrink")},
            )

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """Ranks take turns inside, and leave in any order."""
        if not self._users:
            self._entered.enter_context(self._tree.importable())
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if not self._users:
                self._entered.close()


def _names(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


experts = functools.cache(Experts)
