"""The experts in Triton, for any card, format and size: align, shrink, gate and up, shrink, down."""

from torch import Tensor

from moecheck.core.alignment import AlignProblem
from moecheck.core.problem import Problem
from moecheck.optimized.adapters import Adapters
from moecheck.optimized.aligning import AlignOptions, align, align_both
from moecheck.optimized.packing import pack
from moecheck.optimized.stages import project
from moecheck.optimized.tiling import Tiling, choose_tiling


class TritonExperts:
    def __init__(self, p: Problem, slots: int, rank: int, align_options: AlignOptions) -> None:
        self._format = next((q.format for q in p.projections.values() if q.format != "plain"), "plain")
        self._align_options = align_options
        self._matrices = {name: pack(q, p.x.dtype) for name, q in p.projections.items()}
        self._adapters = Adapters(p, slots, rank) if slots and rank else None
        self.rank = self._adapters.rank if self._adapters else rank
        if self._adapters:
            self._matrices = {name: m._replace(lora_b=self._adapters.b[name]) for name, m in self._matrices.items()}

    def load(self, p: Problem) -> None:
        if self._adapters:
            self._adapters.load(p)

    def __call__(self, p: Problem, tiling: Tiling | None = None) -> tuple[Tensor, Tensor]:
        load = p.topk_ids.numel() / p.experts
        tiling = tiling or choose_tiling(p.x.device, p.x.dtype, self._format, load, p.slots, self.rank)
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
