"""The layer as an autograd function: the forward kernels in Triton, which also keep gate and up, and their way back."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from moecheck.core.activation import Activation
from moecheck.core.alignment import Alignment, AlignProblem
from moecheck.core.case import MAX_SLOTS
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.problem import Problem
from moecheck.optimized.adapters import RANK_MULTIPLE
from moecheck.optimized.aligning import align, align_both
from moecheck.optimized.launching import on_device
from moecheck.optimized.limits import TRAINED_FORMATS, has_quantized_inputs, require_formula
from moecheck.optimized.moe import contiguous, layer_kind
from moecheck.optimized.packing import pack_in_place
from moecheck.optimized.stages import combine, project, project_stored, shrink
from moecheck.optimized.stored import as_stored
from moecheck.optimized.tiling import STORED, Tile, backward_tile, choose_tiling
from moecheck.optimized.training.stages import (
    Groups,
    activate_back,
    add_dots,
    factor_gradient,
    project_back,
    shrink_back,
)
from moecheck.optimized.triton_experts import packed_format


class TrainableLayer:
    """Holds the frozen base weights of `p`. Each call brings the adapters, which may be new tensors every time.

    The output is differentiable in `x`, `topk_weights` and every `lora_a` and `lora_b`. It never waits for the device.
    """

    def __init__(self, p: Problem) -> None:
        _require_trainable(p)
        self._kind, self._format = layer_kind(p), packed_format(p) or STORED
        prepare: Callable[..., Any] = as_stored if self._format == STORED else pack_in_place
        self._matrices = [prepare(q, p.x.dtype) for q in p.projections.values()]
        self._shared = (shared := p.shared_layer()) and TrainableLayer(shared)

    def set_adapters(self, p: Problem) -> None:
        """Nothing is held: each call brings its adapters."""

    def __call__(self, p: Problem) -> Tensor:
        _require_trainable(p)
        if layer_kind(p) != self._kind:
            raise InputError(f"the layer was prepared for {self._kind}; got {layer_kind(p)}")
        p = contiguous(p)
        shared = self._shared(of_shared) if self._shared and (of_shared := p.shared_layer()) else None
        if not p.topk_ids.numel() or not p.local_experts:
            return p.x.clone().zero_() if shared is None else shared
        return _Experts.apply(p, self._matrices, self._format, p.x, p.topk_weights, shared, *_factors(p))


def wants_gradients(p: Problem) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in p.named_tensors().values())


def _require_trainable(p: Problem) -> None:
    require_formula(p)
    if obstacle := refusal(p):
        raise Unsupported(obstacle)


def refusal(p: Problem) -> str | None:
    """Why `p` can have no backward pass, if it cannot."""
    projections = p.projections.values()
    base = [each for q in projections for each in (q.weight, q.bias) if each is not None]
    needs = {
        f"x in one of {', '.join(TORCH_DTYPES)}": p.x.dtype in TORCH_DTYPES.values(),
        f"weights in one of {', '.join(TRAINED_FORMATS)}": all(q.format in TRAINED_FORMATS for q in projections),
        "frozen base weights and biases": not (torch.is_grad_enabled() and any(each.requires_grad for each in base)),
        "inputs that are not quantized": not has_quantized_inputs(p),
        "a batch without padding tokens": p.padding is None,
        "adapters that are not fully sharded": p.tp_group is None,
        f"at most {MAX_SLOTS} adapter slots": p.slots <= MAX_SLOTS,
    }
    return next((f"the backward pass needs {need}" for need, is_met in needs.items() if not is_met), None)


def _factors(p: Problem) -> list[Tensor]:
    """Gate's A above up's, or the tensor that is both; down's A; and each B. All are padded to one rank."""
    if not p.slots or not p.rank:
        return []
    rank, a_factors, b_factors = p.rank + -p.rank % RANK_MULTIPLE, [], []
    for q in p.projections.values():
        E, outputs, inputs = q.shape
        a = p.x.new_zeros(p.slots, E, 0, inputs) if q.lora_a is None else q.lora_a.to(p.x.dtype)
        b = p.x.new_zeros(p.slots, E, outputs, 0) if q.lora_b is None else q.lora_b.to(p.x.dtype)
        lacking = rank - q.rank
        a_factors.append(pad(a, (0, 0, 0, lacking)) if lacking else a)
        b_factors.append(pad(b, (0, lacking)) if lacking else b)
    has_one_a = p.gate is None or p.gate.lora_a is p.up.lora_a
    input_a = a_factors[0] if has_one_a else torch.cat(a_factors[:-1], 2)
    return [each.contiguous() for each in (input_a, a_factors[-1], *b_factors)]


@dataclass(frozen=True)
class _Plan:
    """All that the backward pass needs beside the saved tensors. None of it is large."""

    matrices: list[Any]
    activation: Activation
    weight_on_input: bool
    pairs: AlignProblem
    by_expert: Alignment
    by_slot: Alignment | None
    shrink_tile: Tile
    tile: Tile


