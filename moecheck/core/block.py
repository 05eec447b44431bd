"""The block's problem: the layer with its router, from logits to output."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem, Projection, SharedExpert
from moecheck.core.stages import RouteProblem
from moecheck.core.tensors import require_shape


@dataclass(frozen=True, eq=False)
class BlockProblem:
    """`out[t] = Σ w · expert(x[t]) + sigmoid(x[t]·shared_gate) · shared(x[t])`, where the router gives experts and `w`.

    The routed scaling factor is `routing.router.scale`, and so part of `w`. The other fields are those of `Problem`.
    """

    x: Tensor  # [T, H]
    routing: RouteProblem
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    token_slot: Tensor
    slot_enabled: Tensor
    expert_map: Tensor | None = None
    fp8_activations: bool = False
    weight_on_input: bool = False
    shared: SharedExpert | None = None
    shared_gate: Tensor | None = None  # [H]; None if the shared expert has a weight of one
    shared_a: bool = False
    shared_factors: bool = False
    padding: Tensor | None = None  # the logits of such tokens may hold anything too

    def __post_init__(self) -> None:
        if not isinstance(self.routing, RouteProblem):
            raise InputError(f"routing must be a RouteProblem; got {type(self.routing).__name__}")
        layer = self.unrouted()
        object.__setattr__(self, "activation", layer.activation)
        require_shape("logits", self.routing.logits, (layer.tokens, layer.experts))
        if self.shared_gate is not None:
            require_shape("shared_gate", self.shared_gate, (layer.hidden,))
            if self.shared is None:
                raise InputError("shared_gate needs a shared expert")

    @classmethod
    def of(cls, layer: Problem, routing: RouteProblem, shared_gate: Tensor | None = None) -> "BlockProblem":
        """`layer` with a router in place of its `topk_ids` and `topk_weights`."""
        return cls(**_layer_fields(layer), routing=routing, shared_gate=shared_gate)

    @property
    def tokens(self) -> int:
        return len(self.x)

    def unrouted(self) -> Problem:
        """The layer, in which no pair has an expert yet. It is enough to pack weights from."""
        ids = self.x.new_full((len(self.x), self.routing.router.top_k), -1, dtype=torch.int32)
        return Problem(**_layer_fields(self), topk_ids=ids, topk_weights=torch.zeros_like(ids, dtype=torch.float32))

    def routed(self, topk_ids: Tensor, topk_weights: Tensor) -> Problem:
        """The routed experts, without the shared one, as a layer."""
        return replace(Problem(**_layer_fields(self), topk_ids=topk_ids, topk_weights=topk_weights), shared=None)

    def shared_layer(self, gates: Tensor | None = None) -> Problem | None:
        """The shared expert as a layer with one expert, and with `gates` [T, 1] as its routing weights."""
        layer = self.unrouted().shared_layer()
        return layer if layer is None or gates is None else replace(layer, topk_weights=gates)

    def select(self, tokens: Tensor | slice) -> "BlockProblem":
        return self.of(self.unrouted().select(tokens), self.routing.select(tokens), self.shared_gate)


def _layer_fields(p: Problem | BlockProblem) -> dict[str, Any]:
    names = (each.name for each in fields(BlockProblem) if each.name not in ("routing", "shared_gate"))
    return {name: getattr(p, name) for name in names}
