"""The experts modules of transformers under PEFT's adapters, with any implementation behind its experts interface."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import optimized
from moecheck.core.errors import import_extra
from moecheck.core.layouts import joined, joined_projection
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.core.problem import Problem
from moecheck.core.supports import Supports
from moecheck.core.target import PreparedTarget

_transformers, _peft = import_extra("transformers", "models"), import_extra("peft", "models")
_gpt_oss = import_extra("transformers.models.gpt_oss.modeling_gpt_oss", "models")
_mixtral = import_extra("transformers.models.mixtral.modeling_mixtral", "models")

Patch = Callable[[torch.nn.Module], object]  # changes a model after PEFT has wrapped it


class Layer:
    """gpt-oss's experts for its activation, and Mixtral's for the others.

    PEFT takes one adapter at a time on fused experts, so each slot has a module of its own over the same weights.
    """

    def __init__(self, implementation: str, p: Problem, patch: Patch | None = None) -> None:
        self._patch = patch
        self._implementation, self._is_gpt_oss = implementation, p.activation.name == "swiglu_oai"
        self._weights = {}
        for name, q in (("gate_up_proj", joined_projection(p, self._is_gpt_oss)), ("down_proj", p.down)):
            self._weights[name] = q.weight.mT.contiguous() if self._is_gpt_oss else q.weight
            if self._is_gpt_oss:
                self._weights[f"{name}_bias"] = q.weight.new_zeros(q.shape[:2]) if q.bias is None else q.bias
        self.set_adapters(p)

    def set_adapters(self, p: Problem) -> None:
        self._module = functools.cache(functools.partial(self._new_module, p))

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

    def bound(self, p: Problem) -> tuple[Tensor, Callable[[], Tensor], Callable[[Tensor], Tensor]]:
        """For timing. With one adapter on every token, a model calls the module and nothing else."""
        if p.expert_map is not None or not p.slots or p.token_slot.any() or not p.slot_enabled[0]:
            return p.x, lambda: self(p), lambda output: output
        experts, ids = self._module(0).get_submodule("experts"), p.topk_ids.long()
        return p.x, lambda: experts(p.x, ids, p.topk_weights), lambda output: output

    def own_parameters(self) -> dict[Tensor, Tensor]:
        """For timing. Makes the first slot's factors leaves, as in a trainer, and gives what each was made from."""
        made_from = {}
        for wrapper in _wrappers(self._module(0)):
            for linear in (wrapper.lora_A["default"], wrapper.lora_B["default"]):
                leaf = linear.weight.detach().requires_grad_()
                made_from[leaf] = linear.weight
                _set_tensor(linear, "weight", leaf)
        return made_from

    def _new_module(self, p: Problem, slot: int) -> torch.nn.Module:
        sizes = {"hidden_size": p.hidden, "intermediate_size": p.intermediate, "num_local_experts": p.local_experts}
        if self._is_gpt_oss:
            kind, config = _gpt_oss.GptOssExperts, _transformers.GptOssConfig(**sizes, head_dim=64)
        else:
            kind, config = _mixtral.MixtralExperts, _transformers.MixtralConfig(**sizes, hidden_act=p.activation.name)
        config._experts_implementation = self._implementation
        with torch.device("meta"):
            experts = kind(config)
        # PEFT rewrites a parameter at each call, which must not count as a change of what another slot has saved.
        experts.load_state_dict({name: weight.data for name, weight in self._weights.items()}, assign=True)
        experts.requires_grad_(False)
        for name in (name for name, weight in self._weights.items() if weight.requires_grad):
            _set_tensor(experts, name, self._weights[name])
        experts.alpha, experts.limit = p.activation.alpha, p.activation.limit
        experts._is_expert_parallel = p.expert_map is not None
        holder = torch.nn.ModuleDict({"experts": experts})
        if slot >= 0:
            self._adapt(holder, p, slot)
        if self._patch:
            self._patch(holder)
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
        for wrapper in _wrappers(holder):
            a, b = factors[str(wrapper.parameter_name)]
            if _adds_transposed(wrapper, a) != self._is_gpt_oss:  # gpt-oss keeps its weights as [E, inputs, outputs]
                a, b = b.mT, a.mT
            _set_factors(wrapper, a, b)


def _wrappers(holder: torch.nn.Module) -> list[Any]:
    """PEFT's, one for each parameter that has an adapter."""
    return [each for each in holder.modules() if hasattr(each, "parameter_name")]


def _set_factors(wrapper: Any, a: Tensor, b: Tensor) -> None:
    """From [E, R, inputs] and [E, outputs, R]. PEFT's A is blocked by expert, and its B interleaved."""
    _set_tensor(wrapper.lora_A["default"], "weight", a.flatten(0, 1))
    _set_tensor(wrapper.lora_B["default"], "weight", b.permute(1, 2, 0).flatten(1).contiguous())


def _set_tensor(module: torch.nn.Module, name: str, tensor: Tensor) -> None:
    """In place of a parameter, which would keep its gradient from reaching the problem's tensors."""
    delattr(module, name)
    setattr(module, name, tensor)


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
        "PEFT freezes the base weights": {"slots": {"min": 1}, "base_gradients": True},
    },
)
# PEFT adds B·A to the weight, so nothing is shrunk or expanded.
_ROUNDS = set(USUAL_PLACES) - {"shrink", "expand", "routing_weight"} | {"merged_weight"}
_MERGING = Precision(_ROUNDS, backward={"routing_weight"})
_NOTES = (f"transformers {_transformers.__version__} with PEFT {_peft.__version__}",)


def experts_target(
    implementation: str, patch: Patch | None = None, precision: Precision = _MERGING, **limits: Any
) -> PreparedTarget:
    """What transformers runs under that `experts_implementation`. `limits` are fields of `Supports`."""
    excludes = {**_SUPPORTS.excludes, **limits.pop("excludes", {})}
    return PreparedTarget(
        functools.partial(Layer, implementation, patch=patch),
        replace(_SUPPORTS, **limits, excludes=excludes),
        precision,
        notes=_NOTES,
        source=_transformers.__file__,
    )


EAGER = experts_target("eager")
# torch's grouped_mm wants rows of 16 bytes, and on a GPU fewer than 1,024 groups.
GROUPED = experts_target(
    "grouped_mm",
    precision=Precision(_ROUNDS - {"partial_sum"}, backward={*_MERGING.backward, "partial_sum"}),
    hidden_multiple=8,
    intermediate_multiple=8,
    max_experts=1023,
)
OPTIMIZED = replace(
    experts_target(
        "eager",
        optimized.patch_experts,
        optimized.PRECISION,
        expert_map=False,
        excludes={"the backward pass is for a frozen base": {"base_gradients": True}},
    ),
    deterministic=True,
    source=None,
)
