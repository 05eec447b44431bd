"""Adapter buffers that stay where they are, and the first half of applying them."""

from torch import Tensor

from moecheck.core.alignment import Alignment
from moecheck.core.problem import Problem
from moecheck.optimized.stages import shrink
from moecheck.optimized.tiling import Tile

RANK_MULTIPLE = 16  # one step of the tensor cores, and the multiple that Triton needs to widen its loads
ALL_SLOTS = slice(None)


class Adapters:
    """Fully sharded, the ranks exchange what they shrink. Down's B is then held whole, zero outside our columns."""

    def __init__(self, p: Problem, slots: int, rank: int) -> None:
        self._shards = p.tp_group.size if p.tp_group else 1
        self._own = -(-rank // self._shards)  # the ranks of gate's and up's A that are held here
        self._own += -self._own % RANK_MULTIPLE
        self.rank = self._own * self._shards
        L, E, self._firsts = slots, p.local_experts, len(p.projections) - 1
        # Gate's A lies above up's, so that one shrink reads `x` for both.
        self._input_a = p.x.new_empty(L, E, self._firsts * self._own, p.hidden)
        self._down_a = p.x.new_empty(L, E, self.rank, p.intermediate)
        self.b = {name: p.x.new_empty(L, E, q.shape[1], self.rank) for name, q in p.projections.items()}

    def load(self, p: Problem, slots: slice = ALL_SLOTS) -> None:
        a_buffers = (*self._input_a[slots].chunk(self._firsts, dim=2), self._down_a[slots])
        for (name, q), a in zip(p.projections.items(), a_buffers, strict=True):
            b, b_values = self.b[name][slots], q.lora_b
            if p.tp_group and b_values is not None:
                if name == "down":
                    b = b.zero_().chunk(self._shards, 2)[p.tp_group.rank]
                else:  # each rank's share of A is padded by itself, so B's columns are too
                    b, b_values = (each.unflatten(3, (self._shards, -1)) for each in (b, b_values))
            _fill(a, q.lora_a)
            _fill(b, b_values)

    def shrink_input(self, p: Problem, by_slot: Alignment, tile: Tile) -> Tensor:
        weights = p.topk_weights if p.weight_on_input else None
        shrunk = shrink(p.x, p.topk_ids.numel(), self._input_a, by_slot, tile, weights)
        if p.tp_group is None:
            return shrunk
        return p.tp_group.all_gather(shrunk.unflatten(1, (self._firsts, self._own)), 2).flatten(1)

    def shrink_hidden(self, p: Problem, hidden: Tensor, by_slot: Alignment, tile: Tile) -> Tensor:
        shrunk = shrink(hidden, len(hidden), self._down_a, by_slot, tile)
        return shrunk if p.tp_group is None else p.tp_group.all_reduce(shrunk)


def _fill(buffer: Tensor, values: Tensor | None) -> None:
    if values is None or values.shape != buffer.shape:
        buffer.zero_()
    if values is not None:
        buffer[tuple(map(slice, values.shape))] = values
