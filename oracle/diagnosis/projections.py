"""Telling from an output alone whether an error entered before the down projection, and through gate or up."""

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.expectation import expect
from moecheck.oracle.formula import Arithmetic, stages
from moecheck.oracle.subject import Subject

_LEAST_MEAN_Z2 = 25  # of a token that is plainly wrong
_LEAST_TOKENS = 4


def wrong_projection(p: Problem, precision: Precision, output: Tensor, channels: int) -> str:
    """A sentence, or none. In `p` only a token's first expert counts, and only that many `channels` of its hidden.

    An error from before down is down's weight times something, and so lies among that weight's few columns.
    """
    expectation = expect(p, precision)
    s, (token, choice) = expectation.subject, expectation.subject.pairs
    z = (output.double() - expectation.truth) / expectation.sigma
    wrong = z.isfinite().all(1) & (z.square().mean(1) > _LEAST_MEAN_Z2)
    chosen = torch.where((choice == 0) & wrong[token])[0]
    if p.hidden < 2 * channels or len(chosen) < _LEAST_TOKENS:
        return ""
    tokens = token[chosen]
    columns = torch.stack([_down(s, t)[:, :channels] / expectation.sigma[t, :, None] for t in tokens.tolist()])
    change = torch.linalg.pinv(columns) @ z[tokens, :, None]
    left = float((z[tokens] - (columns @ change)[:, :, 0]).square().sum() / z[tokens].square().sum())
    if left > 0.1:
        return "At least part of the error arises in the down projection or after it."
    if p.gate is None or left > 0.04:
        return ""

    exact = stages(s, Arithmetic())
    gate, up = (exact[name][chosen, 0, :channels] for name in ("gate", "up"))
    change = change[:, :, 0] / p.topk_weights[tokens, :1]
    f, ones = p.activation, torch.ones_like(gate)
    # Up's error is multiplied by the gate's curve, and the gate's by up: each vanishes where its factor does.
    through_up = _vanishes_with(change, f(gate, ones) - f(gate, 0 * ones))
    through_gate = _vanishes_with(change, f(ones, up))
    if through_up and through_gate:  # the hidden values are scaled, which could happen on either side of down
        return ""
    if through_up or through_gate:
        place = "the up projection" if through_up else "the gate projection or its curve"
        return f"The error is already there in {place}."
    return "The error is already there before the down projection."


def _down(s: Subject, token: int) -> Tensor:
    """[H, I]: the weight that the token's first expert applies, with its adapter."""
    q, e, slot = s.projections["down"], int(s.local_ids[token, 0]), int(s.slots[token])
    if slot < 0 or q.lora_a is None or q.lora_b is None:
        return reference.weight(q, e)
    return reference.weight(q, e) + q.lora_b[slot, e].double() @ q.lora_a[slot, e].double()


def _vanishes_with(change: Tensor, factor: Tensor) -> bool:
    """Whether `change` is much smaller than elsewhere in the tenth of the elements where `factor` is least."""
    least = factor.abs() <= factor.abs().quantile(0.1)
    return bool(change[least].abs().median() < 0.25 * change.abs().median())
