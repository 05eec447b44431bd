"""The check of a router: any choice that rounding could have made is accepted, and its weights are then judged."""

import torch
from torch import Tensor

from moecheck.core.router import Router
from moecheck.core.stages import RouteProblem
from moecheck.oracle.routing_slack import RoutingSlack
from moecheck.oracle.verdict import Verdict, name_indices


def judge_routing(
    router: Router,
    logits: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    expert_scales: Tensor | None = None,
    expert_table: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> Verdict:
    """Judge a router's ids and weights. `dtype` is the coarsest that it rounds logits, scores or weights to.

    Rows with a NaN, a +∞ or too few finite logits have no right answer; they need only distinct, valid ids. Nor have
    the weights of a row whose scores underflow, if they are divided by their sum without an `eps`.
    """
    p = RouteProblem(router, logits, bias, expert_scales, expert_table, token_ids)
    p.check_indices()
    T, E = logits.shape
    if topk_ids.shape != (T, router.top_k) or topk_weights.shape != topk_ids.shape or topk_ids.is_floating_point():
        return Verdict("fail", f"integer ids and their weights must both be [{T}, {router.top_k}]", "shape")
    ids, tokens, slack = topk_ids.long(), torch.arange(T, device=logits.device), RoutingSlack(p, dtype)
    if expert_table is not None and (wrong := ~slack.allows(tokens, ids)).any():
        return _fail(wrong, "were not sent to the experts that the table has for them", "choice")
    invalid = ((ids < 0) | (ids >= E)).any(1) | (ids.sort(1).values.diff(dim=1) == 0).any(1)
    if expert_table is None and invalid.any():
        return _fail(invalid, "have an expert twice, or one that does not exist", "ids")

    if T and not slack.has_answer.any():
        return Verdict("inconclusive", "no token has finite logits")
    if (wrong := slack.has_answer & ~slack.allows(tokens, ids)).any():
        return _fail(wrong, "were sent to experts that are not the best, even allowing for near-ties", "choice")
    exact, error = slack.weights(tokens, ids)
    has_weights = slack.has_answer & error.isfinite().all(1)
    if (wrong := has_weights & ~((topk_weights.double() - exact).abs() <= error).all(1)).any():
        return _fail(wrong, "have the right experts but wrong weights", "weights")
    if T and not has_weights.any():
        return Verdict("inconclusive", "the scores of every token underflow, so a correct router may give NaN")
    return Verdict("pass")


def _fail(wrong: Tensor, what: str, test: str) -> Verdict:
    tokens = tuple(torch.where(wrong)[0].tolist())
    output = "topk_weights" if test == "weights" else "topk_ids"
    return Verdict("fail", f"tokens {name_indices(tokens)} {what}", test, tokens, output=output)
