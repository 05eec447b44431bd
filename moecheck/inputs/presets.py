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
        return Case(tokens=tokens, **(shape | changes))


_ROUTED_ONLY = "the shared expert"

PRESETS = {
    "gpt-oss-20b": Preset(32, 2880, 2880, Router(4), "mxfp4", "swiglu_oai", bias=True),
    "gpt-oss-120b": Preset(128, 2880, 2880, Router(4), "mxfp4", "swiglu_oai", bias=True),
    "mixtral-8x7b": Preset(8, 4096, 14336, Router(2)),
    "qwen3-30b-a3b": Preset(128, 2048, 768, Router(8)),
    "olmoe-1b-7b": Preset(64, 2048, 1024, Router(8, renormalize=False)),
    "deepseek-v3": Preset(
        256, 7168, 2048, Router(8, "sigmoid", scale=2.5, groups=8, top_groups=4), "fp8-block", left_out=_ROUTED_ONLY
    ),
    "kimi-k2": Preset(384, 7168, 2048, Router(8, "sigmoid", scale=2.827), "fp8-block", left_out=_ROUTED_ONLY),
    "granite-3.1-1b-a400m": Preset(32, 1024, 512, Router(8)),
}


def find_preset(name: str) -> Preset | None:
    """The preset of that name in any letter case; `qwen3-30b` is enough for `qwen3-30b-a3b`."""
    matches = [preset for key, preset in PRESETS.items() if f"{key}-".startswith(f"{name.lower()}-")]
    return matches[0] if len(matches) == 1 else None


def require_preset(name: str) -> Preset:
    if preset := find_preset(name):
        return preset
    raise InputError(f"--model: {name!r} is no preset; they are {', '.join(PRESETS)}")
