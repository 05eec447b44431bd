"""The layer: align, shrink, gate and up, shrink, down, combine. Six launches, and no wait for the device."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.alignment import AlignProblem
from moecheck.core.case import MAX_SLOTS
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formats import TORCH_DTYPES
from moecheck.core.problem import Problem
from moecheck.optimized.aligning import AlignOptions, align, align_both
from moecheck.optimized.launching import on_device
from moecheck.optimized.packing import pack
from moecheck.optimized.stages import combine, project, shrink
from moecheck.optimized.tiling import Tiling, choose_tiling

_RANK_MULTIPLE = 16  # one step of the tensor cores, and the multiple that Triton needs to widen its loads
_PER_CALL = ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled", "expert_map")


class MoELayer:
    """Packed weights, and adapter buffers that stay where they are, so that a CUDA graph sees replacements.

    `slots` and `rank` reserve room for more or larger adapters than `p` has.
    """

    def __init__(self, p: Problem, slots: int = 0, rank: int = 0, align_options: AlignOptions | None = None) -> None:
        self._slots, self._rank = max(slots, p.slots), max(rank, p.rank)
        if self._slots > MAX_SLOTS:
            raise Unsupported(f"the layer takes at most {MAX_SLOTS} adapter slots; got {self._slots}")
        if p.x.dtype not in TORCH_DTYPES.values():
            raise Unsupported(f"the layer does not compute in {p.x.dtype}")
        if len({q.format for q in p.projections.values()} - {"plain"}) > 1:
            raise Unsupported("the layer does not mix MXFP4 and FP8")
        if p.fp8_activations and p.gate.scales.shape[2] != p.up.scales.shape[2]:  # type: ignore[union-attr]
            raise Unsupported("gate and up share their FP8 input, so both or neither must have block scales")
        self._format = next((q.format for q in p.projections.values() if q.format != "plain"), "plain")
        self._kind = _kind(p)
        self._align_options = align_options or AlignOptions()
        self._gate, self._up, self._down = (pack(q, p.x.dtype) for q in p.projections.values())
        self._lora_a: tuple[Tensor, Tensor] | None = None
        if self._slots and self._rank:
            self._rank += -self._rank % _RANK_MULTIPLE
            L, E, R = self._slots, p.local_experts, self._rank
            # Gate's A lies above up's, so that one shrink reads `x` for both.
            self._lora_a = p.x.new_empty(L, E, 2 * R, p.hidden), p.x.new_empty(L, E, R, p.intermediate)
            self._gate = self._gate._replace(lora_b=p.x.new_empty(L, E, p.intermediate, R))
            self._up = self._up._replace(lora_b=p.x.new_empty(L, E, p.intermediate, R))
            self._down = self._down._replace(lora_b=p.x.new_empty(L, E, p.hidden, R))
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        """Copy the adapters of `p` over those held, on the current stream."""
        self._check(p)
        if self._lora_a is None:
            return
        a_buffers = (*self._lora_a[0].chunk(2, dim=2), self._lora_a[1])
        matrices = (self._gate, self._up, self._down)
        for projection, a, matrix in zip(p.projections.values(), a_buffers, matrices, strict=True):
            assert matrix.lora_b is not None
            for buffer, values in ((a, projection.lora_a), (matrix.lora_b, projection.lora_b)):
                if values is None or values.shape != buffer.shape:
                    buffer.zero_()
                if values is not None:
                    buffer[tuple(map(slice, values.shape))] = values

    def __call__(self, p: Problem, tiling: Tiling | None = None) -> Tensor:
        """The output for the tokens, routing, slots and expert map of `p`. Its weights are not read."""
        self._check(p)
        if not p.topk_ids.numel() or not p.local_experts:
            return p.x.new_zeros(p.x.shape)
        p = _contiguous(p)
        with on_device(p.x.device):
            return combine(p, self._experts(p, tiling)[1])

    def intermediates(self, p: Problem) -> dict[str, Tensor]:
        """What passes between the launches, for diagnosis. Rows of pairs that are not local are unwritten."""
        self._check(p)
        with on_device(p.x.device):
            stages = zip(("hidden", "down"), self._experts(_contiguous(p), None), strict=True)
        return {name: values.unflatten(0, p.topk_ids.shape) for name, values in stages}

    def _experts(self, p: Problem, tiling: Tiling | None) -> tuple[Tensor, Tensor]:
        load = p.topk_ids.numel() / p.experts
        tiling = tiling or choose_tiling(p.x.device, p.x.dtype, self._format, load, p.slots, self._rank)
        lora_a = self._lora_a if p.slots else None
        if lora_a:
            pairs = AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, tiling.shrink.pairs, p.expert_map)
            by_expert, by_slot = align_both(pairs, tiling.gate_up.pairs, self._align_options)
        else:
            pairs = AlignProblem(p.topk_ids, None, None, p.experts, tiling.gate_up.pairs, p.expert_map)
            by_expert = align(pairs, self._align_options)
        shrunk = shrink(p, p.x, lora_a[0], by_slot, tiling.shrink) if lora_a else None
        hidden = project(p, p.x, (self._gate, self._up), by_expert, shrunk, tiling.gate_up, tiling.expand_ranks)
        shrunk = shrink(p, hidden, lora_a[1], by_slot, tiling.shrink) if lora_a else None
        return hidden, project(p, hidden, (self._down, None), by_expert, shrunk, tiling.down, tiling.expand_ranks)

    def _check(self, p: Problem) -> None:
        if _kind(p) != self._kind:
            raise InputError(
                f"the layer was prepared for (E, I, H), dtype, device and fp8_activations {self._kind}; got {_kind(p)}"
            )
        if p.slots > self._slots or (p.slots and p.rank > self._rank):
            raise InputError(
                f"the layer has room for {self._slots} slots of rank {self._rank}; got {p.slots} of rank {p.rank}. "
                "Reserve more with MoELayer(p, slots=..., rank=...)"
            )


def _kind(p: Problem) -> tuple[tuple[int, int, int], torch.dtype, torch.device, bool]:
    return p.gate.shape, p.x.dtype, p.x.device, p.fp8_activations


def _contiguous(p: Problem) -> Problem:
    tensors = {name: getattr(p, name) for name in _PER_CALL}
    strided = {name: t.contiguous() for name, t in tensors.items() if t is not None and not t.is_contiguous()}
    return replace(p, **strided) if strided else p
