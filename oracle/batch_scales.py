"""Turning a dynamic scale for the whole batch into a known one."""

from dataclasses import replace

import torch
from torch import Tensor

from moecheck.core.chunks import BUDGET_ELEMENTS, CHUNK_TOKENS
from moecheck.core.errors import InputError
from moecheck.core.problem import Problem
from moecheck.oracle.budget import Variance
from moecheck.oracle.codes import BatchScale
from moecheck.oracle.formula import stages
from moecheck.oracle.rounding import Contract
from moecheck.oracle.subject import Subject


def problem_with_known_scales(p: Problem, contract: Contract) -> Problem:
    if not p.has_batch_scales:
        return p
    s = with_known_scales(Subject.of(p), contract)
    shared = p.shared.with_projections(s.shared.projection_named) if p.shared and s.shared else None
    return replace(p.with_projections(s.projection_named), shared=shared)


def with_known_scales(s: Subject, contract: Contract) -> Subject:
    """The projections come in order, since the hidden values depend on the scale of x."""
    for name, q in s.projections.items():
        if (rule := q.input_quantization) and rule.scaling == "tensor":
            is_hidden = name == "down" and s.activation is not None
            amax, doubt, is_bound = _of_hidden(s, contract) if is_hidden else _of_rows(s, contract)
            known = BatchScale(
                codes=rule.codes,
                scaling="static",
                scale=max(float(amax.float() / rule.grid.largest), torch.finfo(torch.float32).tiny),
                truncates=rule.truncates,
                doubt=doubt,
                is_bound=is_bound or s.tokens > min(CHUNK_TOKENS),
            )
            s = replace(s, projections=s.projections | {name: replace(q, input_quantization=known)})
    return replace(s, shared=with_known_scales(s.shared, contract)) if s.shared else s


def _of_rows(s: Subject, contract: Contract) -> tuple[Tensor, float, bool]:
    """A kernel may take the amax over all rows, or over those that its experts get."""
    by_pair = s.x.abs().amax(-1).double().reshape(s.tokens, s.top_k if s.x.ndim == 3 else 1).expand(-1, s.top_k)
    if s.weighted == "input":
        by_pair = by_pair * s.topk_weights.abs()
    if not by_pair.isfinite().all():
        raise InputError("x holds NaN or infinity, which one scale for all would spread. Mark such tokens as padding")
    amax = _largest(by_pair)
    doubt = torch.finfo(contract.format_at("weighted")).eps / 2 if s.weighted == "input" else 0.0
    return amax, doubt, bool(_largest(by_pair[s.pairs]) < amax)


def _of_hidden(s: Subject, contract: Contract) -> tuple[Tensor, float, bool]:
    """A rank with fully sharded adapters is judged on all of I, and has the amax of its own slice."""
    # The rule takes the amax of values with no routing weight. What a tiny one would make them lose does not count.
    s = replace(s, topk_weights=torch.ones_like(s.topk_weights)) if s.weighted == "output" else s
    step, amax, above = s.tokens_within(BUDGET_ELEMENTS, 1), s.x.new_zeros(()).double(), s.x.new_zeros(()).double()
    for start in range(0, s.tokens, step):
        hidden, variance = stages(s.select(slice(start, start + step)), Variance(contract))["hidden"].unbind(1)
        amax = torch.maximum(amax, _largest(hidden.abs()))
        above = torch.maximum(above, _largest(hidden.abs() + 4 * variance.sqrt()))
    return amax, float((above - amax) / amax.clamp(min=1e-300) / 4), contract.shrink_parts > 1


def _largest(sizes: Tensor) -> Tensor:
    return sizes.amax() if sizes.numel() else sizes.new_zeros(())
