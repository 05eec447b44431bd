"""One layer's experts, from any of the layouts in which checkpoints store them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.case import Case
from moecheck.core.case_parts import Source
from moecheck.core.dtypes import FP8
from moecheck.core.errors import InputError
from moecheck.core.formats.fp8 import FP8_BLOCK
from moecheck.core.formats.mxfp4 import MXFP4_BLOCK
from moecheck.core.layouts import split_gate_up
from moecheck.core.problem import Projection
from moecheck.inputs.checkpoint import Checkpoint

_EXPERT_TENSOR = re.compile(r"(.*\blayers\.(\d+)\.\w+\.)((?:experts|input_linear|output_linear)\..*)")
# The names of the gate_up and down tensors that hold all experts; of gate, up and down where each has its own.
_FUSED = (
    ("experts.gate_up_proj_blocks", "experts.down_proj_blocks"),
    ("experts.gate_up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
)
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_FP8_SCALES = "_scale_inv"  # despite the name, what a weight is multiplied by
_WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Families whose experts are known to be this layer's formula. Others may look alike and compute something else.
_FAMILIES = ("deepseek_v3", "gpt_oss", "granitemoe", "kimi_k2", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")


def moe_layers(checkpoint: Checkpoint) -> list[int]:
    layers = sorted({int(found[2]) for name in checkpoint.files if (found := _EXPERT_TENSOR.fullmatch(name))})
    if not layers:
        raise InputError(f"{checkpoint.model} has no expert tensors: it is not a Mixture-of-Experts model")
    return layers


@dataclass(frozen=True)
class StoredExperts:
    checkpoint: Checkpoint
    layer: int
    prefix: str  # of the MoE block, such as "model.layers.3.mlp."
    names: frozenset[str]  # of its expert tensors, without the prefix

    @classmethod
    def find(cls, checkpoint: Checkpoint, layer: int) -> "StoredExperts":
        layers = moe_layers(checkpoint)
        if layer not in layers:
            raise InputError(
                f"layer {layer} has no experts; {checkpoint.model} has them in {layers[0]} to {layers[-1]}"
            )
        if (family := checkpoint.config.get("model_type")) not in _FAMILIES:
            raise InputError(f"model_type {family!r} is not one of {', '.join(_FAMILIES)}")
        matches = [found for name in checkpoint.files if (found := _EXPERT_TENSOR.fullmatch(name))]
        matches = [found for found in matches if int(found[2]) == layer]
        stored = cls(checkpoint, layer, matches[0][1], frozenset(found[3] for found in matches))
        if unread := sorted(stored.names - stored._readable()):
            raise InputError(
                f"cannot use {stored.prefix}{unread[0]}: experts must be 16- or 32-bit, MXFP4, or FP8 in blocks"
            )
        if stored._is_fp8:
            stored._check_fp8()
        return stored

    def describe(self) -> str:
        kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in self.names})
        return f"{len(self.names)} tensors under {self.prefix[:-1]} of {self.checkpoint.model}: {', '.join(kinds)}"

    @property
    def activation(self) -> Activation:
        config = self.checkpoint.config
        if self._is_gpt_oss:
            return Activation("swiglu_oai", self._setting("swiglu_alpha", 1.702), self._setting("swiglu_limit", 7.0))
        name = config.get("hidden_act", "silu")
        return Activation("gelu_tanh" if name in ("gelu_pytorch_tanh", "gelu_new") else name)

    def case(self, tokens: int, prompt: str | None = None, **changes: Any) -> Case:
        """A case with this layer's sizes and weights."""
        if fused := self._fused:
            E, rows, columns, *_ = self.checkpoint.shape(self.prefix + fused[1])
        else:
            E = 1 + max(int(name.split(".")[1]) for name in self.names)
            rows, columns = self.checkpoint.shape(f"{self.prefix}experts.0.{self._separate[2]}.weight")
        if self._is_mxfp4:
            columns *= MXFP4_BLOCK
        H, I = (columns, rows) if self._is_gpt_oss and not self._is_mxfp4 else (rows, columns)
        return Case(
            *(tokens, H, I, E, self._setting("num_experts_per_tok")),
            weight_format="mxfp4" if self._is_mxfp4 else "fp8-block" if self._is_fp8 else "plain",
            activation=self.activation.name,
            bias="experts.down_proj_bias" in self.names,
            source=Source(self.checkpoint.model, self.layer, prompt),
            **changes,
        )

    def read(self, experts: Sequence[int], dtype: torch.dtype, device: torch.device) -> dict[str, Projection]:
        """Gate, up and down of those experts. Plain weights and biases are cast to `dtype`."""

        def place(tensor: Tensor | None) -> Any:
            if tensor is None:
                return None
            if tensor.dtype not in (*_WEIGHT_DTYPES, torch.uint8, *[FP8] * self._is_fp8):
                raise InputError(f"the experts of {self.prefix} are {tensor.dtype}, which cannot be read")
            return tensor.to(device, dtype if tensor.dtype in _WEIGHT_DTYPES else tensor.dtype).contiguous()

        def projection(weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Projection:
            if self._is_fp8 and scales is not None:
                return Projection(place(weight), scales.to(device, torch.float32).contiguous(), place(bias))
            return Projection(place(weight), place(scales), place(bias))

        if not self._fused:
            return {
                name: projection(
                    self._stack(f"{stored}.weight", experts),
                    self._stack(f"{stored}.weight{_FP8_SCALES}", experts) if self._is_fp8 else None,
                    None,
                )
                for name, stored in zip(("gate", "up", "down"), self._separate, strict=True)
            }
        gate_up, down = (self._read_fused(name, experts) for name in self._fused)
        halves = [(None, None) if part is None else split_gate_up(part, self._is_gpt_oss) for part in gate_up]
        gate, up = zip(*halves, strict=True)
        return {"gate": projection(*gate), "up": projection(*up), "down": projection(*down)}

    def _read_fused(self, name: str, experts: Sequence[int]) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Weight [E, out, stored inputs], scales and bias."""
        stem = name.removesuffix("_blocks")
        weight = self.checkpoint.read(self.prefix + name, experts)
        bias = self.checkpoint.read(f"{self.prefix}{stem}_bias", experts) if f"{stem}_bias" in self.names else None
        if self._is_mxfp4:
            return weight.flatten(2), self.checkpoint.read(f"{self.prefix}{stem}_scales", experts), bias
        scales = self.checkpoint.read(self.prefix + name + _FP8_SCALES, experts) if self._is_fp8 else None
        return weight.mT if self._is_gpt_oss else weight, scales, bias

    def _check_fp8(self) -> None:
        settings = self.checkpoint.config.get("quantization_config")
        block = settings.get("weight_block_size") if isinstance(settings, dict) else None
        if block not in (None, [FP8_BLOCK, FP8_BLOCK]) or self._is_gpt_oss:
            raise InputError(f"FP8 experts must have blocks of {FP8_BLOCK}×{FP8_BLOCK}; got {block!r:.60}")
        if self._fused and self.case(0).intermediate % FP8_BLOCK:
            raise InputError(f"a block of scales in {self.prefix}{self._fused[0]} covers both gate and up")

    def _stack(self, name: str, experts: Sequence[int]) -> Tensor:
        weights = [self.checkpoint.read(f"{self.prefix}experts.{e}.{name}") for e in experts or (0,)]
        if len({weight.shape for weight in weights}) > 1:
            raise InputError(f"the experts of {self.prefix} differ in the shape of {name}")
        return torch.stack(weights)[: len(experts)]

    def _readable(self) -> set[str]:
        if fused := self._fused:
            stems = [name.removesuffix("_blocks") for name in fused]
            extras = ("_bias", "_scales") if self._is_mxfp4 else ("_bias", _FP8_SCALES)
            return {*fused, *(stem + extra for stem in stems for extra in extras)}
        pattern = rf"experts\.\d+\.({'|'.join(self._separate)})\.weight({_FP8_SCALES})?"
        return {name for name in self.names if re.fullmatch(pattern, name)}

    def _setting(self, name: str, default: float | None = None) -> Any:
        value = self.checkpoint.config.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise InputError(f"config.json of {self.checkpoint.model} needs a number for {name}; got {value!r:.60}")
        return value

    @property
    def _fused(self) -> tuple[str, str] | None:
        return next((names for names in _FUSED if names[0] in self.names), None)

    @property
    def _separate(self) -> tuple[str, str, str]:
        return _SEPARATE[f"experts.0.{_SEPARATE[1][0]}.weight" in self.names]

    @property
    def _is_mxfp4(self) -> bool:
        return self._fused == _FUSED[0]

    @property
    def _is_fp8(self) -> bool:
        return any(name.endswith(_FP8_SCALES) for name in self.names)

    @property
    def _is_gpt_oss(self) -> bool:
        return self.checkpoint.config["model_type"] == "gpt_oss"
