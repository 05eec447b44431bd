"""A saved call as a case, so that a target's limits, its worker and its run's files treat it like any other."""

from pathlib import Path

import torch

from moecheck.core.case import Case
from moecheck.core.dtypes import dtype_name
from moecheck.core.errors import InputError
from moecheck.core.formats.base import USUAL_GROUP, WHOLE_ROW
from moecheck.core.input_quantization import UNQUANTIZED
from moecheck.core.problem import Problem, Projection


def saved_case(p: Problem, path: Path) -> Case:
    """`p` is the problem in that file."""
    kinds = {(q.format, q.zeros is not None, _rule_name(q)) for q in p.projections.values()}
    if len(kinds) > 1 or not _rule_name(p.up):
        raise InputError(
            f"no target can declare the call in {path}: its projections differ in format, or its input quantization "
            "has no name. Problem.load and moecheck.judge take it"
        )
    ids = p.topk_ids.sort(1).values
    return Case(
        tokens=p.tokens,
        hidden=p.hidden,
        intermediate=p.intermediate,
        experts=p.experts,
        top_k=p.top_k,
        dtype=dtype_name(p.x.dtype),
        weight_format=p.up.storage.name,
        group_size=_group_size(p.up, p.down),
        zero_points=p.up.zeros is not None,
        input_quantization=_rule_name(p.up),
        fp8_activations=p.fp8_activations,
        activation=p.activation.name,
        activation_parameters=p.activation.case_parameters,
        bias=any(q.bias is not None for q in p.projections.values()),
        ranks=(p.rank,) * p.slots if p.rank else (),
        local_experts=None if p.expert_map is None else tuple(torch.where(p.expert_map >= 0)[0].tolist()),
        indices="int64" if p.topk_ids.dtype == torch.int64 else "int32",
        negative_ids=bool((ids < 0).any()),
        repeated_ids=bool(((ids.diff(dim=1) == 0) & (ids[:, 1:] >= 0)).any()),
        padded_tokens=p.padding is not None,
        weight_on_input=p.weight_on_input,
        shared_intermediate=p.shared.up.shape[1] if p.shared else 0,
        shared_a=p.shared_a,
        shared_factors=p.shared_factors,
        saved_call=str(path),
    )


def saved_problem(case: Case, path: Path) -> Problem:
    p = Problem.load(path)
    if saved_case(p, path) != case:
        raise InputError(f"{path} holds another call than the case describes: replay the file itself")
    return p


def _rule_name(q: Projection) -> str:
    return q.input_quantization.name if q.input_quantization else UNQUANTIZED


def _group_size(up: Projection, down: Projection) -> int:
    if not up.storage.has_groups or up.scales is None or down.scales is None:
        return USUAL_GROUP
    return WHOLE_ROW if up.scales.shape[2] == down.scales.shape[2] == 1 else up.shape[2] // up.scales.shape[2]
