"""Liger's fused experts. They have no adapters of their own, so PEFT adds B·A to the weights that they get."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.core.errors import import_extra
from moecheck.targets.stand_ins import SourceTree
from moecheck.targets.transformers import EAGER, experts_target

_NAME = "moecheck_liger"
(_fused_moe,) = SourceTree(["liger_kernel.ops.fused_moe"], stand_ins={}).modules


def _forward(experts: Any, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    weights = experts.gate_up_proj, experts.down_proj
    return _fused_moe.LigerFusedMoEFunction.apply(x, *weights, topk_ids.int(), topk_weights)


import_extra("transformers.integrations.moe", "models").ALL_EXPERTS_FUNCTIONS.register(_NAME, _forward)

TARGET = replace(
    experts_target(
        _NAME, precision=replace(EAGER.precision, tf32=True), activations=("silu",), bias=False, expert_map=False
    ),
    source=_fused_moe.__file__,
)
