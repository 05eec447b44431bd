"""Single stages of the formula, for each pair or token. `route` and `align` have files of their own."""

import torch
from torch import Tensor

from moecheck.core.stages import CombineProblem, LoraProblem, ProjectProblem
from moecheck.reference.experts import combine, local_ids, project_all, token_slots


def project_pairs(p: ProjectProblem) -> Tensor:
    """[T, k, Σ out] in float64, with zeros for remote pairs."""
    experts, v = local_ids(p.topk_ids, p.expert_map), _by_pair(p)
    no_slots = torch.full_like(experts[:, 0], -1)
    return _weighted(p, torch.cat([project_all(q, experts, v, no_slots) for q in p.slices], 2))


def adapter_terms(p: LoraProblem) -> Tensor:
    """[T, k, Σ out] in float64."""
    experts, v = local_ids(p.topk_ids, p.expert_map), _by_pair(p)
    slots = token_slots(p.token_slot, p.slot_enabled)[:, None].expand_as(experts)
    out = v.new_zeros(*experts.shape, sum(b.shape[2] for b in p.lora_b))
    adapted = (experts >= 0) & (slots >= 0)
    for s, e in set(zip(slots[adapted].tolist(), experts[adapted].tolist(), strict=True)):
        mine = (slots == s) & (experts == e)
        terms = [v[mine] @ a[s, e].double().T @ b[s, e].double().T for a, b in zip(p.lora_a, p.lora_b, strict=True)]
        out[mine] = torch.cat(terms, 1)
    return _weighted(p, out)


def combine_local(p: CombineProblem) -> Tensor:
    """[T, H] in float64."""
    local = local_ids(p.topk_ids, p.expert_map) >= 0
    return combine(torch.where(local[:, :, None], p.outputs, 0), p.topk_weights)


def _by_pair(p: ProjectProblem | LoraProblem) -> Tensor:
    return p.v.double() if p.v.ndim == 3 else p.v.double()[:, None].expand(-1, p.topk_ids.shape[1], -1)


def _weighted(p: ProjectProblem | LoraProblem, out: Tensor) -> Tensor:
    return out if p.topk_weights is None else out * p.topk_weights.double()[:, :, None]
