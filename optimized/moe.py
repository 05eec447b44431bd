"""The layer: align, shrink, gate and up, shrink, down, combine. Six launches, and no wait for the device."""

from dataclasses import replace

from torch import Tensor

from moecheck.core.alignment import AlignProblem
from moecheck.core.case import MAX_SLOTS
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formats import TORCH_DTYPES
from moecheck.core.problem import Problem
from moecheck.optimized.adapters import Adapters
from moecheck.optimized.aligning import AlignOptions, align, align_both
from moecheck.optimized.launching import on_device
from moecheck.optimized.packing import pack
from moecheck.optimized.stages import combine, project
from moecheck.optimized.tiling import Tiling, choose_tiling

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
        if p.fp8_activations and p.gate and p.gate.scales.shape[2] != p.up.scales.shape[2]:  # type: ignore[union-attr]
            raise Unsupported("gate and up share their FP8 input, so both or neither must have block scales")
        self._format = next((q.format for q in p.projections.values() if q.format != "plain"), "plain")
        self._kind = _kind(p)
        self._align_options = align_options or AlignOptions()
        self._matrices = {name: pack(q, p.x.dtype) for name, q in p.projections.items()}
        shared = p.shared_layer()
        self._shared = shared and MoELayer(shared)
        self._adapters = Adapters(p, self._slots, self._rank) if self._slots and self._rank else None
        if self._adapters:
            self._rank = self._adapters.rank
            self._matrices = {name: m._replace(lora_b=self._adapters.b[name]) for name, m in self._matrices.items()}
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        """Copy the adapters of `p` over those held, on the current stream."""
        self._check(p)
        if self._adapters:
            self._adapters.load(p)

    def __call__(self, p: Problem, tiling: Tiling | None = None) -> Tensor:
        """The output for the tokens, routing, slots and expert map of `p`. Its weights are not read."""
        self._check(p)
        p = _contiguous(p)
        of_shared = p.shared_layer()
        if not p.topk_ids.numel() or not p.local_experts:
            return self._shared(of_shared) if self._shared and of_shared else p.x.new_zeros(p.x.shape)
        with on_device(p.x.device):
            shared = self._shared._experts(of_shared, None)[1] if self._shared and of_shared else None
            weights = None if p.weight_on_input else p.topk_weights
            return combine(self._experts(p, tiling)[1], p.topk_ids, weights, p.experts, p.expert_map, shared)

    def intermediates(self, p: Problem) -> dict[str, Tensor]:
        """What passes between the launches, for diagnosis. Rows of pairs that are not local are unwritten."""
        self._check(p)
        with on_device(p.x.device):
            stages = zip(("hidden", "down"), self._experts(_contiguous(p), None), strict=True)
        return {name: values.unflatten(0, p.topk_ids.shape) for name, values in stages}

    def _experts(self, p: Problem, tiling: Tiling | None) -> tuple[Tensor, Tensor]:
        load = p.topk_ids.numel() / p.experts
        tiling = tiling or choose_tiling(p.x.device, p.x.dtype, self._format, load, p.slots, self._rank)
        adapters = self._adapters if p.slots else None
        if adapters:
            pairs = AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, tiling.shrink.pairs, p.expert_map)
            by_expert, by_slot = align_both(pairs, tiling.gate_up.pairs, self._align_options)
        else:
            pairs = AlignProblem(p.topk_ids, None, None, p.experts, tiling.gate_up.pairs, p.expert_map)
            by_expert = align(pairs, self._align_options)
        up, down = self._matrices["up"], self._matrices["down"]
        first = (self._matrices["gate"], up) if p.gate else (up, None)
        shrunk = adapters.shrink_input(p, by_slot, tiling.shrink) if adapters else None
        hidden = project(p, p.x, first, by_expert, shrunk, tiling.gate_up, tiling.expand_ranks)
        shrunk = adapters.shrink_hidden(p, hidden, by_slot, tiling.shrink) if adapters else None
        return hidden, project(p, hidden, (down, None), by_expert, shrunk, tiling.down, tiling.expand_ranks)

    def _check(self, p: Problem) -> None:
        if _kind(p) != self._kind:
            raise InputError(f"the layer was prepared for {self._kind}; got {_kind(p)}")
        if p.slots > self._slots or (p.slots and p.rank > self._rank):
            raise InputError(
                f"the layer has room for {self._slots} slots of rank {self._rank}; got {p.slots} of rank {p.rank}. "
                "Reserve more with MoELayer(p, slots=..., rank=...)"
            )


def _kind(p: Problem) -> dict[str, object]:
    return {
        "(E, I, H)": p.up.shape,
        "dtype": p.x.dtype,
        "device": p.x.device,
        "fp8_activations": p.fp8_activations,
        "gated": p.activation.gated,
        "shared expert": p.shared is not None,
        "adapter shards": p.tp_group.size if p.tp_group else 1,
    }


def _contiguous(p: Problem) -> Problem:
    tensors = {name: getattr(p, name) for name in _PER_CALL}
    strided = {name: t.contiguous() for name, t in tensors.items() if t is not None and not t.is_contiguous()}
    return replace(p, **strided) if strided else p
