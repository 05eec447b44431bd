"""The experts in Triton, for any card, format and size: align, shrink, gate and up, shrink, down."""

from collections.abc import Callable

from torch import Tensor

from moecheck.core.alignment import AlignProblem
from moecheck.core.problem import Problem, Projection
from moecheck.optimized import cards
from moecheck.optimized.adapters import Adapters
from moecheck.optimized.aligning import AlignOptions, align, align_both
from moecheck.optimized.limits import has_quantized_inputs
from moecheck.optimized.packing import can_pack, pack
from moecheck.optimized.stages import combine, project, project_stored
from moecheck.optimized.stored import as_stored
from moecheck.optimized.tiling import STORED, Tiling, choose_tiling


class TritonExperts:
    def __init__(self, p: Problem, slots: int, rank: int, align_options: AlignOptions) -> None:
        self.format = packed_format(p) or STORED
        self._align_options = align_options
        prepare = as_stored if self.format == STORED else pack
        self._project: Callable[..., Tensor] = project_stored if self.format == STORED else project
        self._matrices = {name: prepare(q, p.x.dtype) for name, q in p.projections.items()}
        self._adapters = Adapters(p, slots, rank) if slots and rank else None
        self.rank = self._adapters.rank if self._adapters else rank
        if self._adapters:
            self._matrices = {name: m._replace(lora_b=self._adapters.b[name]) for name, m in self._matrices.items()}

    def load(self, p: Problem, slots: slice) -> None:
        if self._adapters:
            self._adapters.load(p, slots)

    def __call__(
        self, p: Problem, tiling: Tiling | None, weights: Tensor | None, shared: Tensor | None, out: Tensor
    ) -> Tensor:
        return combine(self.stages(p, tiling)[1], p.topk_ids, weights, p.experts, p.expert_map, shared, out)

    def stages(self, p: Problem, tiling: Tiling | None = None) -> tuple[Tensor, Tensor]:
        """Each pair's hidden values and down's results."""
        load, width = p.topk_ids.numel() / p.experts, max(p.hidden, p.intermediate)
        tiling = tiling or choose_tiling(p.x.device, p.x.dtype, self.format, load, p.slots, self.rank, width)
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
        hidden = self._project(p, p.x, first, by_expert, shrunk, tiling.gate_up, tiling.expand_ranks)
        shrunk = adapters.shrink_hidden(p, hidden, by_slot, tiling.shrink) if adapters else None
        return hidden, self._project(p, hidden, (down, None), by_expert, shrunk, tiling.down, tiling.expand_ranks)


def packed_format(p: Problem) -> str | None:
    """The format that selects the tiles of `project`, if that faster matmul can run `p`."""
    projections, card = p.projections.values(), cards.of(p.x.device)
    formats = {q.format for q in projections} - {"plain"} or {"plain"}
    if len(formats) > 1 or not all(map(can_pack, projections)):
        return None
    if formats == {"fp8"} and card and not card.has_fp8:
        return None
    if has_quantized_inputs(p) and (p.weight_on_input or not all(map(_suits_fp8_cores, projections))):
        return None
    return formats.pop()


def _suits_fp8_cores(q: Projection) -> bool:
    """Whether weights and inputs are both FP8, with scales that change at the same places."""
    rule = q.input_quantization
    return q.format == "fp8" and rule is not None and rule.codes == "fp8" and rule.group == q.fp8_inputs.group
