"""vLLM's names for an activation and for the quantization of inputs, and its `FusedMoEQuantConfig`."""

from typing import Any

import torch
from torch import Tensor

from moecheck.core import formulas
from moecheck.core.activation import Activation, as_activation
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import RULES, UNQUANTIZED, InputQuantization

_OUR_NAMES = {
    "swigluoai": "swiglu_oai",
    "swigluoai_uninterleave": "swiglu_oai",
    "swiglustep": "swiglu_step",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PARAMETERS = {
    "swiglu_limit": "limit",
    "swiglu_alpha": "alpha",
    "swiglu_beta": "beta",
    "activation_situ_beta": "gate_cap",
    "activation_situ_linear_beta": "up_cap",
}
_NO_EFFECT = {"swiglu_alpha": 1.0, "swiglu_beta": 0.0}  # on SiLU
_REQUIRED = {"swigluoai_uninterleave": "swiglu_limit", "situ": "activation_situ_beta"}
# Arguments of `from_vllm`, and the attributes of the config that hold them.
_FROM_CONFIG = {
    "w13_scale": "w1_scale",
    "w2_scale": "w2_scale",
    "w13_zp": "w1_zp",
    "w2_zp": "w2_zp",
    "w13_bias": "w1_bias",
    "w2_bias": "w2_bias",
    "a1_scale": "a1_scale",
    "a2_scale": "a2_scale",
    "swiglu_limit": "gemm1_clamp_limit",
    "swiglu_alpha": "gemm1_alpha",
    "swiglu_beta": "gemm1_beta",
}
_CODES = {torch.float8_e4m3fn: "fp8", "fp8": "fp8", torch.float8_e4m3fnuz: "fnuz", torch.int8: "int8"}
# Where the config does not say which of two rules the kernel follows.
_GROUP_RULES = {
    "fp8": "fp8-group or, where vLLM can use DeepGEMM, fp8-group-ue8m0",
    "int8": "int8-group or, for vLLM's Triton kernel, int8-group-truncated",
}


def read_activation(activation: Any, gated: bool, arguments: dict[str, Any]) -> Activation:
    """From vLLM's name or ours, with the parameters among `arguments`. `gated` is for a torch function."""
    given = {key: float(arguments[key]) for key in _PARAMETERS if arguments[key] is not None}
    if not isinstance(activation, str) or activation == "relu2":
        if given:
            raise InputError(f"{min(given)} cannot be applied to the activation {activation!r:.60}")
        return Activation.of(formulas.relu2) if activation == "relu2" else as_activation(activation, gated)
    if (required := _REQUIRED.get(activation)) and required not in given:
        raise InputError(f"{activation} needs {required}")
    name = _OUR_NAMES.get(activation, activation)
    if activation == "swigluoai_uninterleave":
        given = _NO_EFFECT | given
    elif name == "situ":
        given["activation_situ_linear_beta"] = max(0.0, given.get("activation_situ_linear_beta", 0.0))
    elif name != "swiglu_oai":
        given = {key: value for key, value in given.items() if _NO_EFFECT.get(key) != value}
        name = "swiglu_clamped" if name == "silu" and "swiglu_limit" in given else name
    parameters = Activation(name).parameters
    for key, value in given.items():
        if _PARAMETERS[key] not in parameters:
            raise InputError(f"{activation} has no use for {key} = {value:g}")
        parameters[_PARAMETERS[key]] = value
    return Activation.with_parameters(name, tuple(parameters.values()))


def input_rules(rule: Any, a1_scale: Any, a2_scale: Any, weight_family: str) -> list[InputQuantization | None]:
    """For x and for the hidden values. Scales alone mean the static rule that goes with the weights."""
    scales = [_one_scale("a1_scale", a1_scale), _one_scale("a2_scale", a2_scale)]
    has_scales = scales != [None, None]
    if rule is None and has_scales:
        rule = "nvfp4" if weight_family == "nvfp4" else f"{weight_family}-static"
        if rule not in RULES:
            raise InputError(f"a1_scale and a2_scale need an input_quantization with {weight_family} weights")
    if rule is None or rule == UNQUANTIZED or isinstance(rule, InputQuantization):
        if has_scales:
            raise InputError("a1_scale and a2_scale go with the name of a static rule as input_quantization")
        return [rule if isinstance(rule, InputQuantization) else None] * 2
    if isinstance(rule, str) and rule in RULES:
        is_static = RULES[rule].has_given_scale
        if any((scale is not None) != is_static for scale in scales):
            raise InputError(f"{rule} takes {'both' if is_static else 'neither'} of a1_scale and a2_scale")
    return [InputQuantization.named(rule, scale) for scale in scales]


def _one_scale(name: str, scale: Tensor | float | None) -> float | None:
    if scale is None:
        return None
    values = scale.detach().double().unique().tolist() if isinstance(scale, Tensor) else [scale]
    if len(values) != 1:
        raise InputError(f"{name} must be one number for all experts; it holds {len(values)} different ones")
    return values[0]


def with_quant_config(arguments: dict[str, Any], config: Any) -> dict[str, Any]:
    """The arguments, with what the config says in place of those that are None."""
    try:
        found = {name: getattr(config, attribute) for name, attribute in _FROM_CONFIG.items()}
        weights, inputs, alphas = config.weight_quant_dtype, config.quant_dtype, (config.g1_alphas, config.g2_alphas)
    except (AttributeError, AssertionError) as error:  # it asserts that scales are tensors, and not swizzled ones
        raise InputError("quant_config must be a FusedMoEQuantConfig of vLLM whose scales are tensors") from error
    if inputs == "nvfp4":
        raise InputError(
            "with NVFP4 inputs, what quant_config holds differs by back end. Give the checkpoint's own values as "
            "w13_scale, w13_global_scale, a1_scale and the like"
        )
    if weights == "nvfp4":
        found |= {"w13_global_scale": alphas[0], "w2_global_scale": alphas[1]}
    elif weights == "int4" and alphas[0] is not None:
        raise InputError("quant_config has INT4 scales that were split for CUTLASS: give w13_scale and w2_scale")
    if isinstance(weights, str):
        found["weight_format"] = weights
    if arguments["input_quantization"] is None and not arguments["fp8_activations"]:
        found["input_quantization"] = config_rule(config)
    return found | {name: value for name, value in arguments.items() if value is not None or name not in found}


def config_rule(config: Any) -> str:
    if config.quant_dtype in (None, "mxfp4", "mxfp8"):
        return config.quant_dtype or UNQUANTIZED
    if (codes := _CODES.get(config.quant_dtype)) is None:
        raise InputError(f"quant_config has inputs of {config.quant_dtype}, for which there is no rule")
    if config.block_shape is None:
        dynamic = "token" if config.per_act_token_quant else "tensor"
        return f"{codes}-{dynamic if config.a1_scale is None else 'static'}"
    if codes in _GROUP_RULES:
        raise InputError(f"quant_config does not tell the rule: give input_quantization, {_GROUP_RULES[codes]}")
    return f"{codes}-group"
