"""The same layer as `reference`, in Triton and CUDA. Without a GPU its Triton kernels run in the interpreter."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.case import Case
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.input_quantization import UNQUANTIZED
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import PreparedTarget, Supports
from moecheck.optimized import cards
from moecheck.optimized.aligning import MAX_EXPERTS, AlignOptions, align, align_both
from moecheck.optimized.hopper.fragments import packed_bytes
from moecheck.optimized.hopper.requirements import USUAL_FORMATS, row_multiple
from moecheck.optimized.limits import CURVES, FORMATS, TRAINED_FORMATS
from moecheck.optimized.moe import MoELayer
from moecheck.optimized.packing import MXFP4_DEPTH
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
_TABLE_BYTES = 6 * 3 * 2048  # NF4 has the most: three tables for each projection, the shared expert's too


def _memory(case: Case) -> int:
    """Packed weights with their packing, the adapters' buffers, and what passes between the launches."""
    E, H, I, item = len(case.owned_experts), case.hidden, case.intermediate // case.tp_size, case.item_bytes
    rank = case.rank
    rank += -rank % 16
    weights = E * ((1 + case.gated) * I * (H + -H % MXFP4_DEPTH) + H * (I + -I % MXFP4_DEPTH)) * 17 // 32
    packed = (weights + min(5 * weights, 2**27)) * (case.weight_format == "mxfp4")
    adapters = (2 + case.gated) * case.slots * E * (H + I) * rank * item
    family, multiple = case.storage.family, row_multiple(case.storage.family)
    suits_cuda = item == 2 and family in USUAL_FORMATS and not (H % multiple or I % multiple)
    if suits_cuda and torch.cuda.is_available():
        held = packed_bytes(E, H, I, case.gated, family, case.slots, rank)
        packing = max(
            min(16 * weights, 2**28) * (family == "nvfp4"),
            min(5 * weights, 2**27) * (family != "plain"),
            min(held, 2**25),
        )
        packed, adapters = max(packed + adapters, held + packing), 0
    pairs = max((case.tokens, *case.calls)) * (case.top_k + bool(case.shared_intermediate))
    passing = pairs * (H + I + 3 * rank) * item + pairs * (8 * (case.slots + 1) + max(H, I) * case.fp8_activations)
    return packed + adapters + passing + _scales_and_codes(case, pairs)


def _scales_and_codes(case: Case, pairs: int) -> int:
    """Scales that are spread to a float32 for each row, one matmul's quantized inputs, and the tables of values."""
    H, I, shared = case.hidden, case.intermediate // case.tp_size, case.shared_intermediate // case.tp_size
    block = FP8_BLOCK if "block" in case.weight_format else max(H, I, shared)
    is_spread = case.storage.family in ("fp8", "fnuz", "nvfp4")
    spread = sum(
        4 * experts * ((1 + case.gated) * width * -(-H // block) + H * -(-width // block))
        for experts, width in ((len(case.owned_experts), I), (1, shared))
    )
    widest = max(H, I, shared)
    codes = pairs * (widest * case.item_bytes + widest // 4 + 8)  # no rule has a group of under 16
    return spread * is_spread + codes * (case.input_quantization != UNQUANTIZED) + _TABLE_BYTES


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
        _prepare, replace(supports(card), cuda_graphs=True), PRECISION, deterministic=True, memory=_memory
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
