"""The layer as a formula: plain PyTorch in float64, one expert at a time."""

from moecheck.reference.aligning import align
from moecheck.reference.block import block, masked_experts
from moecheck.reference.experts import activate, combine, layer, local_ids, project, token_slots
from moecheck.reference.gradients import gradients
from moecheck.reference.mxfp4 import dequantize
from moecheck.reference.quantizing import quantized
from moecheck.reference.routing import route
from moecheck.reference.stages import adapter_terms, combine_local, project_pairs
from moecheck.reference.weights import weight

__all__ = [
    "activate",
    "adapter_terms",
    "align",
    "block",
    "combine",
    "combine_local",
    "dequantize",
    "gradients",
    "layer",
    "local_ids",
    "masked_experts",
    "project",
    "project_pairs",
    "quantized",
    "route",
    "token_slots",
    "weight",
]
