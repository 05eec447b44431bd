"""The launcher of the router."""

import torch
import triton
from torch import Tensor

from moecheck.core.errors import InputError, Unsupported
from moecheck.core.router import Router
from moecheck.optimized import cards
from moecheck.optimized.aligning import MAX_EXPERTS
from moecheck.optimized.kernels.route import route_kernel
from moecheck.optimized.launching import on_device


def route(router: Router, logits: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Logits [T, E] to int32 ids and float32 weights, both [T, k], best first. `bias` [E] steers the choice."""
    T, E = logits.shape
    router.check(E, bias is not None)
    if E > MAX_EXPERTS:
        raise Unsupported(f"the router takes at most {MAX_EXPERTS} experts; got {E}")
    if bias is not None and bias.shape != (E,):
        raise InputError(f"the selection bias must be [{E}]; got {list(bias.shape)}")
    ids = logits.new_empty(T, router.top_k, dtype=torch.int32)
    weights = logits.new_empty(T, router.top_k, dtype=torch.float32)
    experts = triton.next_power_of_2(E)
    tokens = max(1, 512 // experts) if cards.of(logits.device) else 64
    with on_device(logits.device):
        route_kernel[(triton.cdiv(T, tokens),)](
            *(logits.contiguous(), None if bias is None else bias.contiguous(), ids, weights),
            *(T, E, float(router.scale)),
            k=router.top_k,
            SIGMOID=router.score == "sigmoid",
            RENORMALIZE=router.renormalize,
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            TOKENS=tokens,
            EXPERTS=experts,
            CHOICES=triton.next_power_of_2(router.top_k),
        )
    return ids, weights
