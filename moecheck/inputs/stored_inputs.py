"""How a checkpoint says that its experts' inputs are quantized, and the static scales that it keeps for them."""

from collections.abc import Iterable
from typing import Any

import torch

from moecheck.core.errors import InputError
from moecheck.core.formats.base import WeightFormat
from moecheck.core.input_quantization import RULES, UNQUANTIZED
from moecheck.inputs.expert_tensors import StoredProjection
from moecheck.inputs.quantization_config import QuantizationConfig

UNKNOWN_RULE = "a rule that moecheck does not have"
_MULTIPLIERS, _DIVISOR = ("input_scale", "activation_scale"), "input_global_scale"
_SCALES = (*_MULTIPLIERS, _DIVISOR)
INPUT_PARTS = (*_SCALES, "input_zero_point", "input_scale_ub")
# By compressed-tensors' type, bits, strategy and group size.
_DYNAMIC_RULES = {
    "float 8 token": "fp8-token",
    "float 8 tensor": "fp8-tensor",
    "float 8 group 128": "fp8-group",
    "float 8 group 32": "mxfp8",
    "float 4 group 32": "mxfp4",
    "float 4 tensor_group 16": "nvfp4",
    "int 8 token": "int8-token",
    "int 8 tensor": "int8-tensor",
    "int 8 group 128": "int8-group",
}
_STATIC_RULES = {"float 8 tensor": "fp8-static", "int 8 tensor": "int8-static", "float 4 tensor_group 16": "nvfp4"}
_MODELOPT_RULES = {"FP8_PER_CHANNEL_PER_TOKEN": "fp8-token", "MXFP8": "mxfp8"}


def declared_rule(config: QuantizationConfig, storage: WeightFormat, down: StoredProjection) -> str:
    """A value of `Case.input_quantization`, or `UNKNOWN_RULE`."""
    has_scales = any(part in down.names for part in _SCALES)
    rule = _rule(config, storage, has_scales) if storage.is_quantized else UNQUANTIZED
    if rule == UNQUANTIZED or (rule in RULES and RULES[rule].has_given_scale == has_scales):
        return rule
    return UNKNOWN_RULE


def _rule(config: QuantizationConfig, storage: WeightFormat, has_scales: bool) -> str:
    family = storage.family
    if config.method == "compressed-tensors":
        rules = {_compressed_tensors_rule(each) for each in config.input_settings(8 // storage.packing)}
        return UNKNOWN_RULE if len(rules) > 1 else next(iter(rules), UNQUANTIZED)
    algorithms = config.expert_algorithms
    if any(name.startswith("W4A16") for name in algorithms):  # its files keep input scales that no kernel reads
        return UNQUANTIZED
    if has_scales:
        return "nvfp4" if family == "nvfp4" and "W4A8_NVFP4_FP8" not in algorithms else f"{family}-static"
    if config.method == "modelopt":
        return next((rule for name, rule in _MODELOPT_RULES.items() if {name} == algorithms), UNQUANTIZED)
    if family == "mxfp8":
        return "mxfp8"
    if config.method not in ("fp8", "fbgemm_fp8"):
        return UNQUANTIZED
    if family == "mxfp4" or "block" in storage.name:
        is_ue8m0 = config.settings.get("scale_fmt") == "ue8m0" or storage.name.endswith("ue8m0")
        return "fnuz-group" if family == "fnuz" else "fp8-group-ue8m0" if is_ue8m0 else "fp8-group"
    return f"{family}-{'token' if storage.name.endswith('channel') else 'tensor'}"


def _compressed_tensors_rule(settings: dict[str, Any]) -> str:
    kind = " ".join(str(settings[key]) for key in ("type", "num_bits", "strategy", "group_size") if settings.get(key))
    rules = _DYNAMIC_RULES if settings.get("dynamic") else _STATIC_RULES
    return rules.get(kind, UNKNOWN_RULE) if settings.get("symmetric", True) else UNKNOWN_RULE


def largest_scale(projections: Iterable[StoredProjection]) -> float:
    """One static scale for all experts of those projections, as a multiplier. vLLM takes the largest too."""
    scales = []
    for each in projections:
        if (part := next((part for part in _SCALES if part in each.names), None)) is None:
            raise InputError(f"{each.label} has no input scale, as down has")
        stored = each.read_part(part, range(each.experts)).float().flatten()
        if not (stored.numel() and (stored > 0).all() and stored.isfinite().all()):
            raise InputError(f"the {part} of {each.label} must hold numbers above zero")
        scales.append(1 / stored if part == _DIVISOR else stored)
    return float(torch.cat(scales).max())
