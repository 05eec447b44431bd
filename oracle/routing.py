"""The check of a router: any choice that rounding could have made is accepted, and its weights are then judged."""

import math

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.router import Router
from moecheck.oracle.verdict import Verdict, name_indices

_U32 = 2.0**-24
# A float32 exponential or sigmoid: two units in the last place each for a GPU's fast exp2 and its fast
# division, one for the sum between them, and a unit is at most 2u.
_FUNCTION_ERROR = 10 * _U32


def judge_routing(
    router: Router,
    logits: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
) -> Verdict:
    """Judge a router's ids and weights. `dtype` is the coarsest that it rounds logits, scores or weights to.

    Rows with a NaN, a +∞ or too few finite logits have no right answer; they need only distinct, valid ids.
    """
    T, E = logits.shape
    router.check(E, bias is not None)
    if topk_ids.shape != (T, router.top_k) or topk_weights.shape != topk_ids.shape or topk_ids.is_floating_point():
        return Verdict("fail", f"integer ids and their weights must both be [{T}, {router.top_k}]", "shape")
    ids = topk_ids.long()
    invalid = ((ids < 0) | (ids >= E)).any(1) | (ids.sort(1).values.diff(dim=1) == 0).any(1)
    if invalid.any():
        return _fail(invalid, "have an expert twice, or one that does not exist", "ids")

    judged = (logits < math.inf).all(1) & (logits.isfinite().sum(1) >= router.top_k)
    if T and not judged.any():
        return Verdict("inconclusive", "no token has finite logits")
    logits = torch.where(judged[:, None], logits.double(), 0)
    u = torch.finfo(dtype).eps / 2
    finite = logits.nan_to_num(neginf=0)
    logit_slack = (finite.to(dtype).double() - finite).abs()
    # The exponent is rounded twice (less the row's largest, times log₂e), which is a relative error of the score.
    exponent = finite - logits.amax(1, keepdim=True) if router.score == "softmax" else finite
    score_error = logit_slack + 3 * _U32 * exponent.abs() + _FUNCTION_ERROR + u

    merit = reference.routing.merits(router, logits, bias)
    if router.score == "softmax":  # ranked by logit, so a relative error of the score is an absolute one here
        slack = score_error
    else:
        slack = score_error * logits.sigmoid() + 2 * u * merit.abs()
    if (wrong := judged & ~_could_be_chosen(router, merit - slack, merit + slack, ids)).any():
        return _fail(wrong, "were sent to experts that are not the best, even allowing for near-ties", "choice")

    want = reference.routing.weights(router, logits, ids)
    # A score's own error, the same again from the sum that divides it, that sum's additions, and the roundings
    # of the quotient, of the scale and of the product.
    share = logits.softmax(1) if router.score == "softmax" else torch.zeros_like(logits)
    own = score_error.gather(1, ids)
    of_sum = torch.maximum((share * score_error).sum(1, keepdim=True), own.amax(1, keepdim=True))
    relative = torch.expm1(own + of_sum + (E + router.top_k) * _U32 + 4 * u)
    floor = torch.finfo(torch.float32).tiny + torch.finfo(dtype).tiny * 2 * u * abs(router.scale)
    if (wrong := judged & ~((topk_weights.double() - want).abs() <= relative * want.abs() + floor).all(1)).any():
        return _fail(wrong, "have the right experts but wrong weights", "weights")
    return Verdict("pass")


def _could_be_chosen(router: Router, low: Tensor, high: Tensor, ids: Tensor) -> Tensor:
    """[T]: whether some merits between `low` and `high` give `ids`."""
    chosen = torch.zeros_like(low, dtype=torch.bool).scatter_(1, ids, True)
    beats_a_chosen = ~chosen & (low > high.gather(1, ids).amin(1, keepdim=True))
    if router.groups == 1:
        return ~beats_a_chosen.any(1)

    # Groups that hold a chosen expert were kept; those that hold a better one which was passed over were not.
    by_group = (router.groups, low.shape[1] // router.groups)
    kept, dropped = chosen.unflatten(1, by_group).any(2), beats_a_chosen.unflatten(1, by_group).any(2)
    group_low, group_high = (reference.routing.group_merits(router, bound) for bound in (low, high))
    possible = torch.zeros_like(kept[:, 0])
    # Some group is the worst of those kept. Its upper bound then decides which others must, and may, be kept.
    for worst in range(router.groups):
        bar = group_high[:, worst, None]
        must, may = kept | (group_low > bar), ~dropped & (group_high >= bar)
        counts_fit = (must.sum(1) <= router.top_groups) & (may.sum(1) >= router.top_groups)
        possible |= counts_fit & (may | ~must).all(1)
    return possible


def _fail(wrong: Tensor, what: str, test: str) -> Verdict:
    tokens = tuple(torch.where(wrong)[0].tolist())
    output = "topk_weights" if test == "weights" else "topk_ids"
    return Verdict("fail", f"tokens {name_indices(tokens)} {what}", test, tokens, output=output)
