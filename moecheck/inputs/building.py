"""From any case to its problem, whether its weights are generated or come from a checkpoint."""

import functools

import torch

from moecheck.core.case import STAGES, Case
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem
from moecheck.inputs.adapters import StoredAdapter, with_stored_adapters
from moecheck.inputs.capture import capture
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts
from moecheck.inputs.generate import Adapt, assemble, generate, inputs

_FROM_THE_CHECKPOINT = ("hidden", "intermediate", "experts", "top_k", "weight_format", "activation", "bias")


def build(case: Case, device: torch.device | str = "cpu") -> Problem:
    """The tensors of `case` on `device`."""
    if case.stage in STAGES:
        raise InputError(f"this case is for the {case.stage} stage; moecheck.build makes a whole layer")
    adapt = _adapters_of(case) if case.adapters else None
    if case.source is None:
        return generate(case, device, adapt)
    device, dtype, source = torch.device(device), TORCH_DTYPES[case.dtype], case.source
    stored = StoredExperts.find(Checkpoint(source.model), source.layer)
    actual = stored.case(case.tokens)
    for name in _FROM_THE_CHECKPOINT:
        if getattr(case, name) != getattr(actual, name):
            raise InputError(f"{name} is {getattr(actual, name)} in {source.model}, not {getattr(case, name)}")

    if source.prompt is None:
        tokens = inputs(case, device)
    else:
        x, ids, weights = capture(source.model, source.layer, source.prompt)
        if len(x) < case.tokens:
            raise InputError(f"the prompt has {len(x)} tokens, fewer than the {case.tokens} asked for")
        x, ids, weights = (tensor[: case.tokens].to(device, copy=True) for tensor in (x.to(dtype), ids, weights))
        tokens = x, ids, weights
    return assemble(case, stored.read(case.owned_experts, dtype, device), stored.activation, tokens, adapt)


def _adapters_of(case: Case) -> Adapt:
    stored = [StoredAdapter(file, case) for file in case.adapters]
    if (ranks := tuple(each.rank for each in stored)) != case.ranks:
        raise InputError(f"ranks is {list(ranks)} in the adapters' files, not {list(case.ranks)}")
    if case.shared_a and not all(each.shares_a for each in stored):
        raise InputError("shared_a is set, but an adapter's file has one A for gate and another for up")
    return functools.partial(with_stored_adapters, stored, case.owned_experts, TORCH_DTYPES[case.dtype])
