"""The layer: the experts in CUDA or in Triton, and then their weighted sum. It never waits for the device."""

from dataclasses import replace
from typing import Literal

from torch import Tensor

from moecheck.core.case import MAX_SLOTS
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.problem import Problem
from moecheck.optimized import cards
from moecheck.optimized.adapters import ALL_SLOTS
from moecheck.optimized.aligning import AlignOptions, check_indices
from moecheck.optimized.hopper.compiling import Shape
from moecheck.optimized.hopper.experts import HopperExperts
from moecheck.optimized.hopper.requirements import USUAL_FORMATS, refusal
from moecheck.optimized.hopper.small_batch import SmallBatch
from moecheck.optimized.launching import on_device
from moecheck.optimized.limits import require_formula
from moecheck.optimized.tiling import Tiling
from moecheck.optimized.triton_experts import TritonExperts

_PER_CALL = ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled", "expert_map", "padding")


class MoELayer:
    """Packed weights, and adapter buffers that stay where they are, so that a CUDA graph sees replacements.

    `slots` and `rank` reserve room for more or larger adapters than `p` has. `kernels` is `cuda` where those can
    run `p` and its weights are not INT4, unless `align_options` are given, which only the Triton kernels use.
    The CUDA kernels give a token the same bits in any batch. Without `batch_invariant`, small batches are faster.
    """

    def __init__(
        self,
        p: Problem,
        slots: int = 0,
        rank: int = 0,
        align_options: AlignOptions | None = None,
        kernels: Literal["auto", "cuda", "triton"] = "auto",
        batch_invariant: bool = True,
    ) -> None:
        self._slots, self._rank = max(slots, p.slots), max(rank, p.rank)
        if self._slots > MAX_SLOTS:
            raise Unsupported(f"the layer takes at most {MAX_SLOTS} adapter slots; got {self._slots}")
        if p.x.dtype not in TORCH_DTYPES.values():
            raise Unsupported(f"the layer does not compute in {p.x.dtype}")
        require_formula(p)
        card = cards.of(p.x.device)
        if card and not card.has_fp8 and p.fp8_activations:
            raise Unsupported(f"fp8_activations needs a GPU of sm_89, gfx942 or later; this one is {card.arch}")
        if p.fp8_activations and p.gate and p.gate.scales.shape[2] != p.up.scales.shape[2]:  # type: ignore[union-attr]
            raise Unsupported("gate and up share their FP8 input, so both or neither must have block scales")
        if kernels not in ("auto", "cuda", "triton"):
            raise InputError(f"kernels must be auto, cuda or triton; got {kernels!r}")
        obstacle = refusal(p, self._slots)
        if kernels == "cuda" and obstacle:
            raise Unsupported(obstacle)
        prefers_cuda = not obstacle and not align_options and p.up.format in USUAL_FORMATS
        self.kernels = ("cuda" if prefers_cuda else "triton") if kernels == "auto" else kernels
        self._kind = layer_kind(p)
        self._backend = (
            HopperExperts(p, self._slots, self._rank, batch_invariant)
            if self.kernels == "cuda"
            else TritonExperts(p, self._slots, self._rank, align_options or AlignOptions())
        )
        self._rank = max(self._rank, self._backend.rank)
        self._shared = None
        if shared := p.shared_layer():
            kernels = "auto" if kernels == "cuda" and refusal(shared, 0) else kernels
            self._shared = MoELayer(shared, kernels=kernels, batch_invariant=batch_invariant)
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        """Copy the adapters of `p` over those held, on the current stream."""
        self._check(p)
        self._backend.load(p, ALL_SLOTS)

    def set_slot(self, slot: int, p: Problem) -> None:
        """Copy the one adapter of `p` into that slot, and leave the others."""
        self._check(p)
        if p.slots != 1 or not 0 <= slot < self._slots:
            raise InputError(f"one adapter goes into one of {self._slots} slots; got {p.slots} for slot {slot}")
        self._backend.load(p, slice(slot, slot + 1))

    def __call__(
        self, p: Problem, tiling: Tiling | Shape | SmallBatch | None = None, out: Tensor | None = None
    ) -> Tensor:
        """The output for the tokens, routing, slots and expert map of `p`. Its weights are not read."""
        self._check(p)
        if out is None:
            out = p.x.new_empty(*p.x.shape)
        elif (out.shape, out.dtype, out.device) != (p.x.shape, p.x.dtype, p.x.device) or not out.is_contiguous():
            raise InputError("out must be contiguous, with the shape, dtype and device of x")
        p = contiguous(p)
        of_shared = p.shared_layer()
        if not p.topk_ids.numel() or not p.local_experts:
            return self._shared(of_shared, out=out) if self._shared and of_shared else out.zero_()
        _check_indices(p)
        with on_device(p.x.device):
            shared = self._shared._backend.stages(of_shared)[1] if self._shared and of_shared else None
            weights = None if p.weight_on_input else p.topk_weights.float()
            if isinstance(self._backend, HopperExperts) and not isinstance(tiling, Tiling):
                return self._backend(p, tiling, weights, shared, out)
            if isinstance(self._backend, TritonExperts) and isinstance(tiling, Tiling | None):
                return self._backend(p, tiling, weights, shared, out)
        raise InputError(f"a {type(tiling).__name__} does not suit the {self.kernels} kernels")

    def intermediates(self, p: Problem) -> dict[str, Tensor]:
        """What passes between the launches, for diagnosis. Rows of pairs that are not local are unwritten."""
        self._check(p)
        if not p.topk_ids.numel() or not p.local_experts:
            widths = {"hidden": p.intermediate, "down": p.hidden}
            return {name: p.x.new_empty(*p.topk_ids.shape, width) for name, width in widths.items()}
        _check_indices(p)
        with on_device(p.x.device):
            stages = zip(("hidden", "down"), self._backend.stages(contiguous(p)), strict=True)
        return {name: values.unflatten(0, p.topk_ids.shape) for name, values in stages}

    def _check(self, p: Problem) -> None:
        device = p.x.device
        if layer_kind(p) != self._kind:
            raise InputError(f"the layer was prepared for {self._kind}; got {layer_kind(p)}")
        for name in _PER_CALL:
            if (tensor := getattr(p, name)) is not None and tensor.device != device:
                raise InputError(f"{name} must be on {device}, as x is; got {tensor.device}")
        if (slots := p.slots) and (slots > self._slots or p.rank > self._rank):
            raise InputError(
                f"the layer has room for {self._slots} slots of rank {self._rank}; got {p.slots} of rank {p.rank}. "
                "Reserve more with MoELayer(p, slots=..., rank=...)"
            )


