"""The weights that vLLM's loader leaves in a layer, before any of its back ends repacks them, as a `Problem`."""

from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.problem import Problem
from moecheck.inputs.vllm_layout import from_vllm
from moecheck.inputs.vllm_settings import read_activation

GPT_OSS = "GptOssMxfp4MoEMethod"
_FP8 = ("Fp8MoEMethod", "CompressedTensorsW8A8Fp8MoEMethod")
_INTEGERS = "CompressedTensorsWNA16MoEMethod"
_MXFP4 = (GPT_OSS, "CompressedTensorsW4A4Mxfp4MoEMethod")
_NVFP4 = ("CompressedTensorsW4A4Nvfp4MoEMethod", "ModelOptNvFp4FusedMoE")
# Each method's names for the same tensor, after `w13_` or `w2_`.
_CODES, _SCALES = ("weight", "weight_packed"), ("weight_scale", "weight_scale_inv")


def refusal(method: Any, dtype: torch.dtype) -> str | None:
    """Why the weights of that quantization method cannot be read, if they cannot."""
    name = type(method).__name__
    if name not in ("UnquantizedFusedMoEMethod", *_FP8, _INTEGERS, *_MXFP4, *_NVFP4):
        return f"it does not read the weights of {name}"
    if name in _FP8 and tuple(getattr(method, "moe_block_shape", method.weight_block_size) or ()) not in (
        (),
        (FP8_BLOCK, FP8_BLOCK),
    ):
        return f"it takes FP8 blocks of {FP8_BLOCK} by {FP8_BLOCK} only"
    if name == _INTEGERS and method.num_bits not in (4, 8):
        return f"it takes no integers of {method.num_bits} bits"
    if name in _MXFP4 and dtype == torch.float16:
        return "float16 may not hold the range of MXFP4's scales"
    if getattr(method, "csf_scales", False):
        return "it does not read compressed scales"
    return None


def activation_of(layer: Any) -> Activation:
    config = layer.moe_config
    parameters = {name: getattr(layer, name) for name in ("swiglu_limit", "swiglu_alpha", "swiglu_beta")}
    parameters |= {name: getattr(config, name) for name in ("activation_situ_beta", "activation_situ_linear_beta")}
    return read_activation(layer.activation.value, config.is_act_and_mul, parameters)


def is_interleaved(layer: Any) -> bool:
    return layer.activation.value == "swigluoai"


def read(layer: Any) -> Problem:
    """With no tokens and no adapters."""
    tensors = {f"{stem}{part}": each for stem in ("w13", "w2") for part, each in _matrix(layer, stem).items()}
    x = tensors["w2"].new_empty(0, layer.hidden_size, dtype=layer.params_dtype)
    ids = x.new_empty(0, layer.top_k, dtype=torch.int32)
    return from_vllm(
        hidden_states=x,
        topk_weights=ids.float(),
        topk_ids=ids,
        activation=activation_of(layer),
        interleaved=is_interleaved(layer),
        expert_map=layer.expert_map,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
        **tensors,
        **_fp8_inputs(layer),
    )


def _parameter(layer: Any, stem: str, *names: str) -> Tensor | None:
    found = (getattr(layer, f"{stem}_{name}", None) for name in names)
    return next((each.data for each in found if each is not None), None)


def _matrix(layer: Any, stem: str) -> dict[str, Any]:
    """By the endings of the arguments of `from_vllm`."""
    codes, zeros = _parameter(layer, stem, *_CODES), _parameter(layer, stem, "weight_zero_point")
    assert codes is not None
    divisor = _parameter(layer, stem, "weight_global_scale")  # compressed-tensors'. ModelOpt stores a multiplier
    return {
        "": codes.view(torch.uint8) if codes.dtype == torch.int32 else codes,
        "_scale": _parameter(layer, stem, *_SCALES),
        "_zp": None if zeros is None else zeros.mT.contiguous().view(torch.uint8).mT,  # packed along the rows
        "_global_scale": _parameter(layer, stem, "weight_scale_2") if divisor is None else 1 / divisor,
        "_bias": _parameter(layer, stem, "bias"),
    }


def _fp8_inputs(layer: Any) -> dict[str, Any]:
    """FP8 weights get FP8 inputs. Those of other formats stay in 16 bits, as they do in Marlin."""
    method = layer.quant_method
    if type(method).__name__ not in _FP8:
        return {}
    first, second = (_parameter(layer, stem, "input_scale") for stem in ("w13", "w2"))
    if first is None or second is None:
        return {"input_quantization": "fp8-group" if method.weight_block_size else "fp8-token"}
    return {"input_quantization": "fp8-static", "a1_scale": first.max(), "a2_scale": second.max()}
