"""The launcher of the CUDA experts."""

import ctypes
import functools

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem, Projection
from moecheck.optimized.hopper import fragments, small_batch
from moecheck.optimized.hopper.combining import combine
from moecheck.optimized.hopper.compiling import Shape, Variant, choose_shape, experts_kernel, quantizing_kernel
from moecheck.optimized.hopper.fragments import RANK_GROUP
from moecheck.optimized.hopper.matmuls import LayerArguments, Matmul
from moecheck.optimized.hopper.planning import Plan, plan
from moecheck.optimized.hopper.requirements import ACTIVATIONS, SCALINGS, has_activation
from moecheck.optimized.hopper.small_batch import SmallBatch
from moecheck.optimized.launching import allocate, cdiv
from moecheck.optimized.pairs_cuda import IndexTypes, Pairs, describe

_SMALL_BATCH = SmallBatch()
_CACHE_LINE = 128
_QUANTIZED_STEPS = 64  # by a thread block, in one round of loads


class _Arguments(ctypes.Structure):
    _fields_ = (("layer", LayerArguments), ("plan", Plan))


class HopperExperts:
    """A plan and one launch for everything else, or the launches of a small batch."""

    def __init__(self, p: Problem, slots: int, rank: int, batch_invariant: bool) -> None:
        self.rank = (rank + -rank % RANK_GROUP) * bool(slots)
        self._layout = fragments.layout_of(p.up)
        self._most_small_pairs = 0 if batch_invariant else small_batch.most_pairs(p.hidden, p.intermediate)
        self._matmuls = [Matmul(sides, p.x, slots, self.rank) for sides in _sides(p)]
        self._fixed = LayerArguments(  # what no call changes
            *(each.arguments for each in self._matmuls), experts=p.local_experts, rank_groups=self.rank // RANK_GROUP
        )
        self._shared_a = p.x.new_zeros(1, dtype=torch.bool)  # on the device, so that a captured graph follows it
        self._has_one_a = [True] * slots

    def load(self, p: Problem, slots: slice) -> None:
        if self.rank:
            for matmul, sides in zip(self._matmuls, _sides(p), strict=True):
                matmul.load(sides, slots)
            has_one_a = p.gate is not None and (not p.rank or (p.shared_a and p.gate.rank >= p.up.rank))
            self._has_one_a[slots] = [has_one_a] * len(self._has_one_a[slots])
            self._shared_a.fill_(all(self._has_one_a))

    def stages(self, p: Problem) -> tuple[Tensor, Tensor]:
        """Each pair's hidden values and down's results."""
        workspace, down = self._stages(p, None, *self._pairs(p))
        return workspace[: len(down) * p.intermediate].view(len(down), -1), down

    def __call__(
        self, p: Problem, shape: Shape | SmallBatch | None, weights: Tensor | None, shared: Tensor | None, out: Tensor
    ) -> Tensor:
        pairs, types = self._pairs(p)
        return combine(pairs, types, self._stages(p, shape, pairs, types)[1], weights, shared, out)

    def _pairs(self, p: Problem) -> tuple[Pairs, IndexTypes]:
        token_slot, enabled = (p.token_slot, p.slot_enabled) if self.rank and p.slots else (None, None)
        return describe(p.topk_ids, token_slot, enabled, p.expert_map, p.experts)

    def _stages(
        self, p: Problem, shape: Shape | SmallBatch | None, pairs: Pairs, types: IndexTypes
    ) -> tuple[Tensor, Tensor]:
        """A workspace that begins with the hidden values, and down's results."""
        variant, P = _variant(p.x.dtype, self._layout, p.activation, p.weight_on_input), pairs.count
        if shape is None:
            shape = _SMALL_BATCH if self._most_small_pairs >= P else choose_shape(P / pairs.experts, self._layout)
        layer, workspace, down, _held = self._arguments(p, pairs)
        if isinstance(shape, SmallBatch):
            small_batch.launch(p.x.device, variant, shape, layer, pairs, types)
        else:
            _launch(p.x, variant, shape, layer, pairs, types)
        return workspace, down

    def _arguments(self, p: Problem, pairs: Pairs) -> tuple[LayerArguments, Tensor, Tensor, list[Tensor]]:
        """With the workspace, down's results, and the other tensors that they point to."""
        x, P = p.x.clone() if p.x.data_ptr() % 16 else p.x, pairs.count
        layer = LayerArguments.from_buffer_copy(self._fixed)
        first, second = layer.first, layer.second
        group_bytes = 2 * P * RANK_GROUP if pairs.slots else 0
        # Whole lines, or a read of the shrunk values might cache hidden values that are not yet written.
        hidden_bytes = cdiv(2 * P * first.outputs, _CACHE_LINE) * _CACHE_LINE
        sizes = (hidden_bytes, group_bytes * first.a_groups, group_bytes * second.a_groups)
        workspace, (first.out, first.shrunk, second.shrunk) = allocate(x, sizes)
        down, held = x.new_empty(P, second.outputs), [x]
        first.source, first.pairs_per_row = x.data_ptr(), pairs.top_k
        second.source, second.out = first.out, down.data_ptr()
        layer.alpha, layer.limit = p.activation.alpha, p.activation.limit
        if p.weight_on_input:
            held.append(p.topk_weights.float())
            layer.input_weights = held[-1].data_ptr()
        if pairs.slots:
            layer.shared_a = self._shared_a.data_ptr()
        for matmul, q in ((first, p.up), (second, p.down)):
            if rule := q.input_quantization:
                if rule.scaling not in SCALINGS:
                    raise Unsupported(f"the CUDA experts have no {rule.scaling} scaling. Prepare another layer for it")
                matmul.rounds_scales_up = rule.scaling == "ceil"
        return layer, workspace, down, held


@functools.lru_cache
def _variant(dtype: torch.dtype, layout: str, f: Activation, weight_on_input: bool) -> Variant:
    if not has_activation(f):
        raise Unsupported(f"the CUDA experts need {ACTIVATIONS}. Prepare another layer for {f}")
    return Variant(dtype == torch.float16, layout, f.gated, f.curve, weight_on_input)


def _launch(x: Tensor, variant: Variant, shape: Shape, layer: LayerArguments, pairs: Pairs, types: IndexTypes) -> None:
    device, T = x.device, x.shape[0]
    kernel = experts_kernel(device, variant, shape)
    planned, _plan_memory = plan(x, pairs, types, layer.experts, shape)
    if variant.weights == "fp8":
        first, second, P = layer.first, layer.second, pairs.count
        sizes = (T * first.inputs, P * second.inputs, 4 * T * first.steps, 4 * P * second.steps)
        _fp8_memory, (first.codes, second.codes, first.scales, second.scales) = allocate(x, sizes)
        a_block = max(1, _QUANTIZED_STEPS // first.steps)
        arguments = (first, ctypes.c_int(T), ctypes.c_int(a_block))
        quantizing_kernel(device, variant, shape).launch(cdiv(T, a_block), 128, 0, arguments, early=True)
    blocks = shape.blocks_per_sm * _processors(device)
    kernel.launch(blocks, shape.threads, kernel.max_shared_bytes, [_Arguments(layer, planned)], early=True)


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _sides(p: Problem) -> tuple[list[Projection], list[Projection]]:
    *firsts, down = p.projections.values()
    return firsts, [down]
