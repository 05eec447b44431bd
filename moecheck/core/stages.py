"""The problems of single stages. docs/stages.md says what each must return; alignment has a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.alignment import AlignProblem
from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Projection
from moecheck.core.router import Router
from moecheck.core.tensors import require_shape


@dataclass(frozen=True)
class Stage:
    """A part of the layer that can be judged by itself."""

    name: str
    problem: Callable[[Case, torch.device], Any]  # gives a dataclass or a tuple that holds the tensors
    judge: Callable[[Any, Any, Precision], Any]  # from that problem and an output to a `Verdict`


@dataclass(frozen=True, eq=False)
class RouteProblem:
    """To `(topk_ids, topk_weights)`, both [T, k]."""

    router: Router
    logits: Tensor  # [T, E]
    bias: Tensor | None = None  # [E] float32, which steers the choice only
    expert_scales: Tensor | None = None  # [E] float32, which multiply the finished weights
    # Hash routing: a token's experts are `expert_table[token_ids]`, and the logits give only their weights.
    expert_table: Tensor | None = None  # [vocabulary, k] int32
    token_ids: Tensor | None = None  # [T] int32

    def __post_init__(self) -> None:
        require_shape("logits", self.logits, ("T", "E"))
        T, E = self.logits.shape
        self.router.check(E, self.bias is not None)
        for name, tensor in (("the selection bias", self.bias), ("expert_scales", self.expert_scales)):
            if tensor is not None:
                require_shape(name, tensor, (E,))
        if (self.expert_table is None) != (self.token_ids is None):
            raise InputError("expert_table and token_ids go together")
        if self.expert_table is not None and self.token_ids is not None:
            require_shape("expert_table", self.expert_table, ("vocabulary", self.router.top_k))
            require_shape("token_ids", self.token_ids, (T,))
            if self.expert_table.is_floating_point() or self.token_ids.is_floating_point():
                raise InputError("expert_table and token_ids must hold integers")
            if self.bias is not None or self.router.groups > 1:
                raise InputError("expert_table makes the choice, so it cannot go with groups or a selection bias")

    @property
    def hashed_ids(self) -> Tensor | None:
        """[T, k], under hash routing."""
        if self.expert_table is None or self.token_ids is None:
            return None
        return self.expert_table[self.token_ids.long()].long()

    def select(self, tokens: Tensor | slice) -> "RouteProblem":
        token_ids = None if self.token_ids is None else self.token_ids[tokens]
        return replace(self, logits=self.logits[tokens], token_ids=token_ids)

    def check_indices(self) -> None:
        """Raise if an index points outside its table. This waits for the device."""
        if self.expert_table is None:
            return
        for name, limit in (("token_ids", len(self.expert_table)), ("expert_table", self.logits.shape[1])):
            if ((getattr(self, name) < 0) | (getattr(self, name) >= limit)).any():
                raise InputError(f"{name} holds a value outside 0 to {limit - 1}")


@dataclass(frozen=True, eq=False)
class ProjectProblem:
    """`v·Wᵀ + bias` for each pair, with the slices side by side: [T, k, Σ out]. Rows of remote pairs are not judged."""

    v: Tensor  # [T, in] for gate and up; [T, k, in] for down
    slices: tuple[Projection, ...]  # gate and up, an ungated up, or down
    topk_ids: Tensor  # [T, k]
    topk_weights: Tensor | None  # [T, k] float32, which multiply down's result; else None
    expert_map: Tensor | None = None
    fp8_activations: bool = False


@dataclass(frozen=True, eq=False)
class LoraProblem:
    """`(v·Aᵀ)·Bᵀ` likewise, and zeros for pairs that are remote or have no adapter."""

    v: Tensor
    lora_a: tuple[Tensor, ...]  # [L, E_local, R, in] for each slice
    lora_b: tuple[Tensor, ...]  # [L, E_local, out, R]
    topk_ids: Tensor
    topk_weights: Tensor | None
    token_slot: Tensor  # [T]
    slot_enabled: Tensor  # [L]
    expert_map: Tensor | None = None

    def align_problem(self, block_size: int) -> AlignProblem:
        experts = self.lora_a[0].shape[1] if self.expert_map is None else len(self.expert_map)
        return AlignProblem(self.topk_ids, self.token_slot, self.slot_enabled, experts, block_size, self.expert_map)


@dataclass(frozen=True, eq=False)
class ActivateProblem:
    """To `activation(gate, up)`, [T, I]."""

    activation: Activation
    gate: Tensor | None  # [T, I]; None with an ungated activation
    up: Tensor  # [T, I]


@dataclass(frozen=True, eq=False)
class CombineProblem:
    """To the weighted sum over each token's local experts, [T, H]."""

    outputs: Tensor  # [T, k, H]; NaN in the rows of pairs with no local expert
    topk_ids: Tensor
    topk_weights: Tensor
    experts: int
    expert_map: Tensor | None = None
