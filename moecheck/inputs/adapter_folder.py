"""An adapter's folder, and which of its tensors belong to the routed experts of a layer."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from moecheck.core.errors import InputError
from moecheck.inputs.checkpoint import Checkpoint

# The block is `mlp.`, `mixer.` or the like. Gemma 4 has none: its experts are children of the layer.
_IN_A_LAYER = re.compile(
    r"(?:base_model\.model\.)?"
    r"(?P<prefix>(?:.*\.)?layers\.(?P<layer>\d{1,6})\.(?:(?!experts\.)(?P<block>\w+)\.)?)"
    r"(?P<rest>.*)"
)
_ROUTED = "the routed experts"


@dataclass(frozen=True)
class ExpertTensor:
    name: str  # in the file
    prefix: str  # such as `model.layers.3.mlp.`
    rest: str  # such as `experts.0.up_proj.lora_A.weight`


class AdapterFolder(Checkpoint):
    CONFIG, WEIGHTS, OTHER_NAMES = "adapter_config.json", "adapter_model.safetensors", " or adapter file"
    AUTOMODEL_CONFIG = "automodel_peft_config.json"

    def automodel_config(self) -> dict[str, Any]:
        """The settings that NeMo AutoModel keeps out of adapter_config.json. Other writers have none."""
        return self._json(self.AUTOMODEL_CONFIG) if self._find(self.AUTOMODEL_CONFIG) else {}

    def expert_layers(self) -> set[int]:
        found = (_IN_A_LAYER.fullmatch(name) for name in self.files)
        if layers := {int(each["layer"]) for each in found if each and _part_of_layer(each) == _ROUTED}:
            return layers
        raise InputError(f"{self.model} adapts no routed expert: none of its {len(self.files)} tensors belongs to one")

    def expert_tensors(self, layer: int) -> tuple[list[ExpertTensor], Counter[str]]:
        """Those of that layer's routed experts, and how many tensors each other part of the model has."""
        if layer not in (layers := self.expert_layers()):
            raise self.error(f"has no expert tensors in layer {layer}, only in {', '.join(map(str, sorted(layers)))}")
        tensors = []
        others: Counter[str] = Counter()
        for name in self.files:
            found = _IN_A_LAYER.fullmatch(name)
            if not found:
                others["the model outside its layers"] += 1
            elif int(found["layer"]) != layer:
                others["other layers"] += 1
            elif (part := _part_of_layer(found)) != _ROUTED:
                others[part] += 1
            else:
                tensors.append(ExpertTensor(name, found["prefix"], found["rest"]))
        return tensors, others

    def error(self, what: str) -> InputError:
        return InputError(f"the adapter {self.model} {what}")


def _part_of_layer(found: re.Match[str]) -> str:
    block, rest = found["block"] or "", found["rest"]
    if "attn" in block or "attention" in block:
        return "attention"
    if "shared" in block or rest.startswith("shared"):
        return "the shared expert"
    if rest.startswith(("experts.", "input_linear.", "output_linear.")):
        return _ROUTED
    if block == "router" or rest.startswith(("gate.", "router.")):
        return "the router"
    return f"this layer's {block or rest}"
