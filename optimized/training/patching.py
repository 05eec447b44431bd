"""Putting the trainable layer into a transformers model under PEFT. The modules and their parameters stay."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.formulas import GATED_ACTIVATIONS, UNGATED_ACTIVATIONS
from moecheck.core.layouts import joined
from moecheck.core.problem import Problem, Projection
from moecheck.optimized.training.layer import TrainableLayer
from moecheck.optimized.training.relayout import contiguous_copy

_PARAMETERS = {"alpha": ("alpha", "swiglu_alpha"), "limit": ("limit", "swiglu_limit")}  # as modules name them


def patch_experts(model: torch.nn.Module) -> list[str]:
    """Call it after PEFT has wrapped the model. It returns the names of the experts modules, which now run our layer.

    If any of them cannot, it raises `Unsupported` and changes none.
    """
    outermost: dict[Any, tuple[str, Any]] = {}
    for name, module in model.named_modules():
        if hasattr(experts := _wrappers_and_base(module)[1], "is_transposed") and hasattr(experts, "down_proj"):
            outermost.setdefault(experts, (name, module))
    if not outermost:
        raise InputError(f"{type(model).__name__} has no modules behind transformers' experts interface")
    activations = {experts: _checked_activation(name, module) for experts, (name, module) in outermost.items()}
    for experts, (_, module) in outermost.items():
        for name in _weight_names(experts) if experts.is_transposed else ():
            weight = getattr(experts, name)
            weight.data = weight.data.mT.contiguous().mT  # the same values, in the order that the kernels read
        module.forward = functools.partial(_forward, module, activations[experts])
    return [name for name, _ in outermost.values()]


def _wrappers_and_base(module: Any) -> tuple[dict[str, Any], Any]:
    """PEFT nests one wrapper for each parameter that has adapters."""
    wrappers = {}
    while hasattr(module, "parameter_name"):
        wrappers[module.parameter_name], module = module, module.base_layer
    return wrappers, module


def _weight_names(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _checked_activation(name: str, module: Any) -> Activation:
    wrappers, experts = _wrappers_and_base(module)
    inner = [each for each in (*wrappers.values(), experts) if each is not module]
    weights = [getattr(experts, each) for each in _weight_names(experts)]
    known = {*_weight_names(experts), *(f"{each}_bias" for each in _weight_names(experts))}
    obstacles = {
        "has an adapter on another parameter than its weights": wrappers.keys() - set(_weight_names(experts)),
        "is among PEFT's modules_to_save": hasattr(experts, "modules_to_save"),
        "has quantized weights, or tensors beside weights and biases": experts.state_dict().keys() - known
        or any(each.dtype not in TORCH_DTYPES.values() or type(each.data) is not Tensor for each in weights),
        "has base weights that train; freeze them, as PEFT does": any(p.requires_grad for p in experts.parameters()),
        "has hooks, as of offloading or sharding, that would be passed by": hasattr(module, "_hf_hook")
        or any(hasattr(each, "_hf_hook") or each._forward_pre_hooks or each._forward_hooks for each in inner),
        "has a norm after each expert": getattr(experts, "has_post_expert_norm", False),
        "is expert-parallel": getattr(experts, "_is_expert_parallel", False),
    }
    for obstacle in (obstacle for obstacle, is_there in obstacles.items() if is_there):
        raise Unsupported(f"{name} {obstacle}")
    # The activation is told by what the module computes, on both sides of any clamp.
    values = torch.linspace(-6, 6, 97, dtype=torch.float64).sinh()
    gate, up = torch.meshgrid(values, values, indexing="ij")
    theirs = (
        experts._apply_gate(joined(gate, up, 1, not experts.is_concatenated))
        if experts.has_gate
        else experts.act_fn(up)
    )
    for f in _candidates(experts):
        if torch.allclose(f(gate if f.gated else None, up), theirs.double(), rtol=1e-6, atol=1e-7):
            return f
    raise Unsupported(f"{name} has an activation that the kernels lack")


def _candidates(experts: Any) -> Iterator[Activation]:
    given = {
        name: getattr(experts, key, None) for name, keys in _PARAMETERS.items() for key in keys if hasattr(experts, key)
    }
    for f in map(Activation, GATED_ACTIVATIONS if experts.has_gate else UNGATED_ACTIVATIONS):
        yield replace(f, **{name: value for name, value in given.items() if name in f.parameters and value})


def _forward(module: Any, f: Activation, hidden_states: Tensor, *args: Tensor, **kwargs: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():  # not as a decorator, which would import the compiler for every user
        return torch.compiler.disable(_forward)(module, f, hidden_states, *args, **kwargs)
    if len(routing := [*args, *kwargs.values()]) != 2:
        raise Unsupported("the experts take only x, top-k ids and top-k weights; PEFT mixes no adapters on them")
    topk_ids, topk_weights = (each.flatten(0, -2) for each in sorted(routing, key=torch.is_floating_point))
    wrappers, experts = _wrappers_and_base(module)
    if torch.nn.utils.parametrize.is_parametrized(experts):
        raise Unsupported("PEFT has wrapped these experts since they were patched: call patch_experts again")
    if experts is not module and (experts._forward_pre_hooks or experts._forward_hooks):
        raise Unsupported("these experts have got hooks since `patch_experts`, which its layer would pass by")
    first, second = (_projections(experts, name, wrappers.get(name)) for name in _weight_names(experts))
    gate, up, down = first[0] if experts.has_gate else None, first[-1], second[0]
    x = hidden_states.flatten(0, -2).to(down.weight.dtype)
    slots, enabled = x.new_zeros(len(x), dtype=torch.int32), x.new_ones(1, dtype=torch.bool)
    p = Problem(x, topk_ids, topk_weights, gate, up, down, f, slots, enabled)
    return TrainableLayer(p)(p).view_as(hidden_states).to(hidden_states.dtype)


def _projections(experts: Any, name: str, wrapper: Any) -> list[Projection]:
    """Gate and up, or one projection, with the active adapters side by side in one slot."""
    count = 2 if name == "gate_up_proj" else 1

    def by_side(tensor: Tensor) -> Tensor:
        """[E, outputs, …] as [sides, E, outputs of a side, …]."""
        if experts.is_concatenated:
            return tensor.unflatten(1, (count, -1)).transpose(0, 1)
        return tensor.unflatten(1, (-1, count)).movedim(2, 0)

    weight = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
    biases = by_side(getattr(experts, f"{name}_bias")).unbind() if experts.has_bias else (None,) * count
    a_factors, b_factors = [], []
    for adapter in _active_adapters(wrapper):
        a, b = _factors(wrapper, adapter, len(weight), experts.is_transposed)
        a_factors.append(contiguous_copy(a[None], 1, weight.dtype))
        b_factors.append(contiguous_copy(by_side(b), wrapper.scaling[adapter], weight.dtype))
    lora_a = _side_by_side(a_factors, 2) if a_factors else None
    lora_bs = _side_by_side(b_factors, 3).split(1) if b_factors else (None,) * count
    sides = zip(by_side(weight).unbind(), biases, lora_bs, strict=True)
    return [Projection(each, bias=bias, lora_a=lora_a, lora_b=lora_b) for each, bias, lora_b in sides]


def _active_adapters(wrapper: Any) -> list[str]:
    if wrapper is None:
        return []
    if wrapper.disable_adapters and wrapper.merged:
        wrapper.unmerge()
    active = [] if wrapper.disable_adapters or wrapper.merged else wrapper.active_adapters
    return [each for each in active if each in wrapper.lora_A]


def _factors(wrapper: Any, adapter: str, E: int, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """Views of A [E, R, inputs] and B [E, outputs, R]. PEFT's A is blocked by expert, and its B interleaved."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (E, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, E)).permute(2, 0, 1)
    # PEFT adds B·A to the stored weight, or else its transpose.
    adds_product = getattr(wrapper, "_did_swap_in_out_features", False) or E == 1
    return (a, b) if adds_product != is_transposed else (b.mT, a.mT)


def _side_by_side(factors: list[Tensor], dim: int) -> Tensor:
    return factors[0] if len(factors) == 1 else torch.cat(factors, dim)
