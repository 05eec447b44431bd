"""Our activations under vLLM's names, with the fields of `FusedMoEConfig` that hold their parameters."""

from typing import Any

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.targets.vllm.library import MOE, find, takes


def is_interleaved(activation: Activation) -> bool:
    """vLLM's interleaved kernel has gpt-oss's parameters built in. Any others go to one that takes halves."""
    return activation.name == "swiglu_oai" and not activation.case_parameters


def translated(activation: Activation) -> tuple[Any, dict[str, Any]]:
    """Its `MoEActivation`, and the settings."""
    name, settings = ("swigluoai", {}) if is_interleaved(activation) else in_halves(activation)
    theirs = {each.value: each for each in find("MoEActivation", f"{MOE}.activation")}
    config = find("FusedMoEConfig", f"{MOE}.config")
    if name not in theirs or not all(takes(config, each) for each in settings):
        raise Unsupported(f"this vLLM has no {activation.name}" + " with these parameters" * bool(settings))
    return theirs[name], settings


def reported(experts: Any, follows_settings: bool) -> tuple[str, ...]:
    """A class cannot report whether it clamps SiLU, so that comes only if it is known to follow the settings."""

    def is_taken(name: str) -> bool:
        try:
            return experts._supports_activation(translated(Activation(name))[0])
        except Unsupported:
            return False

    return tuple(name for name in ALL_ACTIVATIONS if is_taken(name) and (follows_settings or name != "swiglu_clamped"))


def in_halves(a: Activation) -> tuple[str, dict[str, Any]]:
    """Its name and settings, for weights that hold gate's rows and then up's."""
    if a.name == "swiglu_oai":
        return "swigluoai_uninterleave", {"swiglu_alpha": a.alpha, "swiglu_limit": a.limit, "swiglu_beta": a.beta}
    if a.name == "swiglu_clamped":
        return "silu", {"swiglu_limit": a.limit}
    if a.name == "swiglu_step":
        return "swiglustep", {"swiglu_limit": a.limit} if a.case_parameters else {}
    if a.name == "situ":
        return "situ", {"activation_situ_beta": a.gate_cap, "activation_situ_linear_beta": a.up_cap or None}
    return a.name, {}
