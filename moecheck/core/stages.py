"""The problems of single stages. docs/stages.md says what each must return; alignment has a file of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.alignment import AlignProblem
from moecheck.core.case import Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Projection
from moecheck.core.router import Router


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
