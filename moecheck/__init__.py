"""moecheck tells whether a Mixture-of-Experts + LoRA kernel computes the right thing.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import Any

__version__ = "0.2.0.dev0"

_HOMES = {
    "core.activation": ["Activation"],
    "core.alignment": ["AlignProblem", "Alignment"],
    "core.bare_call": ["BareCall"],
    "core.block": ["BlockProblem"],
    "core.case": ["Case"],
    "core.case_parts": ["AdapterFile", "Source", "Split"],
    "core.errors": ["InputError", "Unsupported"],
    "harness.loading": ["load_target"],
    "core.input_quantization": ["InputQuantization"],
    "core.masked": ["MaskedProblem"],
    "core.precision": ["Precision"],
    "inputs.presets": ["PRESETS"],
    "core.problem": ["Problem", "Projection", "SharedExpert"],
    "core.router": ["Router"],
    "core.stages": ["ActivateProblem", "CombineProblem", "LoraProblem", "ProjectProblem", "RouteProblem", "Stage"],
    "core.supports": ["Supports"],
    "core.target": ["Target"],
    "engines.vllm.graphs": ["recording_graphs"],
    "engines.watching": ["watch"],
    "inputs.vllm_layout": ["from_vllm"],
    "inputs.building": ["build"],
    "harness.asserting": ["assert_gradients", "assert_passes"],
    "oracle": [
        "Verdict",
        "assert_correct",
        "expect",
        "judge",
        "judge_alignment",
        "judge_block",
        "judge_gradients",
        "judge_masked",
        "judge_routing",
    ],
    "oracle.stages": ["judge_activation", "judge_combination", "judge_lora", "judge_projection"],
    "plugin.suites": ["suite"],
    "reports.report": ["Report"],
    "reports.tolerances": ["tolerances"],
    "targets.stand_ins": ["SourceTree"],
    "targets.transformers": ["experts_target"],
    "targets.vllm.experts": ["vllm_target"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
_SUBPACKAGES = ("core", "fuzz", "inputs", "interpreter", "optimized", "oracle", "reference")

__all__ = list(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"moecheck.{name}")
    if name in _HOME_OF:
        return getattr(importlib.import_module(f"moecheck.{_HOME_OF[name]}"), name)
    raise AttributeError(f"module 'moecheck' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
