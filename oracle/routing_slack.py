"""How far a correct router may be from the exact one: which experts it may choose, and with which weights."""

import math

import torch
from torch import Tensor

from moecheck.core.stages import RouteProblem
from moecheck.oracle.rounding import U32
from moecheck.reference import routing

# A float32 exponential or sigmoid: two units in the last place each for a GPU's fast exp2 and its fast
# division, one for the sum between them, and a unit is at most 2u.
FUNCTION_ERROR = 10 * U32
# log(1 + eˣ) as kernels write it errs absolutely, however small it is: by u from the sum, and by 2^−21.41 = 6.02u
# from a GPU's fast logarithm near one.
_SOFTPLUS_ERROR = 8 * U32


class RoutingSlack:
    """Worst-case bounds for a router that rounds logits, scores and weights to `dtype` at the coarsest.

    A kernel may rank softmax scores, which tie where they underflow. Without `underflow_ties` it ranks the logits.
    """

    def __init__(self, p: RouteProblem, dtype: torch.dtype, underflow_ties: bool = True) -> None:
        self.problem, self._dtype, router = p, dtype, p.router
        # [T]. Rows with a NaN, a +∞ or too few finite logits have no right answer.
        self.has_answer = (p.logits < math.inf).all(1) & (p.logits.isfinite().sum(1) >= router.top_k)
        logits = torch.where(self.has_answer[:, None], p.logits.double(), 0)
        self._u = u = torch.finfo(dtype).eps / 2
        self._underflow = torch.finfo(torch.float32).tiny + torch.finfo(dtype).tiny * 2 * u
        self.scores = routing.scores(router, logits)

        finite = logits.nan_to_num(neginf=0)
        logit_slack = (finite.to(dtype).double() - finite).abs()
        # The exponent is rounded twice (less the row's largest, times log₂e), which is a relative error of the score.
        exponent = finite - logits.amax(1, keepdim=True) if router.score == "softmax" else finite
        # A score's error has a relative and an absolute part, each [T, E].
        self._relative = logit_slack + 3 * U32 * exponent.abs() + FUNCTION_ERROR + u
        self._absolute = torch.full_like(logits, self._underflow)
        if router.score == "sqrt_softplus":
            # log softplus has a slope of at most 1, and of 1/x for a large x. Its errors, with the logarithm's own, are
            # halved by the root, which then adds as much again. And |√a − √b| ≤ min(√|a − b|, |a − b|/√a).
            of_argument = (logit_slack + 3 * U32 * finite.abs()) / finite.clamp(min=1)
            self._relative = of_argument / 2 + 2 * FUNCTION_ERROR + 1.5 * u
            absolute = _SOFTPLUS_ERROR + self._underflow
            self._absolute = (absolute / self.scores).clamp_(max=math.sqrt(absolute))

        if router.score == "softmax":  # ranked by logit, so a relative error of the score is an absolute one here
            merit, slack = logits, self._relative
        else:
            merit = self.scores + (0 if p.bias is None else p.bias.double())
            slack = self._relative * self.scores + self._absolute + 2 * u * merit.abs()
        self.low, self.high = merit - slack, merit + slack  # [T, E]: what experts are ranked by
        if router.score == "softmax" and underflow_ties:
            least, most = ((bound - logits.logsumexp(1, keepdim=True)).exp() for bound in (self.low, self.high))
            self.low, self.high = least - self._absolute, most + self._absolute
        # The error of the sum that a softmax divides by.
        self._of_softmax = (self.scores * self._relative).sum(1, keepdim=True) * (router.score == "softmax")

    def allows(self, tokens: Tensor, ids: Tensor) -> Tensor:
        """[n]: whether rounding could give those tokens the valid experts `ids` [n, k]."""
        router, low, high = self.problem.router, self.low[tokens], self.high[tokens]
        if (hashed := self.problem.hashed_ids) is not None:
            return (hashed[tokens].sort(1).values == ids.sort(1).values).all(1)
        chosen = torch.zeros_like(low, dtype=torch.bool).scatter_(1, ids, True)
        beats_a_chosen = ~chosen & (low > high.gather(1, ids).amin(1, keepdim=True))
        if router.groups == 1:
            return ~beats_a_chosen.any(1)

        # Groups that hold a chosen expert were kept; those that hold a better one which was passed over were not.
        by_group = (router.groups, low.shape[1] // router.groups)
        kept, dropped = chosen.unflatten(1, by_group).any(2), beats_a_chosen.unflatten(1, by_group).any(2)
        group_low, group_high = (routing.group_merits(router, bound) for bound in (low, high))
        possible = torch.zeros_like(kept[:, 0])
        # Some group is the worst of those kept. Its upper bound then decides which others must, and may, be kept.
        for worst in range(router.groups):
            bar = group_high[:, worst, None]
            must, may = kept | (group_low > bar), ~dropped & (group_high >= bar)
            counts_fit = (must.sum(1) <= router.top_groups) & (may.sum(1) >= router.top_groups)
            possible |= counts_fit & (may | ~must).all(1)
        return possible

    def weights(self, tokens: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The exact weights of those tokens for the experts `ids` [n, k], and the largest error of each.

        That is infinite where the chosen scores may all vanish, so that a correct router divides zero by zero.
        """
        p, router, pairs = self.problem, self.problem.router, (tokens[:, None], ids)
        scores, own, absolute = self.scores[pairs], self._relative[pairs], self._absolute[pairs]
        exact = routing.weights(router, scores, ids, p.expert_scales)
        scale = abs(router.scale) * (1 if p.expert_scales is None else p.expert_scales.double()[ids].abs())
        # A score's own error, the same again from the sum that divides it, that sum's additions, and the roundings of
        # the sum, the quotient, the scale and the product. An expert's scale brings two more.
        of_sum = torch.maximum(self._of_softmax[tokens], own.amax(1, keepdim=True))
        roundings = 4 if p.expert_scales is None else 6
        relative = torch.expm1(own + of_sum + (self.scores.shape[1] + router.top_k) * U32 + roundings * self._u)
        if router.renormalize:
            eps = float(torch.tensor(router.eps, dtype=self._dtype))
            total, total_error = scores.sum(1, keepdim=True) + router.eps, absolute.sum(1, keepdim=True)
            least = (total - total_error).clamp_(min=eps)
            # A quotient lies between 0 and 1, whatever becomes of the scores.
            absolute = ((absolute + scores / total * total_error) / least).clamp_(max=1)
            absolute = absolute.masked_fill_((total <= 2 * total_error) & (eps == 0), math.inf)
        error = relative * exact.abs().nan_to_num(0) + (absolute + self._underflow) * scale + self._underflow
        return exact, error
