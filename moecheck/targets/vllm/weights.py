"""Base weights as each of vLLM's back ends wants them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from moecheck.core.formats.fp8 import FP8_BLOCK, spread_scales
from moecheck.core.layouts import joined_projection
from moecheck.core.problem import Problem, Projection
from moecheck.harness.guards import banded
from moecheck.targets.vllm.library import MOE, find

_QUANTIZATION = "model_executor.layers.quantization.utils"


@dataclass(frozen=True)
class Weights:
    """`pack` goes from a padded problem to `(w13, w2, quant_config)`. `multiples` gives what H and I are padded to."""

    pack: Callable[[Problem], tuple[Any, Any, Any]]
    multiples: Callable[[Problem], tuple[int, int]] = lambda _: (1, 1)


def is_interleaved(p: Problem) -> bool:
    return p.activation.name == "swiglu_oai"


def _config(name: str) -> Any:
    return find(name, f"{MOE}.config")


def _has_blocks(p: Problem) -> bool:
    return any(q.format == "fp8" and q.scales is not None and q.scales.shape[2] > 1 for q in p.projections.values())


def _dense(p: Problem) -> tuple[Any, Any, Any]:
    """vLLM has one scale for all of w13 where we have two, so scales by tensor go as scales by channel."""

    def by_channel(_: str, q: Projection) -> Projection:
        return q if q.scales is None else replace(q, scales=spread_scales(q.scales, 1, q.shape[1]).contiguous())

    blocks = _has_blocks(p)
    p = p if blocks else p.with_projections(by_channel)
    w13, w2 = joined_projection(p, is_interleaved(p)), p.down
    if w13.format == "fp8":
        config = _config("fp8_w8a8_moe_quant_config")(
            *(w13.scales, w2.scales),
            w1_bias=w13.bias,
            w2_bias=w2.bias,
            per_act_token_quant=not blocks,
            per_out_ch_quant=not blocks,
            block_shape=[FP8_BLOCK, FP8_BLOCK] if blocks else None,
        )
    elif w13.bias is None and w2.bias is None:
        config = _config("FUSED_MOE_UNQUANTIZED_CONFIG")
    else:
        config = _config("biased_moe_quant_config")(w13.bias, w2.bias)
    return w13.weight, w2.weight, config


def _marlin(p: Problem) -> tuple[Any, Any, Any]:
    w13, w2 = joined_projection(p, is_interleaved(p)), p.down
    prepare = find("prepare_moe_mxfp4_layer_for_marlin", f"{_QUANTIZATION}.marlin_utils_fp4")
    first, second, *scales_and_biases = prepare(
        SimpleNamespace(params_dtype=p.x.dtype), w13.weight, w2.weight, w13.scales, w2.scales, w13.bias, w2.bias
    )
    return first, second, _config("mxfp4_w4a16_moe_quant_config")(*scales_and_biases)


def _swizzled(p: Problem) -> tuple[Any, Any, Any]:
    swizzle, experts = (
        find("_swizzle_mxfp4", f"{_QUANTIZATION}.mxfp4_utils"),
        f"{MOE}.experts.gpt_oss_triton_kernels_moe",
    )
    weights, configs, biases = [], [], []
    for q in (joined_projection(p, is_interleaved(p)), p.down):
        weight, flex, scales = swizzle(q.weight, q.scales)
        scales.storage.data = banded(scales.storage.data)[0]  # so that a read past them finds NaN
        ogs = find("matmul_ogs", experts).__globals__
        weights.append(weight)
        configs.append(ogs["PrecisionConfig"](weight_scale=scales, flex_ctx=ogs["FlexCtx"](rhs_data=flex)))
        biases.append(None if q.bias is None else q.bias.float())
    return weights[0], weights[1], _config("mxfp4_w4a16_moe_quant_config")(*configs, *biases)


WEIGHTS = {
    "dense": Weights(_dense, lambda p: (FP8_BLOCK, FP8_BLOCK) if _has_blocks(p) else (1, 1)),
    "marlin": Weights(_marlin, lambda _: (256, 128)),
    # vLLM lays the scales out for eight warps, with which a matmul of 128 outputs or fewer does not compile.
    "triton_kernels": Weights(_swizzled, lambda p: (64 if p.hidden > 128 else 192, 64 if p.intermediate > 64 else 128)),
}
