"""The same layer as `reference`, in Triton and CUDA. Without a GPU its Triton kernels run in the interpreter."""

from torch import Tensor

from moecheck.core.case import INDEX_LAYOUTS, WEIGHT_FORMATS
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import PreparedTarget, Supports
from moecheck.optimized.aligning import MAX_EXPERTS, AlignOptions, align, align_both
from moecheck.optimized.moe import MoELayer
from moecheck.optimized.routing import route

__all__ = ["MAX_EXPERTS", "TARGET", "AlignOptions", "MoELayer", "align", "align_both", "layer", "route"]

TARGET = PreparedTarget(
    MoELayer,
    Supports(
        weight_formats=WEIGHT_FORMATS,
        max_experts=MAX_EXPERTS,
        fp8_activations=True,
        indices=INDEX_LAYOUTS,
        cuda_graphs=True,
    ),
    Precision(rounds={"shrink", "hidden", "down"}),
    deterministic=True,
)


def layer(p: Problem) -> Tensor:
    """Pack the weights and run once. To run many times, keep a `MoELayer`."""
    return MoELayer(p)(p)
