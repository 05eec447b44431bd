"""What a checkpoint's configs say of its quantization, beyond what the tensors show."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from moecheck.core.errors import InputError
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.model_config import text_sections

# Others use the same tensor names for other packings.
_METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gptq", "modelopt", "mxfp4", "mxfp8")
# Older releases of each tool keep the settings in a file of their own.
_OWN_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True)
class QuantizationConfig:
    model: str
    settings: dict[str, Any]

    @classmethod
    def read(cls, checkpoint: Checkpoint, has_scales: bool) -> "QuantizationConfig":
        for section in text_sections(checkpoint):
            for key in ("quantization_config", "compression_config"):
                if isinstance(section.get(key), dict):
                    return cls(checkpoint.model, section[key])
        for name, method in _OWN_FILES.items() if has_scales else ():
            if settings := checkpoint.optional_json(name):
                return cls(checkpoint.model, {"quant_method": method} | settings)
        return cls(checkpoint.model, {})

    @property
    def method(self) -> str:
        method = str(self.settings.get("quant_method") or "").lower()
        return "modelopt" if method.startswith("modelopt") else method

    def check(self, has_scales: bool) -> None:
        if self.settings.get("transform_config"):
            raise self.error("has a transform_config: rotations of the activations are not part of the formula")
        if has_scales and self.method and self.method not in _METHODS:
            raise self.error(f"has quant_method {self.method!r:.60}, which is not one of {', '.join(_METHODS)}")

    def of_weights(self, *keys: str) -> list[Any]:
        """Every value of those keys, at any depth. Each group of modules may have its own."""
        return [value for key, value in _entries(self.settings) if key in keys and value is not None]

    @property
    def expert_algorithms(self) -> set[str]:
        """ModelOpt's `quant_algo`. With mixed precision each module has its own."""
        of_experts = [
            entry.get("quant_algo")
            for modules in self.of_weights("quantized_layers")
            for name, entry in (modules.items() if isinstance(modules, dict) else ())
            if ".experts" in name and isinstance(entry, dict)
        ]
        return set(map(str, of_experts or self.of_weights("quant_algo")))

    def input_settings(self, weight_bits: int) -> list[dict[str, Any]]:
        """compressed-tensors' `input_activations`, of the groups of modules whose weights have that many bits."""
        groups = self.settings.get("config_groups")
        return [
            group["input_activations"]
            for group in (groups.values() if isinstance(groups, dict) else ())
            if isinstance(group, dict) and isinstance(group.get("input_activations"), dict)
            if isinstance(group.get("weights"), dict) and group["weights"].get("num_bits") == weight_bits
        ]

    def error(self, what: str) -> InputError:
        return InputError(f"the quantization config of {self.model} {what}")


def _entries(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    sections = [settings]
    while sections:
        for key, value in sections.pop().items():
            yield key, value
            if isinstance(value, dict) and not key.endswith(("_activations", "kv_cache_scheme")):
                sections.append(value)
