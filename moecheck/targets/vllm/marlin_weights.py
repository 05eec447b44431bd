"""Base weights as Marlin wants them, packed by vLLM's own functions."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.formats.base import WHOLE_ROW
from moecheck.core.formats.mxfp8 import MXFP8_BLOCK
from moecheck.core.layouts import unsigned
from moecheck.core.problem import Problem, Projection
from moecheck.targets.vllm.library import QUANTIZATION, find
from moecheck.targets.vllm.weights import Weights, config_of, group_size, integer_config, two_projections

_LINEAR_IN_UP = ("silu", "gelu", "gelu_tanh")
_ONE_SCALE = "Marlin has one global scale for gate and up"
ONE_GLOBAL_SCALE = {_ONE_SCALE: {"unequal_global_scales": True}}  # for `Supports.excludes`


def _utility(name: str, suffix: str = "") -> Any:
    return find(name, f"{QUANTIZATION}.marlin_utils{suffix}")


def _biases(w13: Projection, w2: Projection) -> dict[str, Tensor | None]:
    permute = _utility("marlin_permute_bias")
    return {name: None if q.bias is None else permute(q.bias) for name, q in (("w1_bias", w13), ("w2_bias", w2))}


def _mxfp4(p: Problem) -> tuple[Any, Any, Any]:
    w13, w2 = two_projections(p)
    first, second, *scales_and_biases = _utility("prepare_moe_mxfp4_layer_for_marlin", "_fp4")(
        SimpleNamespace(params_dtype=p.x.dtype), w13.weight, w2.weight, w13.scales, w2.scales, w13.bias, w2.bias
    )
    return first, second, config_of("mxfp4_w4a16_moe_quant_config")(*scales_and_biases)


def _mxfp8(p: Problem) -> tuple[Any, Any, Any]:
    w13, w2 = two_projections(p)
    prepare = _utility("prepare_mxfp8_moe_layer_for_marlin", "_fp8")
    first, second, *scales = prepare(SimpleNamespace(), w13.weight, w2.weight, w13.scales, w2.scales)
    config = config_of("fp8_w8a16_moe_quant_config")(*scales, **_biases(w13, w2), block_shape=[1, MXFP8_BLOCK])
    return first, second, config


def _nvfp4(p: Problem) -> tuple[Any, Any, Any]:
    if any(q.bias is not None for q in p.projections.values()):
        raise Unsupported("vLLM gives NVFP4 no biases")
    w13, w2 = two_projections(with_one_global_scale(p))
    layer = SimpleNamespace(
        num_experts=p.local_experts,
        hidden_size=p.hidden,
        intermediate_size_per_partition=p.intermediate,
        params_dtype=p.x.dtype,
    )
    first, w1_scale, g1, second, w2_scale, g2 = _utility("prepare_nvfp4_moe_layer_for_marlin", "_fp4")(
        layer, w13.weight, w13.scales, w13.global_scales, w2.weight, w2.scales, w2.global_scales, p.activation.gated
    )
    return first, second, config_of("nvfp4_w4a16_moe_quant_config")(g1, g2, w1_scale, w2_scale)


def with_one_global_scale(p: Problem) -> Problem:
    """The same layer, with gate's global scale for up too. Down's makes up for it, where that changes no answer."""
    gate, up, down = (getattr(q, "global_scales", None) for q in (p.gate, p.up, p.down))
    if gate is None or up is None or down is None or torch.equal(gate, up):
        return p
    if p.rank or p.activation.name not in _LINEAR_IN_UP:
        raise Unsupported(f"{_ONE_SCALE}, and these differ")
    return replace(p, up=replace(p.up, global_scales=gate), down=replace(p.down, global_scales=down * up / gate))


def _integers(p: Problem) -> tuple[Any, Any, Any]:
    w13, w2 = two_projections(p)
    tensors = _biases(w13, w2)
    weights = []
    for name, q in (("w1", w13), ("w2", w2)):
        assert q.scales is not None
        (_, out, inputs), bits = q.shape, 8 // q.storage.packing
        # Our bytes, read as words, are compressed-tensors' packing. Marlin takes GPTQ's, which is its transpose.
        words = unsigned(q.weight).contiguous().view(torch.int32).mT.contiguous()
        weights.append(find("gptq_marlin_moe_repack", "_custom_ops")(words, inputs, out, bits))
        scales = q.scales.to(p.x.dtype).mT.contiguous()
        tensors[f"{name}_scale"] = _utility("marlin_moe_permute_scales")(scales, inputs, out, group_size(q))
        if q.zeros is not None:
            pack, groups = _utility("marlin_zero_points"), q.zeros.shape[2]
            tensors[f"{name}_zp"] = torch.stack([pack(each.T.int(), groups, out, bits) for each in q.zeros])
    group = group_size(w13) if group_size(w13) == group_size(w2) else WHOLE_ROW
    return weights[0], weights[1], integer_config(w13, group, **tensors)


_PACKERS = {"mxfp4": _mxfp4, "mxfp8": _mxfp8, "nvfp4": _nvfp4, "int4": _integers, "int8": _integers}


def _pack(p: Problem) -> tuple[Any, Any, Any]:
    if p.up.format not in _PACKERS:
        raise Unsupported(f"{p.up.format} weights are not packed for Marlin")
    return _PACKERS[p.up.format](p)


MARLIN = Weights(_pack, lambda _: (256, 128))
