"""The MoE layers of well-known models, at their real sizes."""

from dataclasses import dataclass
from typing import Any

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.router import Router


@dataclass(frozen=True)
class Preset:
    experts: int
    hidden: int
    intermediate: int
    router: Router
    weight_format: str = "plain"
    activation: str = "silu"
    bias: bool = False
    left_out: str = ""  # what the real layer has and this preset has not
    activation_parameters: tuple[float, ...] = ()
    interleaves: bool = False  # whether gate and up alternate in its fused tensors

    def case(self, tokens: int, **changes: Any) -> Case:
        """A case of this layer; `changes` are any other fields of `Case`."""
        shape: dict[str, Any] = {
            "hidden": self.hidden,
            "intermediate": self.intermediate,
            "experts": self.experts,
            "top_k": self.router.top_k,
            "weight_format": self.weight_format,
            "activation": self.activation,
            "bias": self.bias,
        }
        if changes.get("activation", self.activation) == self.activation:
            shape["activation_parameters"] = self.activation_parameters
        return Case(tokens=tokens, **(shape | changes))


_ROUTED_ONLY = "the shared expert"
_CLAMPED_AT_10: dict[str, Any] = {"activation": "swiglu_clamped", "activation_parameters": (10.0,)}
_GLM_ROUTER = Router(8, "sigmoid", scale=2.5, eps=1e-20)
_DEEPSEEK_V4_ROUTER = Router(6, "sqrt_softplus", scale=1.5, eps=1e-20)

PRESETS = {
    "gpt-oss-20b": Preset(32, 2880, 2880, Router(4), "mxfp4", "swiglu_oai", bias=True, interleaves=True),
    "gpt-oss-120b": Preset(128, 2880, 2880, Router(4), "mxfp4", "swiglu_oai", bias=True, interleaves=True),
    "mixtral-8x7b": Preset(8, 4096, 14336, Router(2)),
    "qwen3-30b-a3b": Preset(128, 2048, 768, Router(8)),
    "olmoe-1b-7b": Preset(64, 2048, 1024, Router(8, renormalize=False)),
    "deepseek-v3": Preset(
        256, 7168, 2048, Router(8, "sigmoid", scale=2.5, groups=8, top_groups=4), "fp8-block", left_out=_ROUTED_ONLY
    ),
    "kimi-k2": Preset(384, 7168, 2048, Router(8, "sigmoid", scale=2.827), "fp8-block", left_out=_ROUTED_ONLY),
    "granite-3.1-1b-a400m": Preset(32, 1024, 512, Router(8)),
    # The defaults of their config classes in transformers 5.27.
    "deepseek-v4-flash": Preset(256, 4096, 2048, _DEEPSEEK_V4_ROUTER, "mxfp4", **_CLAMPED_AT_10, left_out=_ROUTED_ONLY),
    "glm-5": Preset(256, 6144, 2048, _GLM_ROUTER, left_out=_ROUTED_ONLY),
    "glm-5.3-flash": Preset(288, 4096, 2048, _GLM_ROUTER, **_CLAMPED_AT_10, left_out=_ROUTED_ONLY),
    "minimax-m2": Preset(256, 3072, 1536, Router(8, "sigmoid")),
    "minimax-m3": Preset(
        128, 6144, 3072, Router(4, "sigmoid", scale=2.0), activation="swiglu_oai", left_out=_ROUTED_ONLY
    ),
    "qwen3-next-80b-a3b": Preset(512, 2048, 512, Router(10), left_out=_ROUTED_ONLY),
    "qwen3.5-35b-a3b": Preset(256, 2048, 512, Router(8), left_out=_ROUTED_ONLY),
}
_SHORT_NAMES = {"deepseek": "deepseek-v3", "qwen3": "qwen3-30b-a3b"}  # each begins a later preset's name too


def find_preset(name: str) -> Preset | None:
    """The preset of that name in any letter case; `qwen3-30b` is enough for `qwen3-30b-a3b`."""
    name = _SHORT_NAMES.get(name.lower(), name.lower())
    matches = [preset for key, preset in PRESETS.items() if f"{key}-".startswith(f"{name}-")]
    return matches[0] if len(matches) == 1 else None


def require_preset(name: str) -> Preset:
    if preset := find_preset(name):
        return preset
    raise InputError(f"--model: {name!r} is no preset; they are {', '.join(PRESETS)}")
