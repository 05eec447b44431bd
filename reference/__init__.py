"""The layer as a formula: plain PyTorch in float64, one expert at a time."""

from moecheck.reference.aligning import align
from moecheck.reference.experts import activate, combine, layer, local_ids, project, token_slots, weight
from moecheck.reference.mxfp4 import dequantize
from moecheck.reference.routing import route

__all__ = [
    "activate",
    "align",
    "combine",
    "dequantize",
    "layer",
    "local_ids",
    "project",
    "route",
    "token_slots",
    "weight",
]
