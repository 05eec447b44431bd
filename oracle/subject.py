"""What the oracle judges: the layer, or a stage that leaves some of its steps out."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.problem import Problem, Projection
from moecheck.oracle.matmuls import Matmul, matmuls_of


@dataclass(frozen=True, eq=False)
class Subject:
    """`out[t] = Σ w · down(activation(gate(x[t]), up(x[t])))`, as far as those are given, with the names of `Problem`.

    With no activation, gate and up stand side by side; with no gate and up, the activation takes the halves of `x`.
    """

    x: Tensor  # [T, in]; or [T, k, in], with a row for each of a token's experts
    topk_ids: Tensor
    topk_weights: Tensor
    token_slot: Tensor
    slot_enabled: Tensor
    expert_map: Tensor | None
    hidden: int  # the width of the output
    weighted: Literal["input", "output"] | None  # what the routing weights multiply
    projections: dict[str, Projection] = field(default_factory=dict)
    activation: Activation | None = None
    quantization_for: Callable[[Projection], InputQuantization | None] = lambda _: None
    shared: "Subject | None" = None
    row: str = "token"  # the output's first axis. A stage with an output for each pair has k = 1

    @classmethod
    def of(cls, p: "Problem | Subject") -> "Subject":
        if isinstance(p, Subject):
            return p
        shared = p.shared_layer()
        names = ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled", "expert_map", "hidden", "projections")
        return cls(
            **{name: getattr(p, name) for name in (*names, "activation", "quantization_for")},
            weighted="input" if p.weight_on_input else "output",
            shared=cls.of(shared) if shared else None,
        )

    @property
    def tokens(self) -> int:
        return len(self.x)

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]

    @property
    def intermediate(self) -> int:
        """The width of what enters the last step."""
        return self.projections["down"].shape[2] if "down" in self.projections else self.x.shape[-1]

    @property
    def rank(self) -> int:
        return max((q.rank for q in self.projections.values()), default=0)

    @functools.cached_property
    def slots(self) -> Tensor:
        """[T]: the slot that applies to each token, or −1."""
        return reference.token_slots(self.token_slot, self.slot_enabled)

    @functools.cached_property
    def local_ids(self) -> Tensor:
        return reference.local_ids(self.topk_ids, self.expert_map)

    @property
    def global_ids(self) -> Tensor:
        """`topk_ids`, with −1 for a pair that is not local."""
        return torch.where(self.local_ids >= 0, self.topk_ids.long(), -1)

    @functools.cached_property
    def pairs(self) -> tuple[Tensor, ...]:
        """An index into [T, k] of the P local pairs."""
        return torch.where(self.local_ids >= 0)

    @functools.cached_property
    def matmuls(self) -> dict[tuple[str, str], Matmul]:
        """By projection and factor."""
        quantizations = {name: self.quantization_for(q) for name, q in self.projections.items()}
        return matmuls_of(self.projections, quantizations, self.local_ids[self.pairs], self.slots[self.pairs[0]])

    def by_token(self, values: Tensor) -> Tensor:
        """[P, ...] to [T, k, ...], with zeros for pairs that are not local."""
        if len(values) == self.topk_ids.numel():
            return values.unflatten(0, self.topk_ids.shape)
        return values.new_zeros(*self.topk_ids.shape, *values.shape[1:]).index_put_(self.pairs, values)

    def select(self, tokens: Tensor | slice) -> "Subject":
        chosen = {name: getattr(self, name)[tokens] for name in ("x", "topk_ids", "topk_weights", "token_slot")}
        return replace(self, **chosen, shared=self.shared and self.shared.select(tokens))
