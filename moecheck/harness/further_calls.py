"""Further calls on one prepared layer, whose right answers follow from the first call's or are known anyway."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.problem import Problem, Projection
from moecheck.inputs.generate import later_call


@dataclass(frozen=True)
class Call:
    name: str  # completes "The first call was right, but not one …"
    given: Problem
    judged_as: Problem | None = None  # None: as the first call's problem
    restore: Callable[[Tensor], Tensor] = lambda output: output  # from its output to that problem's
    cause: str = ""  # if a failure can mean only one thing
    new_adapters: bool = True
    truth: str = ""  # a name for `judged_as`, if several calls have the same


def sequence_calls(case: Case, p: Problem) -> Iterator[Call]:
    for number, tokens in enumerate(case.calls):
        later = later_call(case, p, number)
        yield Call(f"on {tokens} other tokens (call {number + 2})", later, later, new_adapters=False)


def further_calls(p: Problem, first_output: Tensor, one_adapter: bool = False) -> Iterator[Call]:
    if p.tokens > 1:
        tokens = torch.arange(p.tokens - 1, -1, -1, device=p.x.device)
        yield Call("with tokens and slots permuted", _slots_rotated(p.select(tokens)), restore=lambda out: out.flip(0))
    if p.tokens > 1 and not p.has_batch_scales:
        row = p.tokens // 2
        mine = (torch.arange(p.tokens, device=p.x.device) == row)[:, None]
        poisoned = replace(p, x=p.x.masked_fill(mine, torch.nan))
        yield Call(
            f"in which token {row} is NaN",
            poisoned,
            None,
            lambda out: torch.where(mine, first_output, out),
            "NaN spreads",
        )
    if p.rank:
        other = with_factors(p, lambda a, b: (a.flip(3), -b))
        yield Call("with other adapters", other, other)
        base = p.without_adapters()
        if not one_adapter:
            idle = replace(p, token_slot=base.token_slot)
            yield Call("in which no token takes an adapter", idle, base, truth="base")
        zero = with_factors(p, lambda a, b: (a, torch.zeros_like(b)))
        yield Call("with adapters of zeros, which must equal the base model", zero, base, truth="base")


def _slots_rotated(p: Problem) -> Problem:
    if not p.slots:
        return p
    slots = torch.where(p.token_slot >= 0, (p.token_slot + 1) % p.slots, -1)
    moved = with_factors(p, lambda a, b: (a.roll(1, 0), b.roll(1, 0)))
    return replace(moved, token_slot=slots, slot_enabled=p.slot_enabled.roll(1))


def with_factors(p: Problem, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Problem:
    def changed(_: str, q: Projection) -> Projection:
        if q.lora_a is None or q.lora_b is None:
            return q
        a, b = change(q.lora_a, q.lora_b)
        return replace(q, lora_a=a, lora_b=b)

    return p.with_projections(changed)
