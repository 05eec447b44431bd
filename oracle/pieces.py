"""One stage of the layer in the form that the oracle judges, so that it gets the budget, witnesses and diagnosis."""

from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.problem import Problem, Projection


@dataclass(frozen=True, eq=False)
class Piece:
    """`out[t] = Σ w · f(x[t])` over the local experts of row `t`, with the names of `Problem`.

    `f` is the `projections` side by side; or the `activation` of the row's halves; or else the expert's own `k`-th
    of the row. A stage with an output for each pair has a row for each, with k = 1.
    """

    x: Tensor
    topk_ids: Tensor
    topk_weights: Tensor
    token_slot: Tensor
    slot_enabled: Tensor
    expert_map: Tensor | None
    hidden: int  # the width of the output
    weighted: bool  # if not, the weights are one and nothing multiplies by them
    projections: dict[str, Projection] = field(default_factory=dict)
    activation: Activation | None = None
    fp8_activations: bool = False

    shared: ClassVar[None] = None
    weight_on_input: ClassVar[bool] = False

    @property
    def tokens(self) -> int:
        return len(self.x)

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]

    @property
    def intermediate(self) -> int:
        """The width of one expert's input."""
        return self.x.shape[1] // self.top_k

    @property
    def local_experts(self) -> int:
        return max((q.shape[0] for q in self.projections.values()), default=0)

    @property
    def slots(self) -> int:
        return len(self.slot_enabled)

    @property
    def rank(self) -> int:
        return max((q.rank for q in self.projections.values()), default=0)

    def select(self, tokens: Tensor | slice) -> "Piece":
        names = ("x", "topk_ids", "topk_weights", "token_slot")
        return replace(self, **{name: getattr(self, name)[tokens] for name in names})

    def inputs(self, token: Tensor, choice: Tensor) -> Tensor:
        """What each of those pairs is given."""
        return self.x.unflatten(1, (self.top_k, self.intermediate))[token, choice]

    def halves(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """The two arguments of `Activation.gating`."""
        return (v, torch.ones_like(v)) if v.shape[-1] == self.hidden else (v[..., : self.hidden], v[..., self.hidden :])


Subject = Problem | Piece
