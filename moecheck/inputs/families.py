"""Values with a structure: those that make rounding errors depend on each other, and exact probes."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.problem import Problem, Projection
from moecheck.core.random_stream import Stream

Tokens = tuple[Tensor, Tensor, Tensor]  # x, topk_ids, topk_weights


def unit_exponent(terms: int) -> int:
    """The power of two nearest 1/√terms, which keeps a sum of that many terms near unit scale."""
    return -(terms.bit_length() // 2)


def reshaped(p: Problem, values: str) -> Problem:
    """`p`, whose values are independent and of mean zero, with the structure that `values` names."""
    if values == "cancelling":
        return _cancelling(p)
    if values not in ("constant", "positive"):
        return p

    def change(tensor: Tensor) -> Tensor:
        size = tensor.abs()
        return size if values == "positive" or not size.numel() else torch.where(tensor != 0, size.flatten()[:1], 0)

    def summand(tensor: Tensor) -> Tensor:  # a sum of n terms of one sign grows as n, not as √n
        return change(tensor) * 2.0 ** unit_exponent(tensor.shape[-1])

    def projection(_: str, q: Projection) -> Projection:
        a, b = (_apply(summand, factor) for factor in (q.lora_a, q.lora_b))
        return replace(q, weight=summand(q.weight), bias=_apply(change, q.bias), lora_a=a, lora_b=b)

    return replace(p.with_all_projections(projection), x=change(p.x))


def _apply(change: Callable[[Tensor], Tensor], tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else change(tensor)


def _cancelling(p: Problem) -> Problem:
    """`x` has a large offset that the two halves of each weight row cancel, and odd experts undo even ones."""
    half, pairs = p.hidden // 2, p.local_experts // 2

    def cancelling(name: str, q: Projection) -> Projection:
        weight = q.weight.clone()
        if name != "down":
            weight[..., half : 2 * half] = -weight[..., :half]
        weight[1::2] = (-1 if name == "down" else 1) * weight[: 2 * pairs : 2]
        return replace(q, weight=weight)

    x = p.x.clone()
    x[:, : 2 * half] += 16
    return replace(p.with_projections(cancelling), x=x)


def exact_probe(case: Case, like: dict[str, Projection], tokens: Tokens) -> tuple[dict[str, Projection], Tokens]:
    """Weights and tokens on which no correct kernel rounds anything, even in FP8.

    A token has one channel set, and H tokens visit every channel. Each channel opens one gate so far that the
    activation is linear, so every matmul sums one product. The k outputs are multiples of one step, at most 256.
    """
    x, topk_ids, _ = tokens
    (T, H), I, device, experts = x.shape, case.intermediate, x.device, case.owned_experts

    def words(name: str, *axes: int | tuple[int, ...]) -> Tensor:
        return Stream(case.seed, f"exact.{name}", device).words(*axes)

    stride = next(step for step in range(max(1, H * 5 // 8), 2 * H + 1) if math.gcd(step, H) == 1)
    token = torch.arange(T, device=device)
    x = torch.zeros_like(x)
    x[token, (H - 1 - token * stride) % H] = (1 + words("x", T) % 2).to(x.dtype)
    topk_weights = 1 - (words("topk_weights", T, case.top_k) % (2 if case.top_k <= 5 else 1)).float() / 2

    opened = words("gate", experts, H) % I
    opened[:, -1] = I - 1
    down = words("down", experts, H, I)
    weights = {
        "gate": 32 * (opened[:, None] == torch.arange(I, device=device)[:, None]),
        "up": 1 - 2 * (words("up", experts, I, H) % 2),
        "down": (1 + (down >> 1) % 3) * (1 - 2 * (down % 2)),
    }
    base = {}
    for name, q in like.items():
        scales = q.scales
        if scales is not None:
            scales = (1 + words(f"{name}.scales", experts, *scales.shape[1:]) % 2).to(scales.dtype)
        base[name] = replace(q, weight=weights[name].float().to(q.weight.dtype), scales=scales)
    return base, (x, topk_ids, topk_weights)