def _check_indices(p: Problem) -> None:
    check_indices(p.topk_ids, p.token_slot, p.slot_enabled, p.expert_map, p.experts)


def layer_kind(p: Problem) -> dict[str, object]:
    return {
        "(E, I, H)": (p.local_experts, p.intermediate, p.hidden),
        "dtype": p.x.dtype,
        "device": p.x.device,
        "fp8_activations": p.fp8_activations,
        "quantized inputs": _quantized_inputs(p),
        "gated": p.activation.gated,
        "shared expert": p.shared and p.shared.up.shape,
        "adapter shards": p.tp_group.size if p.tp_group else 1,
    }


def _quantized_inputs(p: Problem) -> dict[str, object] | None:
    """What the choice of a matmul reads of them. A given scale may change from call to call."""
    projections = (p.up, p.down, p.shared.up, p.shared.down) if p.shared else (p.up, p.down)
    rules = [q.input_quantization for q in projections]
    if not any(rules):
        return None
    return {"codes and groups": [rule and (rule.codes, rule.group) for rule in rules], "weighted": p.weight_on_input}


def contiguous(p: Problem) -> Problem:
    for name in _PER_CALL:
        if (tensor := getattr(p, name)) is not None and not tensor.is_contiguous():
            p = replace(p, **{name: tensor.contiguous()})
    return p
