"""One layer's routed experts, from a checkpoint of any family."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.case import Case
from moecheck.core.case_parts import Source
from moecheck.core.errors import InputError
from moecheck.core.formats import find_format
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.input_quantization import RULES, UNQUANTIZED, InputQuantization
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.expert_tensors import Block, StoredProjection, moe_blocks, routers_outside, stored_projections
from moecheck.inputs.model_config import LayerConfig
from moecheck.inputs.model_formula import check_family, read_activation, weight_on_input
from moecheck.inputs.quantization_config import QuantizationConfig
from moecheck.inputs.stored_inputs import declared_rule, largest_scale
from moecheck.inputs.stored_weights import to_projection

_TENSORS = ("weight", "scales", "zeros", "global_scales", "bias")


def moe_layers(checkpoint: Checkpoint) -> list[int]:
    return list(_blocks(checkpoint))


def routers_without_experts(checkpoint: Checkpoint) -> list[str]:
    return routers_outside(checkpoint, _blocks(checkpoint))


@functools.lru_cache(maxsize=1)
def _blocks(checkpoint: Checkpoint) -> dict[int, list[Block]]:
    check_family(LayerConfig.read(checkpoint, 0))
    if blocks := moe_blocks(checkpoint):
        return blocks
    if checkpoint.lack:
        raise InputError(f"{checkpoint.lack}. This one has no expert tensors")
    if other := next((name for name in checkpoint.files if "expert" in name), None):
        raise InputError(f"{checkpoint.model} has {other}, but no routed experts in the layers of a language model")
    raise InputError(f"{checkpoint.model} has no expert tensors: it is not a Mixture-of-Experts model")


@dataclass(frozen=True)
class StoredExperts:
    config: LayerConfig
    block: Block
    projections: dict[str, StoredProjection]
    activation: Activation
    quantization: QuantizationConfig

    @classmethod
    def find(cls, checkpoint: Checkpoint, layer: int) -> "StoredExperts":
        blocks = _blocks(checkpoint)
        if layer not in blocks:
            raise InputError(f"layer {layer} has no experts; {checkpoint.model} has them in {_listed(list(blocks))}")
        block, *others = blocks[layer]
        if others:
            raise InputError(f"layer {layer} has two sets of experts: {block.prefix[:-1]} and {others[0].prefix[:-1]}")
        config = LayerConfig.read(checkpoint, layer)
        projections = stored_projections(checkpoint, block, config)
        if "gate_up" in projections and config.family is None:
            raise config.error(
                f"has model_type {config.model_type!r}, which is not known, and nothing in "
                f"{projections['gate_up'].label} shows whether gate and up are its halves or alternate"
            )
        activation = read_activation(config, gated=projections.keys() != {"up", "down"})
        has_scales = any(each.names.keys() - {"weight", "bias"} for each in projections.values())
        quantization = QuantizationConfig.read(checkpoint, has_scales)
        quantization.check(has_scales)
        return cls(config, block, projections, activation, quantization)

    @property
    def is_interleaved(self) -> bool:
        """Whether gate and up alternate in transformers' gate_up_proj, and so in an adapter of that parameter."""
        return self.config.family is not None and self.config.family.interleaved == "gate_up_proj"

    def describe(self) -> str:
        modules = sorted(each.module for each in self.projections.values())
        parts = sorted({part for each in self.projections.values() for part in each.names})
        where = f"{len(self.block.names)} tensors under {self.block.prefix[:-1]} of {self.config.model}"
        return f"{where}: {', '.join(parts)} of {', '.join(modules)}"

    def caveats(self) -> list[str]:
        """What was assumed, and what of the checkpoint is left out."""
        caveats = []
        if self.config.family is None:
            caveats.append(
                f"model_type {self.config.model_type!r} is not known: the formula is taken to be "
                f"{self.activation.name}, from its config and tensor names"
            )
        if (rule := self.input_rule) != UNQUANTIZED:
            caveat = f"the checkpoint quantizes the experts' inputs too, by {rule}; only cases marked in=… do so"
            if rule in RULES:
                caveat += f". --input-quantization {rule} follows it"
                caveat += ", with the largest of its experts' scales" * RULES[rule].has_given_scale
            caveats.append(caveat)
        return caveats

    @property
    def input_rule(self) -> str:
        """How the checkpoint says that the experts' inputs are quantized."""
        return declared_rule(self.quantization, find_format(self._fields["weight_format"]), self.projections["down"])

    def static_input_rules(self) -> tuple[InputQuantization, InputQuantization]:
        """Where `input_rule` takes a scale: that rule for x and for the hidden values, with the checkpoint's scales."""
        of_x = largest_scale(each for role, each in self.projections.items() if role != "down")
        of_hidden = largest_scale([self.projections["down"]])
        return InputQuantization.named(self.input_rule, of_x), InputQuantization.named(self.input_rule, of_hidden)

    def case(self, tokens: int, prompt: str | None = None, **changes: Any) -> Case:
        """A case with this layer's sizes and weights."""
        source = Source(self.config.model, self.config.layer, prompt)
        return Case(tokens=tokens, source=source, **self._fields | changes)

    def read(self, experts: Sequence[int], dtype: torch.dtype, device: torch.device) -> dict[str, Projection]:
        """Gate, up and down of those experts. Plain weights and biases are cast to `dtype`."""

        def place(q: Projection, name: str, tensor: Tensor) -> Tensor:
            is_cast = name == "bias" or (name == "weight" and q.scales is None)
            return tensor[: len(experts)].to(device, dtype if is_cast else tensor.dtype).contiguous()

        return {
            name: _changed(q, functools.partial(place, q))
            for role in ("gate_up", "gate", "up", "down")
            if role in self.projections
            for name, q in self._read(role, experts or (0,)).items()
        }

    @functools.cached_property
    def _fields(self) -> dict[str, Any]:
        """The fields of a case that the checkpoint sets. The first expert stands for all."""
        first = {name: q for role in self.projections for name, q in self._read(role, (0,)).items()}
        _, H, I = first["down"].shape
        for name, q in first.items():
            if name != "down" and q.shape[1:] != (I, H):
                raise InputError(f"in {self.block.prefix[:-1]}, {name} is {list(q.shape[1:])} and down is {[H, I]}")
        return {
            "hidden": H,
            "intermediate": I,
            "experts": self.projections["down"].experts,
            "top_k": self.config.top_k,
            "activation": self.activation.name,
            "activation_parameters": self.activation.case_parameters,
            "weight_on_input": weight_on_input(self.config),
            "weight_format": self._common("format", {name: q.storage.name for name, q in first.items()}),
            "bias": self._common("having a bias", {name: q.bias is not None for name, q in first.items()}),
            **self._integer_fields(first),
        }

    def _integer_fields(self, first: dict[str, Projection]) -> dict[str, Any]:
        if first["down"].storage.name not in ("int4", "int8"):
            return {}
        groups = {name: q.scales.shape[2] for name, q in first.items() if q.scales is not None}
        sizes = {name: first[name].shape[2] // count for name, count in groups.items()}
        return {
            "group_size": -1 if set(groups.values()) == {1} else self._common("group size", sizes),
            "zero_points": self._common("having zero points", {name: q.zeros is not None for name, q in first.items()}),
        }

    def _common(self, what: str, values: dict[str, Any]) -> Any:
        if len(set(values.values())) > 1:
            listed = ", ".join(f"{name} {value}" for name, value in sorted(values.items()))
            raise InputError(f"the projections of {self.block.prefix[:-1]} differ in {what}: {listed}")
        return values["down"]

    def _read(self, role: str, experts: Sequence[int]) -> dict[str, Projection]:
        stored = self.projections[role]
        tensors = stored.read(experts)
        try:
            q = to_projection(tensors, self.quantization)
            if role != "gate_up":
                return {role: q}
            return _split(q, self.config.family is not None and self.config.family.interleaved == stored.module)
        except InputError as error:
            raise InputError(f"cannot use {stored.label}: {error}") from None


def _split(q: Projection, interleaved: bool) -> dict[str, Projection]:
    out = q.shape[1]
    if out % 2:
        raise InputError(f"its {out} rows cannot be gate and up")
    if "block" in q.storage.name and (interleaved or out // 2 % FP8_BLOCK):
        raise InputError("a block of scales covers both gate and up")

    def half(index: int, _: str, tensor: Tensor) -> Tensor:
        is_shared = tensor.ndim == 1 or tensor.shape[1] == 1
        return tensor if is_shared else split_gate_up(tensor, interleaved)[index]

    return {name: _changed(q, functools.partial(half, index)) for index, name in enumerate(("gate", "up"))}


def _changed(q: Projection, change: Callable[[str, Tensor], Tensor]) -> Projection:
    tensors: dict[str, Any] = {name: change(name, each) for name in _TENSORS if (each := getattr(q, name)) is not None}
    return replace(q, **tensors)


def _listed(layers: list[int]) -> str:
    is_run = len(layers) > 2 and layers[-1] - layers[0] == len(layers) - 1
    return f"{layers[0]} to {layers[-1]}" if is_run else ", ".join(map(str, layers))
