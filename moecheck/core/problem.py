"""A problem: the tensors that one call of the layer is given.

T tokens, E experts, k experts a token, H hidden size, I intermediate size, L adapter slots, R largest rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from moecheck.core.activation import Activation, as_activation
from moecheck.core.case_parts import AdapterFile
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.formats import find_format, unnamed_format
from moecheck.core.formats.base import WeightFormat
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.input_quantization import InputQuantization
from moecheck.core.tensors import map_tensors, named_tensors, require_shape


@dataclass(frozen=True, eq=False)
class Projection:
    """`v·Wᵀ + bias + (v·Aᵀ)·Bᵀ` for each local expert. The adapter's scale is folded into B."""

    weight: Tensor  # [E_local, out, in]. The format's file says how it and the scales are stored
    scales: Tensor | None = None
    bias: Tensor | None = None  # [E_local, out]
    lora_a: Tensor | None = None  # [L, E_local, R, in], zero past a slot's rank
    lora_b: Tensor | None = None  # [L, E_local, out, R]
    # Above 1, the adapters are fully sharded: gate and up hold that share of A's ranks, and down of B's outputs.
    adapter_shards: int = 1
    weight_format: str | None = None  # plain, FP8 and MXFP4 weights need not give it
    zeros: Tensor | None = None  # the zero points of INT4 or INT8, with the shape of `scales`
    global_scales: Tensor | None = None  # [E_local], of NVFP4
    input_quantization: InputQuantization | None = None  # of the v in v·Wᵀ. Gate's must equal up's

    def __post_init__(self) -> None:
        require_shape("weight", self.weight, ("E_local", "out", "in"))
        E, out, n = self.shape
        self.storage.check(self)
        if self.zeros is not None and not self.storage.has_groups:
            raise InputError(f"{self.format} weights take no zeros")
        if self.global_scales is not None and not self.storage.has_global_scales:
            raise InputError(f"{self.format} weights take no global_scales")
        if not isinstance(self.input_quantization, InputQuantization | None):
            raise InputError(f"input_quantization must be an InputQuantization; got {self.input_quantization!r:.60}")
        if self.bias is not None:
            require_shape("bias", self.bias, (E, out))
        if (self.lora_a is None) != (self.lora_b is None):
            raise InputError("lora_a and lora_b go together")
        if self.lora_a is not None and self.lora_b is not None:
            require_shape("lora_a", self.lora_a, ("L", E, "R", n))
            L, _, R, _ = self.lora_a.shape
            if self.lora_b.shape != (L, E, out, R * self.adapter_shards):
                require_shape("lora_b", self.lora_b, (L, E, out // self.adapter_shards, R))

    @property
    def storage(self) -> WeightFormat:
        if self.weight_format is None:
            return unnamed_format(self.weight, self.scales)
        return find_format(self.weight_format)

    @property
    def format(self) -> str:
        """The name of its format, but `fp8` or `fnuz` however such weights are scaled."""
        return self.storage.family

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E_local, out, in)`, whatever the storage."""
        E, out, stored = self.weight.shape
        return E, out, stored if self.scales is None else stored * self.storage.packing

    @property
    def rank(self) -> int:
        return 0 if self.lora_b is None else self.lora_b.shape[3]

    def dense(self, e: int | slice | Tensor) -> Tensor:
        """Local expert `e`'s weight as float32 [out, in]."""
        return self.storage.decode(self, e)

    @property
    def fp8_inputs(self) -> InputQuantization:
        """What `fp8_activations` means for it: a scale for each block where the weight has one, else for the row."""
        return InputQuantization(FP8_BLOCK if self.scales is not None and self.scales.shape[2] > 1 else None)

    def without_adapters(self) -> "Projection":
        return replace(self, lora_a=None, lora_b=None, adapter_shards=1)


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """An expert that every token passes through with a weight of one. It has its own I, and no adapters."""

    gate: Projection | None  # each with E_local = 1
    up: Projection
    down: Projection

    def __post_init__(self) -> None:
        if any(q.shape[0] != 1 or q.rank for q in self.projections.values()):
            raise InputError("the projections of a shared expert hold one expert each, and no adapters")

    @property
    def projections(self) -> dict[str, Projection]:
        return _present(self.gate, self.up, self.down)

    def with_projections(self, change: Callable[[str, Projection], Projection]) -> "SharedExpert":
        return replace(self, **{name: change(name, q) for name, q in self.projections.items()})


class Group(Protocol):
    """The tensor-parallel ranks that share fully sharded adapters. All must make the same calls."""

    rank: int
    size: int
    process_group: Any  # torch.distributed's, or None where the ranks run in turn

    def all_gather(self, tensor: Tensor, dim: int = -1) -> Tensor:
        """Every rank's tensor, joined along `dim` in the order of the ranks."""

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum of every rank's tensor."""


def _present(gate: Projection | None, up: Projection, down: Projection) -> dict[str, Projection]:
    return ({} if gate is None else {"gate": gate}) | {"up": up, "down": down}


@dataclass(frozen=True, eq=False)
class Problem:
    """`out[t] = Σ w · down(activation(gate(x[t]), up(x[t])))` over the local experts of token `t`."""

    x: Tensor  # [T, H]
    topk_ids: Tensor  # [T, k] int32, global expert ids
    topk_weights: Tensor  # [T, k] float32
    gate: Projection | None  # out, in = I, H; None with an ungated activation
    up: Projection  # out, in = I, H
    down: Projection  # out, in = H, I
    activation: Activation  # its name, or a torch function, may be given instead
    token_slot: Tensor  # [T] int32, −1 for no adapter
    slot_enabled: Tensor  # [L] bool; tokens of a disabled slot get the base model
    expert_map: Tensor | None = None  # [E] int32: local index, or −1 where another rank owns the expert
    fp8_activations: bool = False  # the base matmuls' inputs are rounded to FP8, by any rule like `fp8_inputs`
    weight_on_input: bool = False  # an expert gets `w · x`, and its output is not weighted
    shared: SharedExpert | None = None  # its output is added to each token's
    tp_group: Group | None = None  # given with fully sharded adapters
    # Two promises that let a target store less. The factors keep their full shapes.
    shared_a: bool = False  # gate's A equals up's
    shared_factors: bool = False  # every expert has the same A for gate, the same for up, and the same B for down
    adapter_files: tuple[AdapterFile, ...] = ()  # where each slot was read from, for a target with its own loader
    padding: Tensor | None = None  # [T] bool: tokens that only fill the batch. Their rows may hold anything, in and out

    def __post_init__(self) -> None:
        object.__setattr__(self, "activation", as_activation(self.activation, gated=self.gate is not None))
        if self.activation.gated == (self.gate is None):
            raise InputError(f"{self.activation.name} takes {'a' if self.activation.gated else 'no'} gate projection")
        E, I, H = (self.gate or self.up).shape
        require_shape("x", self.x, ("T", H))
        if self.x.dtype not in (*TORCH_DTYPES.values(), torch.float64):
            raise InputError(f"x must be {', '.join(TORCH_DTYPES)}; got {self.x.dtype}")
        require_shape("topk_ids", self.topk_ids, (self.tokens, "k"))
        if self.topk_ids.is_floating_point() or not self.topk_ids.shape[1]:
            raise InputError("topk_ids must hold integers, and at least one for each token")
        require_shape("topk_weights", self.topk_weights, tuple(self.topk_ids.shape))
        require_shape("token_slot", self.token_slot, (self.tokens,))
        require_shape("slot_enabled", self.slot_enabled, ("L",))
        if self.expert_map is not None:
            require_shape("expert_map", self.expert_map, ("E",))
        if self.padding is not None:
            require_shape("padding", self.padding, (self.tokens,))
            if self.padding.dtype != torch.bool:
                raise InputError(f"padding must be of torch.bool; got {self.padding.dtype}")
        if self.gate is not None and self.gate.input_quantization != self.up.input_quantization:
            raise InputError("gate and up take the same inputs, so they need the same input_quantization")
        if self.up.shape != (E, I, H) or self.down.shape != (E, H, I):
            raise InputError(
                f"gate is {(E, I, H)}, so up must be the same and down {(E, H, I)}; "
                f"got {self.up.shape} and {self.down.shape}"
            )
        for name, projection in self.projections.items():
            if self.fp8_activations and projection.format != "fp8":
                raise InputError(f"fp8_activations needs FP8 weights, but {name} is {projection.format}")
            if self.fp8_activations and projection.input_quantization:
                raise InputError(f"{name} has an input_quantization, which stands in place of fp8_activations")
            if projection.lora_a is not None:
                require_shape(f"{name}.lora_a", projection.lora_a, (self.slots, E, "R", "in"))

    @property
    def projections(self) -> dict[str, Projection]:
        return _present(self.gate, self.up, self.down)

    @property
    def token_fields(self) -> tuple[str, ...]:
        """The names of the tensors that have a row for each token."""
        return ("x", "topk_ids", "topk_weights", "token_slot", *(() if self.padding is None else ("padding",)))

    @property
    def has_batch_scales(self) -> bool:
        """Whether a token's output depends on the other tokens, through a scale that they share."""
        rules = (q.input_quantization for q in self.projections.values())
        return any(rule and rule.scaling == "tensor" for rule in rules)

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def hidden(self) -> int:
        return self.x.shape[1]

    @property
    def intermediate(self) -> int:
        return self.up.weight.shape[1]

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]

    @property
    def local_experts(self) -> int:
        return self.up.weight.shape[0]

    @property
    def experts(self) -> int:
        return self.local_experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def slots(self) -> int:
        return self.slot_enabled.shape[0]

    @property
    def rank(self) -> int:
        return max(self.gate.rank if self.gate else 0, self.up.rank, self.down.rank)

    def with_projections(self, change: Callable[[str, Projection], Projection]) -> "Problem":
        """The problem with `change(name, projection)` in place of each routed projection."""
        changed: dict[str, Any] = {name: change(name, q) for name, q in self.projections.items()}
        return replace(self, **changed)

    def with_all_projections(self, change: Callable[[str, Projection], Projection]) -> "Problem":
        """Likewise, and in place of the shared expert's too."""
        return replace(self.with_projections(change), shared=self.shared and self.shared.with_projections(change))

    def without_adapters(self) -> "Problem":
        bare = self.with_projections(lambda _, q: q.without_adapters())
        return replace(bare, token_slot=torch.full_like(self.token_slot, -1), slot_enabled=self.slot_enabled[:0])

    def with_input_quantization(self, of_x: InputQuantization | None, of_hidden: InputQuantization | None) -> "Problem":
        return self.with_all_projections(
            lambda name, q: replace(q, input_quantization=of_hidden if name == "down" else of_x)
        )

    def without_padding(self) -> "Problem":
        """The problem in which padding tokens are zeros, and have no expert."""
        if self.padding is None:
            return self
        rows = self.padding[:, None]
        return replace(self, x=self.x.masked_fill(rows, 0), topk_ids=self.topk_ids.masked_fill(rows, -1))

    def shared_layer(self) -> "Problem | None":
        """The shared expert as a layer of its own, with one expert."""
        if self.shared is None:
            return None
        ids = self.x.new_zeros(self.tokens, 1, dtype=torch.int32)
        return replace(
            self,
            **vars(self.shared),
            topk_ids=ids,
            topk_weights=torch.ones_like(ids, dtype=torch.float32),
            token_slot=ids[:, 0] - 1,
            slot_enabled=self.slot_enabled[:0],
            expert_map=None,
            weight_on_input=False,
            shared=None,
            tp_group=None,
        )

    def named_tensors(self) -> dict[str, Tensor]:
        """Every tensor, under a name such as `up.lora_a` or `shared.down.weight`."""
        return dict(named_tensors(self))

    def select(self, tokens: Tensor | slice) -> "Problem":
        """The same layer on some of the tokens."""
        return replace(self, **{name: getattr(self, name)[tokens] for name in self.token_fields})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        """The problem with `change` applied to every tensor."""
        return map_tensors(self, change)

    def to(self, device: torch.device | str) -> "Problem":
        return self.map(lambda tensor: tensor.to(device))

    def save(self, path: Path | str) -> None:
        """As safetensors, with the formula in the metadata. `moecheck replay` takes the file."""
        from moecheck.core.saved_call import SavedCall

        SavedCall(self).save(path)

    @staticmethod
    def load(path: Path | str) -> "Problem":
        from moecheck.core.saved_call import SavedCall

        return SavedCall.load(path).problem

    def check_indices(self) -> None:
        """Raise if an index points outside its table. Unlike the checks of shape, this waits for the device."""
        limits = {"topk_ids": self.experts, "token_slot": self.slots, "expert_map": self.local_experts}
        for name, limit in limits.items():
            indices = getattr(self, name)
            if indices is not None and ((indices < -1) | (indices >= limit)).any():
                raise InputError(f"{name} holds a value outside −1 to {limit - 1}")
