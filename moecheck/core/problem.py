"""A problem: the tensors that one call of the layer is given.

T tokens, E experts, k experts a token, H hidden size, I intermediate size, L adapter slots, R largest rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.case import FP8_FORMATS, MXFP4_BLOCK, AdapterFile
from moecheck.core.errors import InputError
from moecheck.core.formats import FP8, TORCH_DTYPES, decode_mxfp4, fp8_scale_shape, spread_scales
from moecheck.core.tensors import map_tensors, named_tensors, require_shape


@dataclass(frozen=True, eq=False)
class Projection:
    """`v·Wᵀ + bias + (v·Aᵀ)·Bᵀ` for each local expert. The adapter's scale is folded into B."""

    weight: Tensor  # [E_local, out, in]; for MXFP4 uint8 [E_local, out, in/2]
    # For MXFP4 uint8 [E_local, out, in/32]. For FP8 float32 [E_local, 1, 1], [E_local, out, 1] or, by block,
    # [E_local, ⌈out/128⌉, ⌈in/128⌉].
    scales: Tensor | None = None
    bias: Tensor | None = None  # [E_local, out]
    lora_a: Tensor | None = None  # [L, E_local, R, in], zero past a slot's rank
    lora_b: Tensor | None = None  # [L, E_local, out, R]
    # Above 1, the adapters are fully sharded: gate and up hold that share of A's ranks, and down of B's outputs.
    adapter_shards: int = 1

    def __post_init__(self) -> None:
        require_shape("weight", self.weight, ("E_local", "out", "in"))
        E, out, n = self.shape
        if self.weight.dtype == FP8:
            shapes = [(E, *fp8_scale_shape(name, out, n)) for name in FP8_FORMATS]
            if self.scales is None or self.scales.dtype != torch.float32 or self.scales.shape not in shapes:
                raise InputError(f"FP8 weights need float32 scales of shape {' or '.join(map(str, shapes))}")
        elif self.scales is not None:
            if n % MXFP4_BLOCK or {self.weight.dtype, self.scales.dtype} != {torch.uint8}:
                raise InputError(f"MXFP4 needs uint8 weight and scales, in blocks of {MXFP4_BLOCK} inputs")
            require_shape("scales", self.scales, (E, out, n // MXFP4_BLOCK))
        elif not self.weight.is_floating_point():
            raise InputError(f"a weight of {self.weight.dtype} needs scales")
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
    def format(self) -> str:
        return "plain" if self.scales is None else "fp8" if self.weight.dtype == FP8 else "mxfp4"

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(E_local, out, in)`, whatever the storage."""
        E, out, stored = self.weight.shape
        return E, out, 2 * stored if self.format == "mxfp4" else stored

    @property
    def rank(self) -> int:
        return 0 if self.lora_b is None else self.lora_b.shape[3]

    def dense(self, e: int | slice | Tensor) -> Tensor:
        """Local expert `e`'s weight as float32 [out, in]."""
        if self.scales is None:
            return self.weight[e].to(torch.float32, copy=True)
        if self.format == "fp8":
            _, out, n = self.shape
            return self.weight[e].float() * spread_scales(spread_scales(self.scales[e], -2, out), -1, n)
        return decode_mxfp4(self.weight[e], self.scales[e])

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
    activation: Activation
    token_slot: Tensor  # [T] int32, −1 for no adapter
    slot_enabled: Tensor  # [L] bool; tokens of a disabled slot get the base model
    expert_map: Tensor | None = None  # [E] int32: local index, or −1 where another rank owns the expert
    # The inputs of the base matmuls are rounded to FP8, scaled so that the largest is 448: of each 128 where the
    # weight has a scale for each 128 inputs, else of the row. Adapters get them unrounded.
    fp8_activations: bool = False
    weight_on_input: bool = False  # an expert gets `w · x`, and its output is not weighted
    shared: SharedExpert | None = None  # its output is added to each token's
    tp_group: Group | None = None  # given with fully sharded adapters
    # Two promises that let a target store less. The factors keep their full shapes.
    shared_a: bool = False  # gate's A equals up's
    shared_factors: bool = False  # every expert has the same A for gate, the same for up, and the same B for down
    adapter_files: tuple[AdapterFile, ...] = ()  # where each slot was read from, for a target with its own loader

    def __post_init__(self) -> None:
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
        if self.up.shape != (E, I, H) or self.down.shape != (E, H, I):
            raise InputError(
                f"gate is {(E, I, H)}, so up must be the same and down {(E, H, I)}; "
                f"got {self.up.shape} and {self.down.shape}"
            )
        for name, projection in self.projections.items():
            if self.fp8_activations and projection.format != "fp8":
                raise InputError(f"fp8_activations needs FP8 weights, but {name} is {projection.format}")
            if projection.lora_a is not None:
                require_shape(f"{name}.lora_a", projection.lora_a, (self.slots, E, "R", "in"))

    @property
    def projections(self) -> dict[str, Projection]:
        return _present(self.gate, self.up, self.down)

    @property
    def tokens(self) -> int:
        return self.x.shape[0]

    @property
    def hidden(self) -> int:
        return self.x.shape[1]

    @property
    def intermediate(self) -> int:
        return self.up.shape[1]

    @property
    def top_k(self) -> int:
        return self.topk_ids.shape[1]

    @property
    def local_experts(self) -> int:
        return self.up.shape[0]

    @property
    def experts(self) -> int:
        return self.local_experts if self.expert_map is None else self.expert_map.shape[0]

    @property
    def slots(self) -> int:
        return self.slot_enabled.shape[0]

    @property
    def rank(self) -> int:
        return max(projection.rank for projection in self.projections.values())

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
        names = ("x", "topk_ids", "topk_weights", "token_slot")
        return replace(self, **{name: getattr(self, name)[tokens] for name in names})

    def map(self, change: Callable[[Tensor], Tensor]) -> "Problem":
        """The problem with `change` applied to every tensor."""
        return map_tensors(self, change)

    def to(self, device: torch.device | str) -> "Problem":
        return self.map(lambda tensor: tensor.to(device))

    def check_indices(self) -> None:
        """Raise if an index points outside its table. Unlike the checks of shape, this waits for the device."""
        limits = {"topk_ids": self.experts, "token_slot": self.slots, "expert_map": self.local_experts}
        for name, limit in limits.items():
            indices = getattr(self, name)
            if indices is not None and ((indices < -1) | (indices >= limit)).any():
                raise InputError(f"{name} holds a value outside −1 to {limit - 1}")
