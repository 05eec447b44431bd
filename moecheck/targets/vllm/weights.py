"""Base weights as each of vLLM's back ends wants them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.formats.fp8 import FP8_BLOCK, spread_scales
from moecheck.core.layouts import joined_projection, packed_zeros, unsigned
from moecheck.core.problem import Problem, Projection
from moecheck.harness.guards import banded
from moecheck.targets.vllm import activations
from moecheck.targets.vllm.library import MOE, QUANTIZATION, find


@dataclass(frozen=True)
class Weights:
    """`pack` goes from a padded problem to `(w13, w2, quant_config)`. `multiples` gives what H and I are padded to."""

    pack: Callable[[Problem], tuple[Any, Any, Any]]
    multiples: Callable[[Problem], tuple[int, int]] = lambda _: (1, 1)


def is_interleaved(p: Problem) -> bool:
    return activations.is_interleaved(p.activation)


def two_projections(p: Problem) -> tuple[Projection, Projection]:
    """w13 and w2, without adapters."""
    return joined_projection(p, is_interleaved(p)), p.down.without_adapters()


def group_size(q: Projection) -> int:
    assert q.scales is not None
    return q.shape[2] // q.scales.shape[2]


def config_of(name: str) -> Any:
    return find(name, f"{MOE}.config")


def integer_config(q: Projection, group: int, **tensors: Tensor | None) -> Any:
    return config_of(f"{q.format}_w{8 // q.storage.packing}a16_moe_quant_config")(**tensors, block_shape=[0, group])


def _has_blocks(p: Problem) -> bool:
    if rule := p.up.input_quantization:
        return rule.group is not None
    return any(q.format == "fp8" and q.scales is not None and q.scales.shape[2] > 1 for q in p.projections.values())


def _dense(p: Problem) -> tuple[Any, Any, Any]:
    """vLLM has one scale for all of w13 where we have two, so scales by tensor go as scales by channel."""

    def by_channel(_: str, q: Projection) -> Projection:
        if q.scales is None:
            return q
        return replace(q, scales=spread_scales(q.scales, 1, q.shape[1]).float().contiguous())

    blocks, rule = _has_blocks(p), p.up.input_quantization
    if not is_dense(p) or (rule and rule.codes != p.up.format):
        raise Unsupported("dense weights are plain, FP8 or INT8 by row, and quantized inputs have their format")
    w13, w2 = two_projections(p if blocks else p.with_projections(by_channel))
    tensors = {"w1_scale": w13.scales, "w2_scale": w2.scales, "w1_bias": w13.bias, "w2_bias": w2.bias}
    if w13.format == "fp8" or rule:
        config = config_of(f"{w13.format}_w8a8_moe_quant_config")(
            **tensors,
            a1_scale=_static_scale(w13),
            a2_scale=_static_scale(w2),
            per_act_token_quant=not blocks and (rule is None or rule.scaling == "float"),
            per_out_ch_quant=not blocks,
            **({"block_shape": [FP8_BLOCK, FP8_BLOCK]} if blocks else {}),
        )
    elif w13.format == "int8":
        config = config_of("int8_w8a16_moe_quant_config")(**tensors)
    elif w13.bias is None and w2.bias is None:
        config = config_of("FUSED_MOE_UNQUANTIZED_CONFIG")
    else:
        config = config_of("biased_moe_quant_config")(w13.bias, w2.bias)
    return w13.weight, w2.weight, config


def is_dense(p: Problem) -> bool:
    """Whether the weights are plain, FP8, or INT8 with no groups and no zero points."""

    def is_by_row(q: Projection) -> bool:
        return q.format == "int8" and q.zeros is None and group_size(q) == q.shape[2]

    return all(q.format in ("plain", "fp8") or is_by_row(q) for q in p.projections.values())


def _static_scale(q: Projection) -> Tensor | None:
    rule = q.input_quantization
    return torch.tensor([rule.scale], device=q.weight.device) if rule and rule.scaling == "static" else None


def _grouped(p: Problem) -> tuple[Any, Any, Any]:
    w13, w2 = two_projections(p)
    if not w13.storage.has_groups or group_size(w13) != group_size(w2):
        raise Unsupported("weights in groups are INT4 or INT8, with one size of group for all projections")
    config = integer_config(
        w13, group_size(w13), w1_scale=w13.scales, w2_scale=w2.scales, w1_zp=packed_zeros(w13), w2_zp=packed_zeros(w2)
    )
    return unsigned(w13.weight), unsigned(w2.weight), config


def _swizzled(p: Problem) -> tuple[Any, Any, Any]:
    swizzle, experts = (
        find("_swizzle_mxfp4", f"{QUANTIZATION}.mxfp4_utils"),
        f"{MOE}.experts.gpt_oss_triton_kernels_moe",
    )
    weights, configs, biases = [], [], []
    for q in two_projections(p):
        weight, flex, scales = swizzle(q.weight, q.scales)
        scales.storage.data = banded(scales.storage.data)[0]  # so that a read past them finds NaN
        ogs = find("matmul_ogs", experts).__globals__
        weights.append(weight)
        configs.append(ogs["PrecisionConfig"](weight_scale=scales, flex_ctx=ogs["FlexCtx"](rhs_data=flex)))
        biases.append(None if q.bias is None else q.bias.float())
    return weights[0], weights[1], config_of("mxfp4_w4a16_moe_quant_config")(*configs, *biases)


DENSE = Weights(_dense, lambda p: (FP8_BLOCK, FP8_BLOCK) if _has_blocks(p) else (1, 1))
GROUPED = Weights(_grouped)
# vLLM lays the scales out for eight warps, with which a matmul of 128 outputs or fewer does not compile.
SWIZZLED = Weights(_swizzled, lambda p: (64 if p.hidden > 128 else 192, 64 if p.intermediate > 64 else 128))
