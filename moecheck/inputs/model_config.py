"""The settings that a checkpoint's config.json gives one layer of its language model."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from moecheck.core.errors import InputError
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.model_families import FAMILIES, Family

_TEXT_SECTIONS = ("thinker_config", "text_config", "language_config", "llm_config")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_EXPERT_COUNT_KEYS = ("moe_num_experts", "n_routed_experts", "num_local_experts", "num_experts")


@dataclass(frozen=True)
class LayerConfig:
    model: str
    layer: int
    model_type: str
    settings: dict[str, Any]  # without those that are null
    outer: dict[str, Any] = field(default_factory=dict)  # of the sections that hold the language model's

    @classmethod
    def read(cls, checkpoint: Checkpoint, layer: int) -> "LayerConfig":
        sections = text_sections(checkpoint)
        model_types = [each["model_type"] for each in sections if each.get("model_type")]
        text = sections[-1]
        settings = text | _section(text, "ffn_config")
        by_layer = _section(text, "per_layer_config")
        for key in by_layer:
            if re.fullmatch(f"0*{layer}", key):
                settings |= _section(by_layer, key)
        settings = {key: value for key, value in settings.items() if value is not None}
        outer = {key: value for each in sections[:-1] for key, value in each.items()}
        return cls(checkpoint.model, layer, str(model_types[-1]) if model_types else "", settings, outer)

    @property
    def family(self) -> Family | None:
        return FAMILIES.get(self.model_type.removesuffix("_text"))

    @property
    def top_k(self) -> int:
        key = next((key for key in _TOP_K_KEYS if key in self.settings), _TOP_K_KEYS[0])
        value = self.of_layer(key)
        if type(value) is not int:
            raise self.error(f"needs a whole number for {key}; got {value!r:.60}")
        return value

    @property
    def expert_counts(self) -> dict[str, int]:
        """Each key that gives the number of experts. Some configs carry a stale one beside the true one."""
        values = {key: self.settings.get(key) for key in _EXPERT_COUNT_KEYS}
        if self.family and self.family.has_vision_experts:
            values = {key: value[0] if isinstance(value, list) and value else value for key, value in values.items()}
        return {key: value for key, value in values.items() if type(value) is int and value > 0}

    def of_layer(self, key: str) -> Any:
        """A list has one entry for each layer."""
        value = self.settings.get(key)
        if not isinstance(value, list):
            return value
        if value and self.layer >= len(value):
            raise self.error(f"has no entry for layer {self.layer} in {key}")
        return value[self.layer] if value else None

    def number(self, key: str, default: float | None) -> float | None:
        if (value := self.of_layer(key)) is None:
            return default
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise self.error(f"needs a number from 0 up for {key}; got {value!r:.60}")
        return float(value)

    def error(self, what: str) -> InputError:
        return InputError(f"config.json of {self.model} {what}")


def text_sections(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    """The config, and each section on the way down to that of the language model."""
    sections = [checkpoint.config]
    for name in _TEXT_SECTIONS:
        if inner := _section(sections[-1], name):
            sections.append(inner)
    return sections


def _section(config: dict[str, Any], name: str) -> dict[str, Any]:
    return config[name] if isinstance(config.get(name), dict) else {}
