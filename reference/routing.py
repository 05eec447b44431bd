"""From router logits to each token's experts and their weights."""

import math

import torch
from torch import Tensor

from moecheck.core.router import Router


def route(router: Router, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Logits [T, E] to int32 ids and float64 weights, both [T, k]. `bias` [E] steers the choice only."""
    router.check(logits.shape[1], bias is not None)
    merit = merits(router, logits, bias)
    if router.groups > 1:
        best = group_merits(router, merit).topk(router.top_groups).indices
        group = torch.arange(merit.shape[1], device=merit.device) // (merit.shape[1] // router.groups)
        merit = merit.masked_fill((group[:, None] != best[:, None]).all(-1), -math.inf)
    ids = merit.topk(router.top_k).indices
    return ids.int(), weights(router, logits, ids)


def merits(router: Router, logits: Tensor, bias: Tensor | None) -> Tensor:
    """What experts are ranked by, [T, E]. Softmax keeps the order of the logits."""
    if router.score == "softmax":
        return logits.double()
    return logits.double().sigmoid() + (0 if bias is None else bias.double())


def group_merits(router: Router, merit: Tensor) -> Tensor:
    """The sum of each group's two best, [T, groups]."""
    return merit.unflatten(1, (router.groups, merit.shape[1] // router.groups)).topk(2).values.sum(-1)


def weights(router: Router, logits: Tensor, ids: Tensor) -> Tensor:
    """The weights of the chosen experts, [T, k]."""
    scores = logits.double().softmax(-1) if router.score == "softmax" else logits.double().sigmoid()
    chosen = scores.gather(1, ids.long())
    if router.renormalize:
        chosen = chosen / chosen.sum(-1, keepdim=True)
    return chosen * router.scale
