"""Axolotl's ScatterMoE-LoRA as its trainer runs it: behind transformers' experts interface, with PEFT's wrappers."""

from dataclasses import replace
from typing import Any

from moecheck.core.precision import Precision
from moecheck.targets.stand_ins import SourceTree
from moecheck.targets.transformers import experts_target

_PACKAGE = "axolotl.integrations.kernels.libs.scattermoe_lora"
# The packages above these would load the whole trainer.
_tree = SourceTree([f"{_PACKAGE}.{name}" for name in ("experts", "experts_lora_fastpath")], stand_ins={})
_experts, _fast_path = _tree.modules

with _tree.importable():
    _experts.register_scattermoe_experts()
    _fast_path.patch_paramwrapper_fastpath()


def _with_its_imports(holder: Any) -> None:
    holder.experts.forward = _tree.importable()(holder.experts.forward)


TARGET = replace(
    experts_target("scattermoe", _with_its_imports, Precision(tf32=True), expert_map=False, one_adapter=True),
    source=_experts.__file__,
)
