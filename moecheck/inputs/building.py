"""From any case to its problem, whether its tensors are generated or come from files."""

import functools
from pathlib import Path

import torch

from moecheck.core.case import FROM_A_CHECKPOINT, STAGES, Case
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.input_quantization import RULES
from moecheck.core.problem import Problem
from moecheck.inputs.adapters import StoredAdapter, with_stored_adapters
from moecheck.inputs.capture import capture
from moecheck.inputs.checkpoint import Checkpoint
from moecheck.inputs.experts import StoredExperts
from moecheck.inputs.generate import Adapt, assemble, generate, inputs
from moecheck.inputs.saved import saved_problem


def build(case: Case, device: torch.device | str = "cpu") -> Problem:
    """The tensors of `case` on `device`."""
    if case.stage in STAGES:
        raise InputError(f"this case is for the {case.stage} stage; moecheck.build makes a whole layer")
    if case.saved_call is not None:
        return saved_problem(case, Path(case.saved_call)).to(device)
    if case.source is None:
        return generate(case, device, _adapters_of(case))
    device, dtype, source = torch.device(device), TORCH_DTYPES[case.dtype], case.source
    stored = StoredExperts.find(Checkpoint(source.model), source.layer)
    actual = stored.case(case.tokens)
    for name in FROM_A_CHECKPOINT:
        if getattr(case, name) != getattr(actual, name):
            raise InputError(f"{name} is {getattr(actual, name)} in {source.model}, not {getattr(case, name)}")
    if case.activation_parameters not in ((), actual.activation_parameters):
        raise InputError(f"the activation is {stored.activation} in {source.model}: leave activation_parameters out")

    if source.prompt is None:
        tokens = inputs(case, device)
    else:
        x, ids, weights = capture(source.model, source.layer, source.prompt)
        if len(x) < case.tokens:
            raise InputError(f"the prompt has {len(x)} tokens, fewer than the {case.tokens} asked for")
        x, ids, weights = (tensor[: case.tokens].to(device, copy=True) for tensor in (x.to(dtype), ids, weights))
        tokens = x, ids, weights
    base, adapt = stored.read(case.owned_experts, dtype, device), _adapters_of(case, stored.is_interleaved)
    p = assemble(case, base, stored.activation, tokens, adapt)
    rule = RULES.get(case.input_quantization)
    if rule and rule.has_given_scale and case.input_quantization == stored.input_rule:
        return p.with_input_quantization(*stored.static_input_rules())
    return p


def _adapters_of(case: Case, interleaved: bool | None = None) -> Adapt | None:
    if not case.adapters:
        return None
    stored = [StoredAdapter(file, case, interleaved) for file in case.adapters]
    if (ranks := tuple(each.rank for each in stored)) != case.ranks:
        raise InputError(f"ranks is {list(ranks)} in the adapters' files, not {list(case.ranks)}")
    if case.shared_a and not all(each.shares_a for each in stored):
        raise InputError("shared_a is set, but an adapter's file has one A for gate and another for up")
    return functools.partial(with_stored_adapters, stored, case.owned_experts, TORCH_DTYPES[case.dtype])
