"""The experts' formula, from a model's config. A key that bears on it is applied or refused, never ignored."""

import re
from collections.abc import Mapping
from typing import Any

from moecheck.core.activation import Activation
from moecheck.core.formulas import ALL_ACTIVATIONS, UNGATED_SUFFIX
from moecheck.inputs.model_config import LayerConfig
from moecheck.inputs.model_families import FAMILIES, Family

_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function", "ffn_act_fn")
_CURVES = {
    "silu": "silu",
    "swish": "silu",
    "swiglu": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "relu2",
    "swigluoai": "swiglu_oai",
    "swiglu_oai": "swiglu_oai",
    "situ": "situ",
}
# Where a config names one of these curves itself, as Kimi-K3's does SiTU, it must give the parameters too.
_NAMED_PARAMETERS: dict[str, Mapping[str, tuple[str, float | None]]] = {
    "swiglu_oai": FAMILIES["gpt_oss"].parameters,
    "situ": {"gate_cap": ("activation_situ_beta", None), "up_cap": ("activation_situ_linear_beta", None)},
}
_BEARS_ON_FORMULA = re.compile(
    r"glu_|situ_|^(mlp|moe|ffn|experts?|act|activation|gate|up)_\w*(limit|clamp|clip|softcap|multiplier|sparsity)"
    r"|expert_(output_)?norm|^(moe|experts?)_(hidden_)?act"
    r"|^(mlp|moe|ffn|experts?)_(\w+_)?act(ivation)?(_|$)|^(hidden_act|activation|clamp)_"
)
_OF_OTHER_PARTS = re.compile(r"share|router|dense|vision")


def check_family(config: LayerConfig) -> None:
    if config.family and config.family.refusal:
        raise config.error(
            f"has model_type {config.model_type}, whose experts {config.family.refusal}. That cannot be judged"
        )


def weight_on_input(config: LayerConfig) -> bool:
    return (config.family or Family()).weight_on_input or bool(config.settings.get("moe_apply_router_weight_on_input"))


def read_activation(config: LayerConfig, gated: bool) -> Activation:
    """`gated` is what the tensors show."""
    family = config.family
    if family and gated == family.activation.endswith(UNGATED_SUFFIX):
        has = "have a gate projection" if gated else "have no gate projection"
        raise config.error(f"has model_type {config.model_type}, but unlike that family's the stored experts {has}")
    curve = _curve(config)
    sources = family.parameters if family and family.fixed else _NAMED_PARAMETERS.get(curve, {})
    parameters: dict[str, Any] = {name: config.number(*source) for name, source in sources.items()}
    if curve == "swiglu_oai":
        sources = {**sources, "beta": ("swiglu_beta", 1.0)}
        parameters["beta"] = config.number(*sources["beta"])
    _refuse_other_keys(config, curve, {*_ACTIVATION_KEYS, *(key for key, _ in sources.values())})

    if curve == "swiglu_step" and not parameters["limit"]:  # only some layers clamp
        return Activation("silu")
    for name, (key, _) in sources.items():
        if not parameters[name] and name != "beta":
            raise config.error(f"needs a number above 0 for {key}")
    name = curve if gated else curve + UNGATED_SUFFIX
    if name not in ALL_ACTIVATIONS:
        raise config.error(f"names {curve}, for which there is no formula with{'out' * (not gated)} a gate projection")
    return Activation(name, **parameters)


def _curve(config: LayerConfig) -> str:
    family = config.family
    curves = {key: _named_curve(config, key) for key in _ACTIVATION_KEYS if key in config.settings}
    if not curves:
        if family is None:
            raise config.error(f"names no activation (hidden_act), and model_type {config.model_type!r} is not known")
        return family.activation.removesuffix(UNGATED_SUFFIX)
    listed = " and ".join(f"{key} = {config.settings[key]!r:.60}" for key in curves)
    curve, *others = set(curves.values())
    if others:
        raise config.error(f"has {listed}. Remove what the experts do not use")
    if not family or not family.fixed:
        return curve
    if curve not in ("silu", family.activation):
        raise config.error(f"has {listed}, but the experts of {config.model_type} use {family.activation}")
    return family.activation


def _named_curve(config: LayerConfig, key: str) -> str:
    named = config.settings[key]
    named = named.get("name", "silu") if isinstance(named, dict) else named
    if (curve := _CURVES.get(str(named).lower())) is None:
        raise config.error(f"has {key} = {named!r:.60}, which is not one of {', '.join(_CURVES)}")
    return curve


def _refuse_other_keys(config: LayerConfig, curve: str, applied: set[str]) -> None:
    for key in sorted((config.settings.keys() - applied) | (config.outer.keys() - config.settings.keys())):
        if not _BEARS_ON_FORMULA.search(key) or _OF_OTHER_PARTS.search(key):
            continue
        value = config.of_layer(key) if key in config.settings else config.outer[key]
        if value and _CURVES.get(str(value).lower()) != curve:
            raise config.error(
                f"has {key} = {value!r:.60}, which may change the experts' formula. How model_type "
                f"{config.model_type!r} applies it is not known"
            )
