"""The same layer as `reference`, in Triton and CUDA. Without a GPU its Triton kernels run in the interpreter."""

import functools
from dataclasses import replace

from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import PreparedTarget, Supports
from moecheck.optimized import cards, memory
from moecheck.optimized.aligning import MAX_EXPERTS, AlignOptions, align, align_both
from moecheck.optimized.limits import CURVES, FORMATS, TRAINED_FORMATS
from moecheck.optimized.moe import MoELayer
from moecheck.optimized.routing import route
from moecheck.optimized.training.layer import TrainableLayer, refusal, wants_gradients
from moecheck.optimized.training.patching import patch_experts

__all__ = [
    "MAX_EXPERTS",
    "TARGET",
    "AlignOptions",
    "MoELayer",
    "TrainableLayer",
    "align",
    "align_both",
    "layer",
    "patch_experts",
    "route",
    "supports",
]

PRECISION = Precision({"shrink", "hidden", "down"}, backward={"decoded", "gate_up", "weighted", "partial_sum"})


def supports(card: cards.Card | None) -> Supports:
    """What the kernels take on that card, or with None in the interpreter."""
    untrained = tuple(name for name, each in WEIGHT_FORMATS.items() if each.family not in TRAINED_FORMATS)
    return replace(
        Supports.everything(),
        weight_formats=tuple(name for name, each in WEIGHT_FORMATS.items() if each.family in FORMATS),
        activations=tuple(name for name in ALL_ACTIVATIONS if Activation(name).curve in CURVES),
        fp8_activations=card is None or card.has_fp8,
        max_experts=MAX_EXPERTS,
        excludes={
            "the backward pass takes no FP8 weights with float scales": {"backward": True, "weight_format": untrained},
            "the backward pass is for a frozen base": {"base_gradients": True},
        },
    )


def _prepare(p: Problem) -> MoELayer | TrainableLayer:
    return TrainableLayer(p) if wants_gradients(p) else MoELayer(p)


@functools.cache
def _target(card: cards.Card | None) -> PreparedTarget:
    return PreparedTarget(
        _prepare, replace(supports(card), cuda_graphs=True), PRECISION, deterministic=True, memory=memory.estimate
    )


TARGET: PreparedTarget  # for the current GPU, and made on demand, so that importing the layer does not start CUDA


def __getattr__(name: str) -> PreparedTarget:
    if name != "TARGET":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _target(cards.current())


def layer(p: Problem) -> Tensor:
    """Pack the weights and run once. To run many times, keep a `MoELayer`, or to train a `TrainableLayer`."""
    is_trained = wants_gradients(p) and not refusal(p)
    return TrainableLayer(p)(p) if is_trained else MoELayer(p)(p)
