"""The launcher of the router."""

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.core.router import Router
from moecheck.core.stages import RouteProblem
from moecheck.optimized import cards
from moecheck.optimized.aligning import MAX_EXPERTS
from moecheck.optimized.kernels.route import route_kernel
from moecheck.optimized.launching import cdiv, next_power_of_2, on_device


def route(
    router: Router,
    logits: Tensor,
    bias: Tensor | None = None,
    expert_scales: Tensor | None = None,
    expert_table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """To int32 ids and float32 weights, both [T, k], best first. The arguments are the fields of a `RouteProblem`.

    A token id outside the table gets experts of −1.
    """
    tensors = (logits, bias, expert_scales, expert_table, token_ids)
    RouteProblem(router, *tensors)  # checks their shapes
    T, E = logits.shape
    if E > MAX_EXPERTS:
        raise Unsupported(f"the router takes at most {MAX_EXPERTS} experts; got {E}")
    ids = logits.new_empty(T, router.top_k, dtype=torch.int32)
    weights = logits.new_empty(T, router.top_k, dtype=torch.float32)
    experts = next_power_of_2(E)
    tokens = max(1, 512 // experts) if cards.of(logits.device) else 64
    with on_device(logits.device):
        route_kernel[(cdiv(T, tokens),)](
            *(None if each is None else each.contiguous() for each in tensors),
            ids,
            weights,
            T=T,
            E=E,
            vocabulary=0 if expert_table is None else len(expert_table),
            scale=float(router.scale),
            eps=float(router.eps),
            k=router.top_k,
            SCORE=router.score,
            RENORMALIZE=router.renormalize,
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            TOKENS=tokens,
            EXPERTS=experts,
            CHOICES=next_power_of_2(router.top_k),
        )
    return ids, weights
