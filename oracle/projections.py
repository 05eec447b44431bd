"""Telling from an output alone whether an error entered before the down projection, and through gate or up."""

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle import budget
from moecheck.oracle.layer import expect
from moecheck.oracle.pairs import Pairs, adapter

_LEAST_MEAN_Z2 = 25  # of a token that is plainly wrong
_LEAST_TOKENS = 4


def wrong_projection(p: Problem, precision: Precision, output: Tensor, channels: int) -> str:
    """A sentence, or none. In `p` only a token's first expert counts, and only that many `channels` of its hidden.

    An error from before down is down's weight times something, and so lies among that weight's few columns.
    """
    expectation, pairs = expect(p, precision), Pairs.of(p)
    z = (output.double() - expectation.truth) / expectation.sigma
    wrong = z.isfinite().all(1) & (z.square().mean(1) > _LEAST_MEAN_Z2)
    chosen = torch.where((pairs.choice == 0) & wrong[pairs.token])[0]
    if p.hidden < 2 * channels or len(chosen) < _LEAST_TOKENS:
        return ""
    tokens = pairs.token[chosen]
    columns = torch.stack([_down(p, t)[:, :channels] / expectation.sigma[t, :, None] for t in tokens.tolist()])
    change = torch.linalg.pinv(columns) @ z[tokens, :, None]
    left = float((z[tokens] - (columns @ change)[:, :, 0]).square().sum() / z[tokens].square().sum())
    if left > 0.1:
        return "At least part of the error arises in the down projection or after it."
    if p.gate is None or left > 0.04:
        return ""

    stages = budget.stages(p, pairs, expectation.contract)
    gate, up = (stages[name][0][chosen, :channels] for name in ("gate", "up"))
    change = change[:, :, 0] / pairs.weight[chosen, None]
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


def _down(p: Problem, token: int) -> Tensor:
    """[H, I]: the weight that the token's first expert applies, with its adapter."""
    e = int(reference.local_ids(p.topk_ids, p.expert_map)[token, 0])
    slot = int(reference.token_slots(p.token_slot, p.slot_enabled)[token])
    weight, factors = reference.weight(p.down, e), adapter(p.down, slot, e, torch.float64)
    return weight if factors is None else weight + factors[1] @ factors[0]


def _vanishes_with(change: Tensor, factor: Tensor) -> bool:
    """Whether `change` is much smaller than elsewhere in the tenth of the elements where `factor` is least."""
    least = factor.abs() <= factor.abs().quantile(0.1)
    return bool(change[least].abs().median() < 0.25 * change.abs().median())
