"""SGLang's `fused_experts`, run in the interpreter from the source in its wheel.

pip download --no-deps sglang==1.0.1 && unzip -q sglang-*.whl -d peers
PYTHONPATH=peers moecheck check --target examples/sglang_fused_experts.py:TARGET --device cpu

It takes the path that it would on an H100, with dependent launch. Its CUDA kernels cannot run, so the alignment, SiLU
and GELU are moecheck's, and the top-k sum is always SGLang's Triton one.
"""

import contextlib
import functools
import logging
from types import SimpleNamespace

import torch
from torch import Tensor

from moecheck import Activation, AlignProblem, Problem, Supports, Unsupported, reference
from moecheck.core.layouts import joined_projection
from moecheck.core.target import FunctionTarget
from moecheck.targets.stand_ins import SourceTree

_RUNNER = "sglang.srt.layers.moe.moe_runner"


def _align(topk_ids: Tensor, block_size: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """SGLang gives the pairs with no local expert a group of their own, for which its kernel writes zeros."""
    sorted_ids, block_experts, count = reference.align(AlignProblem(topk_ids + 1, None, None, experts + 1, block_size))
    return sorted_ids, block_experts - 1, count


def _activate(name: str, gate_up: Tensor, out: Tensor, **rows_to_skip: object) -> None:
    out.copy_(Activation(name)(*gate_up.float().chunk(2, -1)))


def _no(*_: object) -> bool:
    return False


_OTHER_PLATFORMS = ("is_hip", "is_cpu", "is_xpu", "is_musa", "cpu_has_amx_support")
_SETTINGS = SimpleNamespace(
    moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False),
    deterministic=SimpleNamespace(enable_deterministic_inference=False),
)
_STAND_INS = {
    "sgl_kernel": {"moe_sum_reduce": lambda *args: _kernels.moe_sum_reduce_triton(*args)},
    "sglang.kernels.ops.activation.activation": {
        f"{name}_and_mul": functools.partial(_activate, name) for name in ("silu", "gelu")
    },
    "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: True},
    "sglang.kernels.ops.activation.silu_and_mul_block_quant": {},
    **{
        f"sglang.kernels.ops.quantization.{name}": {}
        for name in ("fp8_kernel", "fp8_utils", "int8_kernel", "per_token_group_quant")
    },
    "sglang.srt.batch_invariant_ops": {"is_batch_invariant_mode_enabled": _no},
    "sglang.srt.distributed.device_communicators.pynccl_allocator": {
        "use_symmetric_memory": lambda *_, **__: contextlib.nullcontext()
    },
    "sglang.srt.environ": {"envs": SimpleNamespace(SGLANG_USE_AITER=SimpleNamespace(get=_no))},
    "sglang.srt.layers.dp_attention": {"is_allocation_symmetric": _no},
    "sglang.srt.layers.moe.utils": {"get_moe_padding_size": lambda _: 0},
    "sglang.srt.runtime_context": {
        "get_exec": lambda: _SETTINGS,
        "get_parallel": lambda: SimpleNamespace(tp_group=None),
    },
    "sglang.srt.utils": {
        **dict.fromkeys(_OTHER_PLATFORMS, _no),
        "is_cuda": lambda: True,
        "get_device_name": lambda: torch.cuda.get_device_name("cpu"),
    },
    "sglang.srt.utils.aiter": {"use_aiter": _no},
    "sglang.srt.utils.custom_op": {"register_custom_op": lambda **_: lambda function: function},
    _RUNNER: {"MoeRunnerConfig": SimpleNamespace},  # only for a default argument
    f"{_RUNNER}.triton_utils.moe_align_block_size": {"moe_align_block_size": _align},
}
_tree = SourceTree(
    [f"{_RUNNER}.triton_utils", f"{_RUNNER}.base", "sglang.kernels.ops.moe.fused_moe_triton_kernels"], _STAND_INS
)
_experts, _base, _kernels = _tree.modules
for _module in (_experts.fused_moe, _experts.fused_moe_triton_config):
    _module.logger.setLevel(logging.ERROR)  # or it warns of each untuned shape
    _module.logger.warning_once = _module.logger.warning  # SGLang adds this to every logger as it starts


def fused_experts(p: Problem) -> Tensor:
    if p.slots:
        raise Unsupported("fused_experts takes no adapters")
    is_oai = p.activation.name == "swiglu_oai"
    config = _base.MoeRunnerConfig(
        num_experts=p.experts,
        num_local_experts=p.local_experts,
        activation="silu" if is_oai else p.activation.curve,
        is_gated=p.activation.gated,
        inplace=False,
        gemm1_alpha=p.activation.alpha if is_oai else None,
        gemm1_clamp_limit=p.activation.limit if is_oai else None,
    )
    first = joined_projection(p, interleaved=is_oai)
    ids = p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids]
    with _tree.importable(), torch.compiler.set_stance("force_eager"):  # its torch.compile would need a C++ compiler
        return _experts.fused_experts(
            p.x, first.weight, p.down.weight, (p.topk_weights, ids, None), config, b1=first.bias, b2=p.down.bias
        )


_ACTIVATIONS = ("silu", "gelu", "swiglu_oai", "silu_no_mul", "gelu_no_mul", "relu2_no_mul")
TARGET = FunctionTarget(
    fused_experts,
    Supports(dtypes=("bfloat16", "float16"), weight_formats=("plain",), activations=_ACTIVATIONS, max_slots=0),
    devices=("cpu",),
    source=_experts.__file__,
)
