"""Which rows the witnesses examine, where they cannot afford all."""

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.backward import OF_TOKENS, BackwardProblem
from moecheck.core.chunks import GRADIENT_ELEMENTS, MOST_WITNESSED
from moecheck.oracle.gradients.formula import Selection


def everything(b: BackwardProblem) -> Selection:
    p = b.layer
    return Selection(torch.arange(p.tokens, device=p.x.device), torch.arange(p.local_experts, device=p.x.device))


def affordable(b: BackwardProblem, tokens: Tensor, experts: Tensor) -> Selection:
    """The first of each that fit, and at least one. An expert with no pair costs nothing."""
    p, room = b.layer, GRADIENT_ELEMENTS[b.layer.x.device.type]
    ids, slots = reference.local_ids(p.topk_ids, p.expert_map), reference.token_slots(p.token_slot, p.slot_enabled)
    width, E = max(p.hidden, p.intermediate, p.rank), p.local_experts
    groups = (ids * p.slots + slots[:, None])[(ids >= 0) & (slots[:, None] >= 0)].unique()
    pairs, adapters = torch.bincount(ids[ids >= 0], minlength=E), torch.bincount(groups // max(1, p.slots), minlength=E)
    weights = (
        adapters * p.rank * (p.hidden + p.intermediate) + (pairs > 0) * p.hidden * p.intermediate * b.base_gradients
    )
    costs = (pairs * width + weights)[experts] if p.rank or b.base_gradients else torch.zeros_like(experts)
    fits = (costs.cumsum(0) <= room) | ((costs > 0).cumsum(0) <= 1)
    return Selection(
        tokens[: max(1, min(MOST_WITNESSED, room // (p.top_k * width)))].sort().values, experts[fits].sort().values
    )


def spread(count: int, device: torch.device) -> Tensor:
    """An order of which every beginning is spread evenly, and holds the last and the first."""
    numbers = torch.arange(count, device=device)
    return (numbers * 0.6180339887 % 1).masked_fill(numbers == count - 1, -1).argsort()


def most_suspect(b: BackwardProblem, errors: dict[str, Tensor], seen: Selection) -> Selection:
    """Of the rows not yet seen, those with the largest `errors`, which are relative, for each row of each gradient."""
    p = b.layer
    by_token, by_expert = (p.x.new_zeros(count, dtype=torch.float64) for count in (p.tokens, p.local_experts))
    for name, each in errors.items():
        if name in OF_TOKENS:
            by_token = torch.maximum(by_token, each)
        elif len(each):
            by_expert = torch.maximum(by_expert, each.view(-1, p.local_experts).amax(0))
    tokens, experts = (each.argsort(descending=True) for each in (by_token, by_expert))
    return affordable(b, tokens[~torch.isin(tokens, seen.tokens)], experts[~torch.isin(experts, seen.experts)])
