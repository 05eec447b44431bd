"""Models of a kernel that goes from logits to output, and faults in them. They share no code with the reference."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.block import BlockProblem
from moecheck.core.router import Router
from moecheck.core.stages import RouteProblem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget
from moecheck.fuzz.faults.full_model import Full, FullStepwise
from moecheck.fuzz.faults.model import Model


def route_in(dtype: torch.dtype, p: RouteProblem) -> tuple[Tensor, Tensor]:
    """With every step rounded to `dtype`. Of equals it takes the last, and its softplus is the plainest."""
    router, logits = p.router, p.logits.to(dtype)
    scores = logits.softmax(1) if router.score == "softmax" else logits.sigmoid()
    if router.score == "sqrt_softplus":
        scores = torch.where(logits > 20, logits, (1 + logits.float().exp()).log().to(dtype)).sqrt()
    merit = logits if router.score == "softmax" else scores if p.bias is None else scores + p.bias.to(dtype)
    if router.groups > 1:
        by_group = merit.unflatten(1, (router.groups, merit.shape[1] // router.groups))
        best = _last_best(by_group.topk(2).values.sum(2), router.top_groups)
        is_kept = torch.zeros_like(by_group[:, :, 0], dtype=torch.bool).scatter_(1, best, True)
        merit = by_group.masked_fill(~is_kept[:, :, None], -torch.inf).flatten(1)
    ids = _last_best(merit, router.top_k) if p.hashed_ids is None else p.hashed_ids
    weights = scores.gather(1, ids)
    if router.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + router.eps)
    return ids, weights * router.scale * (1 if p.expert_scales is None else p.expert_scales[ids].to(dtype))


def _last_best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, stable=True)[:, -count:]


class Block:
    """Routes and gates in float32."""

    experts: type[Model] = Full

    def __init__(self, p: BlockProblem) -> None:
        """Nothing is held."""

    def set_adapters(self, p: BlockProblem) -> None:
        """Each call brings them."""

    def __call__(self, p: BlockProblem) -> Tensor:
        out = self.routed(p)
        shared = p.shared_layer(None if p.shared_gate is None else self.gates(p.x, p.shared_gate).float())
        return out if shared is None else out + self.experts(shared)(shared)

    def routed(self, p: BlockProblem) -> Tensor:
        ids, weights = self.route(replace(p.routing, router=self.router(p)))
        layer = p.routed(ids, weights.float())
        return self.experts(layer)(layer)

    def router(self, p: BlockProblem) -> Router:
        return p.routing.router

    def route(self, p: RouteProblem) -> tuple[Tensor, Tensor]:
        return route_in(torch.float32, p)

    def gates(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.sigmoid(x.float() @ weight.float()[:, None])


class EagerBlock(Block):
    """As model code does: every step is rounded, and the routed scaling factor multiplies the finished sum."""

    experts = FullStepwise

    def routed(self, p: BlockProblem) -> Tensor:
        return super().routed(p) * p.routing.router.scale

    def router(self, p: BlockProblem) -> Router:
        return replace(p.routing.router, scale=1.0)

    def route(self, p: RouteProblem) -> tuple[Tensor, Tensor]:
        return route_in(p.logits.dtype, p)

    def gates(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.sigmoid((x * weight).sum(1, keepdim=True))


class RoutedScaleNotPassed(Block):
    """The kernel is not given the routed scaling factor, and keeps its default of one (vLLM 43769)."""

    def router(self, p: BlockProblem) -> Router:
        return replace(p.routing.router, scale=1.0)


class WrongKindOfRouting(Block):
    """A router without groups is taken for the kernel's default kind, a renormalised softmax (SGLang 27916)."""

    def route(self, p: RouteProblem) -> tuple[Tensor, Tensor]:
        if p.router.groups == 1 and p.bias is not None:
            p = RouteProblem(Router(p.router.top_k, scale=p.router.scale), p.logits)
        return super().route(p)


def as_target(block: type[Block]) -> PreparedTarget:
    return PreparedTarget(block, Supports.everything(), deterministic=True, memory=Model.memory, stage="block")


BLOCK, EAGER_BLOCK = as_target(Block), as_target(EagerBlock)
ROUTED_SCALE_NOT_PASSED, WRONG_KIND_OF_ROUTING = as_target(RoutedScaleNotPassed), as_target(WrongKindOfRouting)
