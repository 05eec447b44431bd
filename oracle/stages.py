"""Verdicts on the stages that do arithmetic: project, lora, activate and combine."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.precision import Precision
from moecheck.core.problem import Projection
from moecheck.core.stages import ActivateProblem, CombineProblem, LoraProblem, ProjectProblem
from moecheck.oracle.expectation import expectation_of
from moecheck.oracle.rounding import Contract
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import Verdict, wrong_form

_LAST_PLACES = frozenset({"bias", "expand", "gate_up", "hidden", "down"})


def judge_projection(p: ProjectProblem, output: Any, precision: Precision | None = None) -> Verdict:
    subject = replace(_by_pair(p, p.slices), fp8_activations=p.fp8_activations)
    remote = reference.local_ids(p.topk_ids, p.expert_map) < 0
    return _judge(subject, reference.project_pairs(p), output, precision, remote)


def judge_lora(p: LoraProblem, output: Any, precision: Precision | None = None) -> Verdict:
    """To the oracle, the adapters belong to projections whose weights are zero."""
    slices = tuple(
        Projection(a.new_zeros(()).expand(*b.shape[1:3], a.shape[3]), lora_a=a, lora_b=b)
        for a, b in zip(p.lora_a, p.lora_b, strict=True)
    )
    slots = p.token_slot.repeat_interleave(p.topk_ids.shape[1])
    subject = replace(_by_pair(p, slices), token_slot=slots, slot_enabled=p.slot_enabled)
    return _judge(subject, reference.adapter_terms(p), output, precision)


def judge_activation(p: ActivateProblem, output: Any, precision: Precision | None = None) -> Verdict:
    x = p.up if p.gate is None else torch.cat([p.gate, p.up], 1)
    subject = _base_rows(x, x.new_zeros(len(x), 1, dtype=torch.int32), None, None, p.up.shape[1])
    truth = reference.activate(p.activation, p.gate, p.up)
    return _judge(replace(subject, activation=p.activation), truth, output, precision)


def judge_combination(p: CombineProblem, output: Any, precision: Precision | None = None) -> Verdict:
    subject = _base_rows(p.outputs, p.topk_ids, p.topk_weights, p.expert_map, p.outputs.shape[2])
    return _judge(subject, reference.combine_local(p), output, precision)


def _base_rows(x: Tensor, ids: Tensor, weights: Tensor | None, expert_map: Tensor | None, width: int) -> Subject:
    slots = torch.full((len(x),), -1, device=x.device)
    given = torch.ones_like(ids, dtype=torch.float32) if weights is None else weights
    return Subject(
        x, ids, given, slots, slots[:0].bool(), expert_map, width, weighted=None if weights is None else "output"
    )


def _by_pair(p: ProjectProblem | LoraProblem, slices: tuple[Projection, ...]) -> Subject:
    x = p.v.flatten(0, 1) if p.v.ndim == 3 else p.v.repeat_interleave(p.topk_ids.shape[1], 0)
    weights = None if p.topk_weights is None else p.topk_weights.reshape(-1, 1)
    subject = _base_rows(x, p.topk_ids.reshape(-1, 1), weights, p.expert_map, sum(q.shape[1] for q in slices))
    names = ("down",) if p.v.ndim == 3 else ("gate", "up")[-len(slices) :]
    return replace(subject, projections=dict(zip(names, slices, strict=True)), row="pair")


def _judge(
    subject: Subject, truth: Tensor, output: Any, precision: Precision | None, unjudged: Tensor | None = None
) -> Verdict:
    if (fault := wrong_form(output, subject.x.new_empty(()).expand(truth.shape))) is not None:
        return fault
    if unjudged is not None:
        output = output.masked_fill(unjudged[:, :, None], 0)
    with torch.inference_mode():
        expectation = expectation_of(subject, Contract(_own_places(subject, precision or Precision()), subject.x.dtype))
    return replace(expectation, truth=truth.flatten(0, -2)).judge(output.flatten(0, -2), all_witnesses=True)


def _own_places(subject: Subject, precision: Precision) -> Precision:
    """A value that goes to the output unchanged is rounded once, however many places it passes on the way."""
    if subject.weighted:
        return precision
    idle = {"routing_weight"}
    if precision.intermediates is None:
        idle |= _LAST_PLACES | ({"product"} if all(q.bias is None for q in subject.projections.values()) else set())
    return replace(precision, rounds=set(precision.rounds) - idle)
