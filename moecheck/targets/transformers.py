"""The experts modules of transformers, eager and grouped, under PEFT's adapters."""

import functools
import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.errors import import_extra
from moecheck.core.layouts import joined, joined_projection
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget

_transformers, _peft = import_extra("transformers", "models"), import_extra("peft", "models")
_gpt_oss = import_extra("transformers.models.gpt_oss.modeling_gpt_oss", "models")
_mixtral = import_extra("transformers.models.mixtral.modeling_mixtral", "models")


class Layer:
    """gpt-oss's experts for its activation, and Mixtral's for the others.

    PEFT takes one adapter at a time on fused experts, so each slot has a module of its own over the same weights.
    """

    def __init__(self, implementation: str, p: Problem) -> None:
        self._implementation, self._is_gpt_oss = implementation, p.activation.name == "swiglu_oai"
        self._weights = {}
        for name, q in (("gate_up_proj", joined_projection(p, self._is_gpt_oss)), ("down_proj", p.down)):
            self._weights[name] = q.weight.mT.contiguous() if self._is_gpt_oss else q.weight
            if self._is_gpt_oss:
                self._weights[f"{name}_bias"] = q.weight.new_zeros(q.shape[:2]) if q.bias is None else q.bias
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        self._module = functools.cache(functools.partial(self._new_module, p))

    @torch.no_grad()
    def __call__(self, p: Problem) -> Tensor:
        ids, weights = p.topk_ids.long(), p.topk_weights
        if p.expert_map is not None:  # as its expert-parallel router leaves them
            ids = p.expert_map[ids].long()
            ids, weights = ids.masked_fill(ids < 0, p.local_experts), weights.masked_fill(ids < 0, 0)
        out = torch.empty_like(p.x)
        for slot in p.token_slot.unique().tolist():
            mine = p.token_slot == slot
            module = self._module(slot if slot >= 0 and p.slot_enabled[slot] else -1)
            out[mine] = module.get_submodule("experts")(p.x[mine], ids[mine], weights[mine])
        return out

    def _new_module(self, p: Problem, slot: int) -> torch.nn.Module:
        sizes = {"hidden_size": p.hidden, "intermediate_size": p.intermediate, "num_local_experts": p.local_experts}
        if self._is_gpt_oss:
            kind, config = _gpt_oss.GptOssExperts, _transformers.GptOssConfig(**sizes, head_dim=64)
        else:
            kind, config = _mixtral.MixtralExperts, _transformers.MixtralConfig(**sizes, hidden_act=p.activation.name)
        config._experts_implementation = self._implementation
        with torch.device("meta"):
            experts = kind(config)
        experts.load_state_dict(self._weights, assign=True)
        experts.alpha, experts.limit = p.activation.alpha, p.activation.limit
        experts._is_expert_parallel = p.expert_map is not None
        holder = torch.nn.ModuleDict({"experts": experts})
        if slot >= 0:
            self._adapt(holder, p, slot)
        return holder

    def _adapt(self, holder: torch.nn.Module, p: Problem, slot: int) -> None:
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = _peft.LoraConfig(r=p.rank, lora_alpha=p.rank, target_modules=[], target_parameters=names)
        with warnings.catch_warnings(action="ignore"):
            _peft.inject_adapter_in_model(config, holder)
        gate: Any = p.gate
        up: Any = p.up
        down: Any = p.down
        factors = {
            "gate_up_proj": (up.lora_a[slot], joined(gate.lora_b[slot], up.lora_b[slot], 1, self._is_gpt_oss)),
            "down_proj": (down.lora_a[slot], down.lora_b[slot]),
        }
        for wrapper in (each for each in holder.modules() if hasattr(each, "parameter_name")):
            a, b = factors[str(wrapper.parameter_name)]
            if _adds_transposed(wrapper, a) != self._is_gpt_oss:  # gpt-oss keeps its weights as [E, inputs, outputs]
                a, b = b.mT, a.mT
            _set_factors(wrapper, a, b)


def _set_factors(wrapper: Any, a: Tensor, b: Tensor) -> None:
    """From [E, R, inputs] and [E, outputs, R]. PEFT's A is blocked by expert, and its B interleaved."""
    wrapper.get_parameter("lora_A.default.weight").data = a.flatten(0, 1)
    wrapper.get_parameter("lora_B.default.weight").data = b.permute(1, 2, 0).flatten(1)


def _adds_transposed(wrapper: Any, a: Tensor) -> bool:
    """Whether PEFT adds (B·A)ᵀ to the weight, or B·A. That depends on its version, and on whether E is 1.

    It is asked with 2 inputs and 3 outputs, since a square weight would take either without complaint.
    """
    E, R, _ = a.shape
    _set_factors(wrapper, a.new_zeros(E, R, 2), a.new_zeros(E, 3, R))
    return wrapper.get_delta_weight("default").shape[-2:] == (2, 3)


_SUPPORTS = Supports(
    weight_formats=("plain",),
    shared_a=True,
    excludes={
        "PEFT gives fused gate and up one A": {"slots": {"min": 1}, "shared_a": False},
        "only gpt-oss's experts have biases": {"bias": True, "activation": ("silu", "gelu")},
        "transformers gives every rank an expert": {"empty_rank": True},
    },
)
# PEFT adds B·A to the weight, so nothing is shrunk or expanded.
_ROUNDS = set(USUAL_PLACES) - {"shrink", "expand", "routing_weight"} | {"merged_weight"}
_NOTES = (f"transformers {_transformers.__version__} with PEFT {_peft.__version__}",)

EAGER = PreparedTarget(
    functools.partial(Layer, "eager"), _SUPPORTS, Precision(_ROUNDS), notes=_NOTES, source=_transformers.__file__
)
GROUPED = PreparedTarget(
    functools.partial(Layer, "grouped_mm"),
    replace(_SUPPORTS, hidden_multiple=8, intermediate_multiple=8),  # torch's grouped_mm wants rows of 16 bytes
    Precision(_ROUNDS - {"partial_sum"}),
    notes=_NOTES,
    source=_transformers.__file__,
)
