"""Where an output is wrong: which tokens, what they have in common, which columns, and from which stage on."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.budget import Variance
from moecheck.oracle.formula import stages
from moecheck.oracle.limits import standardized
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import element_limit
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import name_indices

_STAGE_TOKENS = 32


def locate(
    p: Subject, z: Tensor, tokens: tuple[int, ...], used: float, subject: str, numbers: Sequence[int] | None
) -> str:
    """`subject` names the group that was rejected, when no token is wrong by itself."""
    size = f" ({used:,.{int(used < 10)}f}× the rounding budget)" if used < 1e9 else ""
    if subject:
        return f"No token is wrong by itself, but together {subject} are{size}."
    wrong = torch.zeros(p.tokens, dtype=torch.bool, device=z.device)
    wrong[list(tokens)] = True
    named = name_indices([numbers[t] for t in tokens] if numbers else tokens)
    among = f"the {p.tokens} judged" if numbers else p.tokens
    noun = p.row.capitalize()
    who = f"{noun}s {named} of {among} are" if len(tokens) > 1 else f"{noun} {named} of {among} is"
    shared = "" if wrong.all() else _slots(p, wrong) or _experts(p, wrong)
    return f"{who} wrong{size}{_columns(z[wrong])}{shared}."


def _slots(p: Subject, wrong: Tensor) -> str:
    slots = p.token_slot.long()
    hit = slots[wrong].unique()
    if not torch.equal(torch.isin(slots, hit), wrong):
        return ""
    adapters = hit[hit >= 0].tolist()
    names = [f"those of adapter slot{'s' * (len(adapters) > 1)} {name_indices(adapters)}"] * bool(adapters)
    if -1 in hit:
        return ": " + " and ".join(["the base tokens", *names])
    return f": {names[0]}" + "; base tokens are right" * bool((slots < 0).any())


def _experts(p: Subject, wrong: Tensor) -> str:
    ids = p.global_ids
    suspects = ids[wrong].unique()
    suspects = suspects[(suspects >= 0) & ~torch.isin(suspects, ids[~wrong])]
    # An expert with one or two tokens is often shared by chance.
    if not torch.isin(ids[wrong], suspects).any(1).all() or int(wrong.sum()) < 3 * len(suspects):
        return ""
    return f": those routed to expert{'s' * (len(suspects) > 1)} {name_indices(suspects.tolist())}"


def _columns(z: Tensor) -> str:
    bad = z.abs().amax(0) > element_limit(z.numel())
    if not 0 < int(bad.sum()) <= len(bad) // 2 or z[:, ~bad].square().mean() > 1:
        return ""
    return f", only in column{'s' * (int(bad.sum()) > 1)} {name_indices(torch.where(bad)[0].tolist())}"


def first_departure(
    p: Problem | Subject, precision: Precision, shown: Mapping[str, Tensor], tokens: tuple[int, ...]
) -> str:
    """Compare the intermediates [T, k, width] that a target shows with their own budgets, in the layer's order."""
    rows = torch.tensor(tokens[:_STAGE_TOKENS], device=p.x.device)
    part, contract, right = Subject.of(p).select(rows), Contract(precision, p.x.dtype), list[str]()
    for name, both in stages(part, Variance(contract)).items():
        value, variance = both.unbind(1)
        if name not in shown or not value.numel():
            continue
        if shown[name].shape != (*p.topk_ids.shape, value.shape[1]):
            return f"The intermediate {name} must be {[*p.topk_ids.shape, value.shape[1]]}."
        # It was stored to be shown, which is one more rounding.
        variance = variance + Contract(precision, shown[name].dtype).variance("output", value.square())
        z = standardized(shown[name][rows][part.pairs], value, variance.sqrt())
        if z.abs().max() > element_limit(z.numel()):
            return f"The first stage that departs is {name}" + (f"; {right[-1]} is right." if right else ".")
        right.append(name)
    return f"No element of {', '.join(right)} is outside its budget." if right else ""
