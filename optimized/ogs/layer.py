"""The layer on triton_kernels: fused as the library intends, or opened at the two places where adapters enter."""

from dataclasses import replace

from torch import Tensor

from moecheck.core.alignment import AlignProblem
from moecheck.core.errors import Unsupported
from moecheck.core.layouts import grown, joined_projection, padded, unpadded
from moecheck.core.problem import Problem
from moecheck.optimized import stages
from moecheck.optimized.adapters import Adapters
from moecheck.optimized.aligning import align
from moecheck.optimized.launching import on_device
from moecheck.optimized.limits import has_quantized_inputs, require_formula
from moecheck.optimized.ogs.operands import Operand, Routing, fused_activation
from moecheck.optimized.tiling import choose_tiling

# On Hopper the library loads MXFP4 scales with no mask, for 128 inputs at a time. Its persistent kernel, which it
# chooses by the operands alone, needs rows of the output to be 16 bytes apart.
_MULTIPLES = {"mxfp4": 128, "plain": 8}


class FusedLayer:
    """Two matmuls: the first applies the activation, and the second weights and sums. It takes no adapters."""

    def __init__(self, p: Problem) -> None:
        require_formula(p)
        if p.shared or p.weight_on_input or any(q.format not in _MULTIPLES for q in p.projections.values()):
            raise Unsupported("this back end takes plain or MXFP4 weights, and no shared expert or weight on the input")
        if has_quantized_inputs(p):
            raise Unsupported("this back end does not quantize its inputs")
        self._multiple = _MULTIPLES[p.up.format]
        self._layer = padded(p, self._multiple, self._multiple)
        if p.local_experts:
            self._gate_up = Operand.of(joined_projection(self._layer, interleaved=True))
            self._down = Operand.of(self._layer.down)
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        if p.rank:
            raise Unsupported("a fused layer has no place for adapters")

    def __call__(self, p: Problem) -> Tensor:
        if not p.topk_ids.numel() or not p.local_experts:
            return p.x.new_zeros(p.x.shape)
        names = ("topk_ids", "topk_weights", "token_slot", "slot_enabled")
        given = {name: getattr(p, name).contiguous() for name in names}
        call = replace(self._layer, **given, x=grown(p.x, self._layer.hidden).contiguous(), expert_map=p.expert_map)
        with on_device(p.x.device):
            return unpadded(self._run(call, Routing.of(call)), p)

    def _run(self, p: Problem, routing: Routing) -> Tensor:
        activation = fused_activation(p.activation)
        hidden = routing.matmul(p.x, self._gate_up, p.top_k, gather=True, scatter=False, fused_activation=activation)
        return routing.matmul(hidden, self._down, p.top_k, gather=False, scatter=True, gammas=routing.weights)


class UnfusedLayer(FusedLayer):
    """The first matmul has no activation and the second no sum, so that the adapters' terms come before each."""

    _adapters: Adapters | None = None

    def set_adapters(self, p: Problem) -> None:
        if p.slots and p.rank:
            p = padded(p, self._multiple, self._multiple)
            self._adapters = self._adapters or Adapters(p, p.slots, p.rank)
            self._adapters.load(p)

    def _run(self, p: Problem, routing: Routing) -> Tensor:
        by_expert = routing.matmul(p.x, self._gate_up, p.top_k, gather=True, scatter=False)
        gate_up = by_expert[routing.rows]  # pairs that are not local get some other row, which nothing reads
        outputs = {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2]} if p.gate else {"up": gate_up}
        if adapters := self._adapters:
            load = p.topk_ids.numel() / p.experts
            tile = choose_tiling(p.x.device, p.x.dtype, "plain", load, p.slots, adapters.rank).shrink
            by_slot = align(AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, p.experts, tile.pairs, p.expert_map))
            shrunk = adapters.shrink_input(p, by_slot, tile).chunk(len(outputs), 1)
            for (name, output), low in zip(outputs.items(), shrunk, strict=True):
                stages.expand(low, adapters.b[name], output, by_slot, tile)
        hidden = stages.activate(p.activation, outputs.get("gate"), outputs["up"])
        down = routing.matmul(hidden, self._down, 1, gather=True, scatter=True)
        if adapters:
            stages.expand(adapters.shrink_hidden(p, hidden, by_slot, tile), adapters.b["down"], down, by_slot, tile)
        return stages.combine(down, p.topk_ids, p.topk_weights, p.experts, p.expert_map)