class _Saved(NamedTuple):
    x: Tensor
    topk_weights: Tensor
    gate: Tensor | None
    up: Tensor
    shrunk_x: Tensor | None
    shrunk_hidden: Tensor | None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        p: Problem,
        matrices: list[Any],
        weight_format: str,
        x: Tensor,
        topk_weights: Tensor,
        shared: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        P, width, rank = p.topk_ids.numel(), max(p.hidden, p.intermediate), factors[1].shape[2] if factors else 0
        tiling = choose_tiling(x.device, x.dtype, weight_format, P / p.experts, p.slots, rank, width)
        projected = [x.new_empty(P, p.intermediate) for _ in matrices[1:]]
        *firsts, down = (
            matrix._replace(lora_b=b, projected=kept)
            for matrix, b, kept in zip(matrices, factors[2:] or [None] * 3, [*projected, None], strict=False)
        )
        multiply: Callable[..., Tensor] = project_stored if weight_format == STORED else project
        input_weights, output_weights = (topk_weights, None) if p.weight_on_input else (None, topk_weights)
        with on_device(x.device):
            if factors:
                pairs = AlignProblem(
                    p.topk_ids, p.token_slot, p.slot_enabled, p.experts, tiling.shrink.pairs, p.expert_map
                )
                by_expert, by_slot = align_both(pairs, tiling.gate_up.pairs)
            else:
                pairs = AlignProblem(p.topk_ids, None, None, p.experts, tiling.gate_up.pairs, p.expert_map)
                by_expert, by_slot = align(pairs), None
            shrunk_x = by_slot and shrink(x, P, factors[0], by_slot, tiling.shrink, input_weights)
            for_each = shrunk_x
            if shrunk_x is not None and shrunk_x.shape[1] < len(firsts) * rank:
                for_each = torch.cat([shrunk_x, shrunk_x], 1)
            hidden = multiply(p, p.x, (*firsts, None)[:2], by_expert, for_each, tiling.gate_up, tiling.expand_ranks)
            shrunk_hidden = by_slot and shrink(hidden, P, factors[1], by_slot, tiling.shrink)
            outputs = multiply(p, hidden, (down, None), by_expert, shrunk_hidden, tiling.down, tiling.expand_ranks)
            del hidden, for_each
            output = combine(outputs, p.topk_ids, output_weights, p.experts, p.expert_map, shared)
        context.plan = _Plan(
            matrices=matrices,
            activation=p.activation,
            weight_on_input=p.weight_on_input,
            pairs=pairs,
            by_expert=by_expert,
            by_slot=by_slot,
            shrink_tile=tiling.shrink,
            tile=backward_tile(x.device, x.dtype, weight_format, tiling.gate_up.pairs, width),
        )
        gate = projected[0] if p.gate else None
        context.save_for_backward(*_Saved(x, topk_weights, gate, projected[-1], shrunk_x, shrunk_hidden), *factors)
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors, count = context.saved_tensors, len(_Saved._fields)
        saved, (wants_x, _, wants_shared) = _Saved(*tensors[:count]), context.needs_input_grad[3:6]
        with on_device(grad_output.device):
            d_x, d_weights, d_factors = _back(context.plan, saved, tensors[count:], grad_output.contiguous(), wants_x)
        d_shared = grad_output if wants_shared else None
        return None, None, None, d_x, d_weights.to(saved.topk_weights.dtype), d_shared, *d_factors


def _back(
    plan: _Plan, saved: _Saved, factors: tuple[Tensor, ...], grad_output: Tensor, wants_x: bool
) -> tuple[Tensor | None, Tensor, list[Tensor]]:
    """The gradients of x, the routing weights and `factors`. Down's are found first, without the routing weight."""
    pairs, (*firsts, down), x, weights = plan.pairs, plan.matrices, saved.x, saved.topk_weights
    input_weights, output_weights = (weights, None) if plan.weight_on_input else (None, weights)
    projected = [each for each in (saved.gate, saved.up) if each is not None]
    ids = pairs.topk_ids
    experts = ids if pairs.expert_map is None else torch.where(ids >= 0, pairs.expert_map[ids], -1)

    def through_b(gradients: Sequence[Tensor], lora_bs: Sequence[Tensor], a: Tensor) -> tuple[Tensor, Tensor]:
        assert plan.by_slot is not None
        return shrink_back(gradients, lora_bs, a.shape[2], pairs.pairs, plan.by_slot, plan.shrink_tile), a

    of_down = through_b([grad_output], factors[-1:], factors[1]) if factors else None
    hidden = project_back([grad_output], [down], of_down, saved.up.shape[1], pairs, plan.by_expert, plan.tile)
    d_projected, d_weights = activate_back(plan.activation, hidden, projected, output_weights, experts)
    if down.bias is not None and not plan.weight_on_input:
        add_dots(d_weights, grad_output, down.bias, experts, by_expert=True)

    of_firsts, d_factors = None, []
    if of_down and saved.shrunk_x is not None and saved.shrunk_hidden is not None:
        (input_a, down_a, *first_bs, down_b), groups = factors, Groups.of(pairs, factors[0].shape[1])
        of_firsts = through_b(d_projected, first_bs, input_a)
        by_projection = zip(d_projected, itertools.cycle(saved.shrunk_x.split(down_b.shape[3], 1)), first_bs)
        d_factors = [
            factor_gradient(x, of_firsts[0], input_weights, groups, input_a, is_a=True),
            factor_gradient(hidden, of_down[0], None, groups, down_a, is_a=True),
            *(factor_gradient(d, shrunk, None, groups, b, is_a=False) for d, shrunk, b in by_projection),
            factor_gradient(grad_output, saved.shrunk_hidden, output_weights, groups, down_b, is_a=False),
        ]
    del hidden
    if not wants_x and not plan.weight_on_input:
        return None, d_weights, d_factors
    d_inputs = project_back(d_projected, firsts, of_firsts, x.shape[1], pairs, plan.by_expert, plan.tile)
    if plan.weight_on_input:
        add_dots(d_weights, x, d_inputs, experts, by_expert=False)
    return combine(d_inputs, ids, input_weights, pairs.experts, pairs.expert_map), d_weights, d_factors
