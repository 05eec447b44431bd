"""SGLang's Triton kernels from its files alone, on the paths that an H100 takes, with torch for its CUDA kernels."""

import contextlib
import functools
import importlib
import logging
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.alignment import AlignProblem
from moecheck.targets.stand_ins import SourceTree

STOOD_IN = (
    "without a GPU, torch stands in for SGLang's CUDA alignments, SiLU and GELU, and its Triton kernels for its CUDA "
    "sum and quantization. TMA descriptors, second streams and CUDA graphs do not run"
)
_RUNNER = "sglang.srt.layers.moe.moe_runner"
_OPS = "sglang.kernels.ops"
_KERNELS = f"{_OPS}.moe.fused_moe_triton_kernels"
_FP8, _INT8 = f"{_OPS}.quantization.fp8_kernel", f"{_OPS}.quantization.int8_kernel"


def _align(
    ids: Tensor,
    buckets: int,
    block_size: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    count: Tensor,
    _sums: Tensor,
    _pads: bool,
    ignore_invalid_expert: bool = False,
    **_: bool,
) -> None:
    """Unless they are ignored, the pairs with no expert come first, in blocks whose expert is −1."""
    ids = ids.reshape(-1, 1).masked_fill(ids.reshape(-1, 1) >= buckets - 1, -1)
    shift = int(not ignore_invalid_expert)
    found = reference.align(AlignProblem(ids + shift, None, None, buckets, block_size))
    used = count[0] = int(found.padded_count)
    sorted_ids.fill_(len(ids))[:used] = found.sorted_ids[:used]
    block_experts[: used // block_size] = found.block_experts[: used // block_size] - shift


def _align_by_slot(
    ids: Tensor,
    request_starts: Tensor,
    request_slots: Tensor,
    experts: int,
    block_size: int,
    slots: int,
    _room: int,
    _blocks: int,
    sorted_ids: Tensor,
    block_experts: Tensor,
    counts: Tensor,
    enabled: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    token_slot = request_slots.repeat_interleave(request_starts.diff())
    found = reference.align(AlignProblem(ids, token_slot, enabled != 0, experts, block_size))
    sorted_ids.fill_(ids.numel()).view(slots, -1)[:, : found.sorted_ids.shape[1]] = found.sorted_ids
    block_experts.fill_(-1).view(slots, -1)[:, : found.block_experts.shape[1]] = found.block_experts
    counts.copy_(found.padded_count)


def _activate(name: str, gate_up: Tensor, out: Tensor, **_rows_to_skip: object) -> None:
    out.copy_(Activation(name)(*gate_up.float().chunk(2, -1)))


def _quantize_fp8(x: Tensor, scale: Tensor | None, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    fp8 = importlib.import_module(_FP8)
    return fp8._per_token_group_quant_8bit_raw(x, x.shape[1]) if scale is None else fp8.static_quant_fp8(x, scale)


def _no(*_: object) -> bool:
    return False


def _yes(*_: object) -> bool:
    return True


class _Unset:
    """Every environment variable."""

    def __getattr__(self, name: str) -> Any:
        return SimpleNamespace(get=lambda: None)


def _stand_ins() -> dict[str, dict[str, Any]]:
    settings = SimpleNamespace(
        moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
        deterministic=SimpleNamespace(enable_deterministic_inference=False),
    )
    context = SimpleNamespace(override_server_args=lambda: SimpleNamespace(install=lambda: None))
    other_platforms = ("is_hip", "is_cpu", "is_xpu", "is_musa", "is_sail", "cpu_has_amx_support", "is_gfx95_supported")
    unused = [
        *(f"{_OPS}.activation.silu_and_mul_block_quant", f"{_OPS}.quantization"),
        *(f"{_OPS}.quantization.per_{name}" for name in ("tensor_quant_fp8", "token_group_quant")),
        *("sglang.srt.hf_transformers", "sglang.srt.model_executor.forward_batch_info"),
    ]
    return {name: {} for name in unused} | {
        "sgl_kernel": {"moe_sum_reduce": lambda *args: importlib.import_module(_KERNELS).moe_sum_reduce_triton(*args)},
        "sglang.kernels.arch": {
            "current_arch": lambda: SimpleNamespace(supports_pdl=True, is_sm=lambda *sm: sm == (9, 0))
        },
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": _yes, "is_hip_runtime": _no, "is_musa_runtime": _no},
        f"{_OPS}.activation.activation": {
            f"{name}_and_mul": functools.partial(_activate, name) for name in ("silu", "gelu", "gelu_tanh")
        },
        f"{_OPS}.lora.moe.moe_lora_align": {"moe_lora_align_block_size": _align_by_slot},
        f"{_OPS}.moe": {"moe_align_block_size": _align},
        f"{_OPS}.moe.moe_align": {"moe_align_block_size": _align, "select_single_cta_threads": lambda *_, **__: None},
        "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": _no},
        "sglang.srt.distributed.device_communicators.pynccl_allocator": {
            "use_symmetric_memory": lambda *_, **__: contextlib.nullcontext()
        },
        "sglang.srt.environ": {"envs": _Unset()},
        "sglang.srt.layers.dp_attention": {},
        "sglang.srt.layers.moe.utils": {
            "get_moe_padding_size": lambda _: 0,
            "MoeA2ABackend": str,
            "MoeRunnerBackend": str,
        },
        "sglang.srt.lora.lora_config": {"PRESERVED_LORA_TARGET_NAMES": frozenset()},
        "sglang.srt.runtime_context": {"get_exec": lambda: settings, "get_context": lambda: context},
        "sglang.srt.utils": {
            **dict.fromkeys(other_platforms, _no),
            **dict.fromkeys(("is_cuda", "is_sm90_supported"), _yes),
            "ceil_div": triton.cdiv,
            "next_power_of_2": triton.next_power_of_2,
            "get_device_name": lambda: torch.cuda.get_device_name("cpu"),
        },
        "sglang.srt.utils.aiter": {"use_aiter": _no},
        "sglang.srt.utils.custom_op": {
            "register_custom_op": lambda **_: lambda function: function,
            "direct_register_custom_op": lambda **_: None,
        },
        "sglang.srt.utils.patch_torch": {"register_fake_if_exists": lambda _: lambda function: function},
        _RUNNER: {"MoeRunnerConfig": SimpleNamespace},  # only for a default argument
    }


@functools.cache
def _tree() -> SourceTree:
    tree = SourceTree([f"{_RUNNER}.triton_utils", _KERNELS, _FP8, _INT8], _stand_ins())
    experts, kernels, fp8, int8 = tree.modules
    for module in (experts.fused_moe, experts.fused_moe_triton_config):
        module.logger.warning_once = module.logger.warning  # SGLang adds this to every logger as it starts
    logging.getLogger("sglang").setLevel(logging.ERROR)  # or it warns of each untuned shape
    vars(kernels).update(
        scaled_fp8_quant=_quantize_fp8,
        sglang_per_token_group_quant_fp8=fp8._per_token_group_quant_8bit_raw,
        sglang_per_token_group_quant_int8=int8.per_token_group_quant_int8,
    )
    return tree


@contextlib.contextmanager
def importable() -> Iterator[None]:
    with _tree().importable(), torch.compiler.set_stance("force_eager"):  # compiling would need a C++ compiler
        yield


def allow_tables_on_the_cpu() -> None:
    """`MoeLoraRunner` refuses to build its tables of offsets for any device but CUDA."""
    with importable():
        expand: Any = importlib.import_module(f"{_OPS}.lora.common.lora_b")

    def slice_geometry(offsets: Any, block_size_n: int, device: torch.device, out_offsets: Any = None) -> Any:
        rows, columns = expand._geometry_inputs(offsets, block_size_n, out_offsets)
        return expand._build_geometry(rows, block_size_n, device, columns)

    expand.slice_geometry = slice_geometry
