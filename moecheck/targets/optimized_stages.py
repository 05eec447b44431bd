"""The kernels of the built-in layer, each as a target for its stage."""

import torch
from torch import Tensor

from moecheck import optimized
from moecheck.core.precision import Precision
from moecheck.core.stages import ActivateProblem, CombineProblem, LoraProblem, RouteProblem
from moecheck.core.target import FunctionTarget
from moecheck.optimized import cards, stages
from moecheck.optimized.launching import on_device
from moecheck.optimized.tiling import choose_tiling

_SUPPORTS = optimized.supports(cards.current())


def route(p: RouteProblem) -> tuple[Tensor, Tensor]:
    return optimized.route(**vars(p))


def lora(p: LoraProblem) -> Tensor:
    (T, k), (L, E, R, _) = p.topk_ids.shape, p.lora_a[0].shape
    out = p.v.new_zeros(T * k, sum(b.shape[2] for b in p.lora_b))
    if T and E:
        tile = choose_tiling(p.v.device, p.v.dtype, "plain", T * k / E, L, R).shrink
        by_slot = optimized.align(p.align_problem(tile.pairs))
        weights = None if p.topk_weights is None else p.topk_weights.contiguous()
        with on_device(p.v.device):
            for a, b, columns in zip(p.lora_a, p.lora_b, out.chunk(len(p.lora_a), 1), strict=True):
                shrunk = stages.shrink(p.v.flatten(0, -2), T * k, a, by_slot, tile)
                stages.expand(shrunk, b, columns, by_slot, tile, weights)
    return out.unflatten(0, (T, k))


def activate(p: ActivateProblem) -> Tensor:
    with on_device(p.up.device):
        return stages.activate(p.activation, p.gate, p.up)


def combine(p: CombineProblem) -> Tensor:
    ids, weights = map(torch.Tensor.contiguous, (p.topk_ids, p.topk_weights))
    with on_device(ids.device):
        return stages.combine(p.outputs.flatten(0, 1), ids, weights, p.experts, p.expert_map)


ROUTE = FunctionTarget(route, _SUPPORTS, Precision(rounds=()), True, stage="route")
ALIGN = FunctionTarget(optimized.align, _SUPPORTS, stage="align")
LORA = FunctionTarget(lora, _SUPPORTS, Precision(rounds={"shrink"}), True, stage="lora")
ACTIVATE = FunctionTarget(activate, _SUPPORTS, Precision(rounds=()), True, stage="activate")
COMBINE = FunctionTarget(combine, _SUPPORTS, Precision(rounds=()), True, stage="combine")
