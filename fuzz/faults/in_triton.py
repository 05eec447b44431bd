"""Faults planted in real Triton kernels and their launchers."""

import torch
import triton
from torch import Tensor

from moecheck.core.case import INDEX_LAYOUTS
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem, Projection
from moecheck.core.target import Supports
from moecheck.fuzz.faults.catalog import planted
from moecheck.fuzz.faults.triton_kernels import BLOCK, TILE, align_kernel, base_kernel, lora_kernel
from moecheck.optimized.launching import on_device

Lists = tuple[Tensor, Tensor]  # sorted ids and block experts


class TritonLayer:
    """Laid out as vLLM's: a base matmul, then a LoRA kernel with one list for each slot in the batch."""

    supports = Supports(indices=INDEX_LAYOUTS)
    rounds = frozenset({"product", "bias", "shrink", "gate_up", "hidden", "down"})
    fault = ""
    twin: type

    def __init__(self, p: Problem) -> None:
        """It keeps nothing: each call brings its weights."""

    def set_adapters(self, p: Problem) -> None:
        """See above."""

    def __call__(self, p: Problem) -> Tensor:
        if not p.tokens or not p.local_experts:
            return torch.zeros_like(p.x)
        if triton.next_power_of_2(p.topk_ids.numel()) * triton.next_power_of_2(p.local_experts) > 2**15:
            raise Unsupported("the alignment holds all pairs and experts in one tile")
        # The slots in the batch, −1 first if there are base tokens: up to L + 1 entries.
        active = p.token_slot.unique().int()
        with on_device(p.x.device):
            lists = self.align(p, None), self.align(p, active)
            gate, up = (self.project(p, q, p.x, active, *lists).float() for q in list(p.projections.values())[:2])
            down = self.project(p, p.down, p.activation(gate, up).to(p.x.dtype), active, *lists)
        weighted = down.unflatten(0, p.topk_ids.shape) * p.topk_weights[:, :, None]
        return self.local_only(p, weighted).sum(1).to(p.x.dtype)

    def align(self, p: Problem, active: Tensor | None) -> Lists:
        pairs, lists, blocks = p.topk_ids.numel(), 1 if active is None else len(active), self.blocks(p)
        sorted_ids = p.x.new_full((lists, blocks * BLOCK.value), pairs, dtype=torch.int32)
        block_experts = sorted_ids.new_full((lists, blocks), -1)
        align_kernel[(1 if active is None else self.aligned_lists(p, lists),)](
            *(p.topk_ids, p.topk_ids.stride(0), None if active is None else p.token_slot, active, p.expert_map),
            *(sorted_ids, block_experts, pairs, p.top_k, blocks),
            PAIRS=triton.next_power_of_2(pairs),
            EXPERTS=triton.next_power_of_2(p.local_experts),
            FAULT=self.fault,
        )
        return sorted_ids, block_experts

    def project(self, p: Problem, q: Projection, v: Tensor, active: Tensor, base: Lists, by_slot: Lists) -> Tensor:
        (E, N, K), pairs = q.shape, p.topk_ids.numel()
        out, sizes = v.new_empty(pairs, N), (pairs, pairs // len(v))
        grid = (base[1].shape[1], self.column_tiles(N))
        base_kernel[grid](v, q.weight, q.scales, q.bias, out, *base, *sizes, N, K, self.fault)
        if q.rank:
            grid = (by_slot[1].shape[1], self.launched_lists(p, len(active)))
            tensors = (v, q.lora_a, q.lora_b, out, *by_slot, active, p.slot_enabled)
            lora_kernel[grid](*tensors, *sizes, E, N, K, q.rank, self.fault)
        return out

    def blocks(self, p: Problem) -> int:
        return p.topk_ids.numel() // BLOCK.value + min(p.local_experts, p.topk_ids.numel())

    def aligned_lists(self, p: Problem, lists: int) -> int:
        return lists

    def launched_lists(self, p: Problem, lists: int) -> int:
        return lists

    def column_tiles(self, N: int) -> int:
        return triton.cdiv(N, TILE.value)

    def local_only(self, p: Problem, weighted: Tensor) -> Tensor:
        return weighted if p.expert_map is None else torch.where(p.expert_map[p.topk_ids, None] >= 0, weighted, 0)


TritonLayer.twin = TritonLayer


@planted("slots", "32277", "adapter missing")
class GridOneSlotShort(TritonLayer):
    """The LoRA grid has L lists, but base tokens take one too."""

    def launched_lists(self, p: Problem, lists: int) -> int:
        return min(lists, p.slots)


@planted("slots", "40131", "adapter missing")
class AlignOneSlotShort(TritonLayer):
    """The same in the alignment, which is used only where T·k·8 > E·L."""

    def aligned_lists(self, p: Problem, lists: int) -> int:
        return min(lists, p.slots) if 8 * p.topk_ids.numel() > p.experts * p.slots else lists


@planted("align", "27311", "out of bounds", needs="cpu")
class PaddedLengthTooSmall(TritonLayer):
    """The lists have room for the padding of 16 experts only."""

    def blocks(self, p: Problem) -> int:
        return min(super().blocks(p), p.topk_ids.numel() // BLOCK.value + 16)


@planted("align", "review of vLLM's LoRA alignment", "wrong adapter", "adapter missing")
class SlotMapAsInt32(TritonLayer):
    """An int64 slot map is read as int32."""

    fault = "slot-map-as-int32"


@planted("align", "", "not finite")
class LastPairTakenForPadding(TritonLayer):
    """The sentinel is taken to be T·k − 1."""

    fault = "last-pair-taken-for-padding"


@planted("degenerate", "57167", "wrong expert")
class IdsStridesIgnored(TritonLayer):
    """`topk_ids` is read as if it were contiguous."""

    fault = "ids-strides-ignored"


@planted("expert parallel", "46408", "not finite")
class RemoteRowsUnwritten(TritonLayer):
    """The rows of remote experts are never written, yet summed."""

    def local_only(self, p: Problem, weighted: Tensor) -> Tensor:
        return weighted


@planted("bounds", "47303", "out of bounds", needs="cpu")
class ScalesReadPastEnd(TritonLayer):
    """MXFP4 scales are loaded without a mask along K."""

    fault = "scales-read-past-end"


@planted("bounds", "52576", "out of bounds", "not finite", needs="cpu")
class UnmaskedLoad(TritonLayer):
    """Activations are loaded without a mask along K, trusting the weights' zeros."""

    fault = "unmasked-load"


@planted("bounds", "", "out of bounds", needs="cpu")
class UnmaskedStore(TritonLayer):
    """The last tile of outputs is stored whole."""

    fault = "unmasked-store"


@planted("bounds", "", "inputs missing", "expert missing")  # with K under one tile, nothing of an expert is left
class KTailDropped(TritonLayer):
    """The loop over K rounds down."""

    fault = "k-tail-dropped"


@planted("bounds", "", "not finite")
class ColumnTailUnwritten(TritonLayer):
    """The grid over outputs rounds down."""

    def column_tiles(self, N: int) -> int:
        return max(1, N // TILE.value)


@planted("adapter", "", "ranks missing")
class OneTileOfRanks(TritonLayer):
    """Ranks past the first tile of 64 are left out."""

    fault = "one-tile-of-ranks"


@planted("arithmetic", "", "weight decoding")
class NibblesSwapped(TritonLayer):
    """MXFP4's high nibble is read first."""

    fault = "nibbles-swapped"


@planted("arithmetic", "", "lower precision")
class Tf32ForFloat32(TritonLayer):
    """`tl.dot` is left at its default precision."""

    fault = "tf32-for-float32"


@planted("overflow", "34279", "illegal memory access", "not finite", "out of bounds", needs="large")
class OffsetsInInt32(TritonLayer):
    """A weight's offset is computed in 32 bits."""

    fault = "offsets-in-int32"
