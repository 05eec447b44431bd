"""What the oracle judges: the layer, or a stage that leaves some of its steps out."""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.activation import Activation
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
    fp8_activations: bool = False
    padding: Tensor | None = None
    shared: "Subject | None" = None
    row: str = "token"  # the output's first axis. A stage with an output for each pair has k = 1

    @classmethod
    def of(cls, p: "Problem | Subject") -> "Subject":
        if isinstance(p, Subject):
            return p
        p = p.without_padding()
        shared = p.shared_layer()
        names = ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled", "expert_map", "hidden", "projections")
        return cls(
            **{name: getattr(p, name) for name in (*names, "activation", "fp8_activations", "padding")},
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

    @property
    def follows_quantization(self) -> bool:
        return any(q.input_quantization for q in self.projections.values())

    def projection_named(self, name: str, _: Projection) -> Projection:
        """For `with_projections`."""
        return self.projections[name]

    def tokens_within(self, elements: dict[str, int], copies: int) -> int:
        """The most tokens whose widest values, in that many copies, have so many elements on this kind of device."""
        width = self.top_k * max(self.hidden, self.intermediate, self.rank, copies)
        width += max(self.hidden, self.shared.intermediate) if self.shared else 0
        return max(1, elements.get(self.x.device.type, elements["cpu"]) // (copies * max(1, width)))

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
        return matmuls_of(self.projections, self.fp8_activations, self.local_ids[self.pairs], self.slots[self.pairs[0]])

    def by_token(self, values: Tensor) -> Tensor:
        """[P, ...] to [T, k, ...], with zeros for pairs that are not local."""
        if len(values) == self.topk_ids.numel():
            return values.unflatten(0, self.topk_ids.shape)
        return values.new_zeros(*self.topk_ids.shape, *values.shape[1:]).index_put_(self.pairs, values)

    def select(self, tokens: Tensor | slice) -> "Subject":
        chosen = {name: getattr(self, name)[tokens] for name in ("x", "topk_ids", "topk_weights", "token_slot")}
        padding = None if self.padding is None else self.padding[tokens]
        return replace(self, **chosen, padding=padding, shared=self.shared and self.shared.select(tokens))
