"""The problem of the masked layout, in which tokens arrive sorted into a slab for each expert. M is `max_tokens`."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem, Projection
from moecheck.core.tensors import require_shape


@dataclass(frozen=True, eq=False)
class MaskedProblem:
    """`out[e, m] = down(activation(gate(x[e, m]), up(x[e, m])))` with expert `e`, for `m < expert_num_tokens[e]`.

    The other rows are padding, and may hold anything, in and out. Nothing is weighted or summed.
    """

    x: Tensor  # [E_local, M, H]
    expert_num_tokens: Tensor  # [E_local] int32
    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation
    token_slot: Tensor  # [E_local, M] int32, −1 for no adapter
    slot_enabled: Tensor  # [L] bool
    fp8_activations: bool = False

    def __post_init__(self) -> None:
        E, _, H = self.up.shape
        require_shape("x", self.x, (E, "max_tokens", H))
        require_shape("expert_num_tokens", self.expert_num_tokens, (E,))
        require_shape("token_slot", self.token_slot, (E, self.max_tokens))
        if self.expert_num_tokens.is_floating_point():
            raise InputError("expert_num_tokens must hold integers")
        object.__setattr__(self, "activation", self.as_layer().activation)

    @classmethod
    def of(cls, layer: Problem, max_tokens: int | None = None) -> "MaskedProblem":
        """The local pairs of `layer`, in the order of their tokens, and NaN for padding.

        By default the slabs are as long as the busiest expert needs.
        """
        ids = layer.without_padding().topk_ids.long()
        if layer.expert_map is not None:
            ids = torch.where(ids >= 0, layer.expert_map.long()[ids], -1)
        tokens, choices = torch.where(ids >= 0)
        experts, order = ids[tokens, choices].sort(stable=True)
        counts = torch.bincount(experts, minlength=layer.local_experts)
        most = max(counts.tolist(), default=0)
        if (max_tokens := most if max_tokens is None else max_tokens) < most:
            raise InputError(f"max_tokens is {max_tokens}, and an expert has {most} tokens")
        is_valid = torch.arange(max_tokens, device=ids.device) < counts[:, None]
        x = layer.x.new_full((*is_valid.shape, layer.hidden), torch.nan)
        token_slot = layer.token_slot.new_full(is_valid.shape, -1)
        x[is_valid], token_slot[is_valid] = layer.x[tokens[order]], layer.token_slot[tokens[order]]
        return cls(
            x=x,
            expert_num_tokens=counts.int(),
            gate=layer.gate,
            up=layer.up,
            down=layer.down,
            activation=layer.activation,
            token_slot=token_slot,
            slot_enabled=layer.slot_enabled,
            fp8_activations=layer.fp8_activations,
        )

    @property
    def max_tokens(self) -> int:
        return self.x.shape[1]

    @property
    def padding(self) -> Tensor:
        """[E_local, M] bool"""
        return torch.arange(self.max_tokens, device=self.x.device) >= self.expert_num_tokens[:, None]

    def as_layer(self) -> Problem:
        """A layer with k = 1 and a token for each of the E_local·M rows. Padding has an expert of −1."""
        experts = torch.arange(len(self.x), dtype=torch.int32, device=self.x.device)
        ids = torch.where(self.padding, -1, experts[:, None]).reshape(-1, 1)
        return Problem(
            x=self.x.flatten(0, 1),
            topk_ids=ids,
            topk_weights=torch.ones_like(ids, dtype=torch.float32),
            gate=self.gate,
            up=self.up,
            down=self.down,
            activation=self.activation,
            token_slot=self.token_slot.flatten(),
            slot_enabled=self.slot_enabled,
            fp8_activations=self.fp8_activations,
            padding=self.padding.flatten(),
        )

    def valid_rows(self) -> Problem:
        """That layer without the padding: its output is `out[~padding]`. This waits for the device."""
        if ((self.expert_num_tokens < 0) | (self.expert_num_tokens > self.max_tokens)).any():
            raise InputError(f"expert_num_tokens holds a value outside 0 to {self.max_tokens}")
        return replace(self.as_layer().select(~self.padding.flatten()), padding=None)
