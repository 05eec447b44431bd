"""A problem's local (token, expert) pairs, sorted so that each expert and each of its slots is one slice."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.problem import Projection
from moecheck.oracle.pieces import Subject


@dataclass(frozen=True)
class Pairs:
    token: Tensor  # [P]
    choice: Tensor  # [P], below k
    weight: Tensor  # [P] float64, the routing weight
    # For each local expert that has pairs: its slice, and within it the slice of each slot (−1 for base).
    experts: dict[int, tuple[slice, dict[int, slice]]]
    shape: tuple[int, int]  # T, k

    @classmethod
    def of(cls, p: Subject) -> "Pairs":
        local = reference.local_ids(p.topk_ids, p.expert_map)
        token, choice = torch.where(local >= 0)
        slot = reference.token_slots(p.token_slot, p.slot_enabled)[token]
        keys, order = (local[token, choice] * (p.slots + 1) + slot + 1).sort(stable=True)
        experts: dict[int, tuple[slice, dict[int, slice]]] = {}
        start = 0
        for key, count in zip(*(part.tolist() for part in keys.unique_consecutive(return_counts=True)), strict=True):
            e, s = divmod(key, p.slots + 1)
            rows, slots = experts.get(e, (slice(start, start), {}))
            experts[e] = (slice(rows.start, start + count), slots | {s - 1: slice(start, start + count)})
            start += count
        token, choice = token[order], choice[order]
        return cls(token, choice, p.topk_weights[token, choice].double(), experts, (p.tokens, p.top_k))

    def adapters(self, projection: Projection, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """`(rows, A, B)` for each group of pairs with one expert and one adapter."""
        for e, (_, slots) in self.experts.items():
            for s, rows in slots.items():
                if factors := adapter(projection, s, e, dtype):
                    yield rows, *factors

    def by_token(self, values: Tensor) -> Tensor:
        """[P, ...] to [T, k, ...], with zeros for pairs that are not local."""
        spread = values.new_zeros(*self.shape, *values.shape[1:])
        spread[self.token, self.choice] = values
        return spread


def adapter(projection: Projection, slot: int, e: int, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    if slot < 0 or projection.lora_a is None or projection.lora_b is None:
        return None
    return projection.lora_a[slot, e].to(dtype), projection.lora_b[slot, e].to(dtype)
