"""From router logits to each token's experts and their weights."""

import math

import torch
from torch import Tensor

from moecheck.core.router import Router
from moecheck.core.stages import RouteProblem


def route(
    router: Router,
    logits: Tensor,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
    expert_table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """To int32 ids and float64 weights, both [T, k]. The arguments are the fields of a `RouteProblem`."""
    RouteProblem(router, logits, bias, expert_scales, expert_table, token_ids).check_indices()
    if expert_table is not None and token_ids is not None:
        ids = expert_table[token_ids.long()].long()
    else:
        ids = _best_experts(router, logits, bias)
    return ids.int(), weights(router, scores(router, logits).gather(1, ids), ids, expert_scales)


def scores(router: Router, logits: Tensor) -> Tensor:
    """[T, E] in float64."""
    logits = logits.double()
    if router.score == "sqrt_softplus":
        return torch.logaddexp(logits, torch.zeros_like(logits)).sqrt()
    return logits.softmax(-1) if router.score == "softmax" else logits.sigmoid()


def group_merits(router: Router, merit: Tensor) -> Tensor:
    """The sum of each group's two best, [T, groups]."""
    return merit.unflatten(1, (router.groups, merit.shape[1] // router.groups)).topk(2).values.sum(-1)


def weights(router: Router, chosen: Tensor, ids: Tensor, expert_scales: Tensor | None) -> Tensor:
    """From the scores [T, k] of the experts `ids`."""
    if router.renormalize:
        chosen = chosen / (chosen.sum(-1, keepdim=True) + router.eps)
    return chosen * router.scale * (1 if expert_scales is None else expert_scales.double()[ids])


def _best_experts(router: Router, logits: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None and router.groups == 1:  # every score keeps the order of the logits
        return logits.double().topk(router.top_k).indices
    merit = scores(router, logits) + (0 if bias is None else bias.double())
    if router.groups > 1:
        best = group_merits(router, merit).topk(router.top_groups).indices
        group = torch.arange(merit.shape[1], device=merit.device) // (merit.shape[1] // router.groups)
        merit = merit.masked_fill((group[:, None] != best[:, None]).all(-1), -math.inf)
    return merit.topk(router.top_k).indices
