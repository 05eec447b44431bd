"""SGLang's `fused_experts`, run in the interpreter from the source in its wheel.

pip download --no-deps sglang==1.0.1 && unzip -q sglang-*.whl -d peers
PYTHONPATH=peers moecheck check --target examples/sglang_fused_experts.py:TARGET --device cpu
PYTHONPATH=peers moecheck fuzz --target examples/sglang_fused_experts.py:QUANTIZED --device cpu

It takes the path that it would on an H100, with dependent launch. Its CUDA kernels cannot run, so the alignment, SiLU
and GELU are moecheck's. The top-k sum and the quantization of inputs are always SGLang's Triton ones.
"""

import contextlib
import functools
import logging
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moecheck import Activation, AlignProblem, Problem, Projection, Supports, Unsupported, reference
from moecheck.core.layouts import joined_projection, padded
from moecheck.core.target import FunctionTarget
from moecheck.targets.stand_ins import SourceTree

_RUNNER = "sglang.srt.layers.moe.moe_runner"
_QUANTIZATION = "sglang.kernels.ops.quantization"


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
    "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: True, "is_hip_runtime": _no, "is_musa_runtime": _no},
    "sglang.kernels.ops.activation.silu_and_mul_block_quant": {},
    "sglang.kernels.arch": {},
    _QUANTIZATION: {},
    f"{_QUANTIZATION}.per_tensor_quant_fp8": {},
    f"{_QUANTIZATION}.per_token_group_quant": {},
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
        **dict.fromkeys(("is_cuda", "is_sm90_supported"), lambda: True),
        "get_device_name": lambda: torch.cuda.get_device_name("cpu"),
    },
    "sglang.srt.utils.patch_torch": {"register_fake_if_exists": lambda _: lambda function: function},
    "sglang.srt.utils.aiter": {"use_aiter": _no},
    "sglang.srt.utils.custom_op": {"register_custom_op": lambda **_: lambda function: function},
    _RUNNER: {"MoeRunnerConfig": SimpleNamespace},  # only for a default argument
    f"{_RUNNER}.triton_utils.moe_align_block_size": {"moe_align_block_size": _align},
}
_tree = SourceTree(
    [
        *(f"{_RUNNER}.triton_utils", f"{_RUNNER}.base", "sglang.kernels.ops.moe.fused_moe_triton_kernels"),
        *(f"{_QUANTIZATION}.fp8_kernel", f"{_QUANTIZATION}.int8_kernel"),
    ],
    _STAND_INS,
)
_experts, _base, _kernels, _fp8, _int8 = _tree.modules
for _module in (_experts.fused_moe, _experts.fused_moe_triton_config):
    _module.logger.setLevel(logging.ERROR)  # or it warns of each untuned shape
    _module.logger.warning_once = _module.logger.warning  # SGLang adds this to every logger as it starts


def _scaled_fp8_quant(x: Tensor, scale: Tensor | None, use_per_token_if_dynamic: bool) -> tuple[Tensor, Tensor]:
    return _fp8._per_token_group_quant_8bit_raw(x, x.shape[1]) if scale is None else _fp8.static_quant_fp8(x, scale)


_kernels.scaled_fp8_quant = _scaled_fp8_quant
_kernels.sglang_per_token_group_quant_fp8 = _fp8._per_token_group_quant_8bit_raw
_kernels.sglang_per_token_group_quant_int8 = _int8.per_token_group_quant_int8


def _quantization(first: Projection, down: Projection) -> dict[str, Any]:
    """The arguments that say how weights and inputs are quantized."""
    rule = first.input_quantization
    if rule is None:
        return {}
    arguments: dict[str, Any] = {f"use_{rule.codes}_w8a8": True, "per_channel_quant": not rule.group}
    if rule.group:  # our INT8 weights have scales for each row, and FP8 for each block of rows
        arguments["block_shape"] = [1 if rule.codes == "int8" else rule.group, rule.group]
    for number, q in enumerate((first, down), 1):
        arguments[f"w{number}_scale"] = q.scales.float()
        if rule.scaling == "static":
            arguments[f"a{number}_scale"] = torch.tensor([q.input_quantization.scale])
    return arguments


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
    if p.up.input_quantization and p.up.input_quantization.name == "fp8-group":
        p = padded(p, 1, 128)  # or gate and up would share a block of scales
    first = joined_projection(p, interleaved=is_oai)
    ids = p.topk_ids if p.expert_map is None else p.expert_map[p.topk_ids]
    with _tree.importable(), torch.compiler.set_stance("force_eager"):  # its torch.compile would need a C++ compiler
        return _experts.fused_experts(
            *(p.x, first.weight, p.down.weight, (p.topk_weights, ids, None), config),
            b1=first.bias,
            b2=p.down.bias,
            **_quantization(first, p.down),
        )


_ACTIVATIONS = ("silu", "gelu", "swiglu_oai", "silu_no_mul", "gelu_no_mul", "relu2_no_mul")
TARGET = FunctionTarget(
    fused_experts,
    Supports(dtypes=("bfloat16", "float16"), weight_formats=("plain",), activations=_ACTIVATIONS, max_slots=0),
    devices=("cpu",),
    source=_experts.__file__,
)

# Each rule for the inputs, with the weights that it goes with. Its kernel for groups of INT8 truncates.
_WEIGHTS = {
    "fp8-token": "fp8-channel",
    "fp8-static": "fp8-channel",
    "fp8-group": "fp8-block",
    "int8-token": "int8",
    "int8-group-truncated": "int8",
}
_FORMATS = tuple(dict.fromkeys(_WEIGHTS.values()))
_EXCLUDES = {
    **{
        f"{rule} inputs go with {weights} weights": {
            "input_quantization": rule,
            "weight_format": tuple(each for each in _FORMATS if each != weights),
        }
        for rule, weights in _WEIGHTS.items()
    },
    "INT8 inputs by token go with weights by row": {"input_quantization": "int8-token", "group_size": 128},
    "INT8 inputs in groups go with weights in groups": {"input_quantization": "int8-group-truncated", "group_size": -1},
    "interleaved rows share no block of scales": {"weight_format": "fp8-block", "activation": "swiglu_oai"},
}
QUANTIZED = replace(
    TARGET,
    supports=replace(
        TARGET.supports,
        weight_formats=_FORMATS,
        group_sizes=(-1, 128),
        input_quantizations=tuple(_WEIGHTS),
        repeated_ids=True,
        excludes=_EXCLUDES,
    ),
)
