"""Reading from a block's output which experts it took, and with which weights.

This only proposes a routing that rounding allows. Whether the output is right for it, the layer's oracle decides.
"""

import itertools
import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from moecheck.core.chunks import BUDGET_ELEMENTS
from moecheck.oracle.budget import Variance
from moecheck.oracle.choices import Choices
from moecheck.oracle.formula import Arithmetic, outputs
from moecheck.oracle.rounding import Contract
from moecheck.oracle.routing_slack import RoutingSlack
from moecheck.oracle.subject import Subject
from moecheck.reference import local_ids, routing

_SWEEPS = 8  # the experts' shares are nearly at right angles, so the first does most of the fit
_NUDGE = 2.0**-12
_SCAN_STEPS = 33
_CLEAR_LEAD = 2 * math.log(1e6)  # in Σz², of a set of experts that is a million times as likely as the next


class Gates(NamedTuple):
    """The shared expert's weights, [T, 1]."""

    exact: Tensor
    error: Tensor


class Fit(NamedTuple):
    weights: Tensor  # [n, k]
    gates: Tensor  # [n, 1]
    misfit: Tensor  # [n]: the Σz² that is left


class _Terms(NamedTuple):
    """Each [n, m, H]."""

    value: Tensor
    variance: Tensor
    slope: Tensor  # of the value, as the weight changes


class Fitter:
    """`layer` has the exact router's choice, and no scale that tokens share."""

    def __init__(self, layer: Subject, contract: Contract, slack: RoutingSlack, gates: Gates) -> None:
        self._layer, self._contract, self._slack, self._gates = layer, contract, slack, gates

    def likeliest_ids(self, output: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        """Each token's allowed set [T, k] that fits its output best, and whether other local experts fit as well."""
        best, tokens, ids = self._layer.topk_ids.long().clone(), choices.tokens, choices.ids
        if len(crowded := torch.where(choices.is_crowded)[0]):
            width = int(choices.is_possible[crowded].sum(1).max())
            pieces = crowded.split(max(1, self._at_once * self._layer.top_k // width))
            found = torch.cat([self._searched(output, each, choices, width) for each in pieces])
            is_allowed = self._slack.allows(crowded, found)
            tokens, ids = (
                torch.cat([tokens, crowded, crowded[is_allowed]]),
                torch.cat([ids, best[crowded], found[is_allowed]]),
            )
        is_unclear = torch.zeros_like(choices.is_crowded)
        if len(tokens):
            misfits = self._fits(output, tokens, ids).misfit
            order = misfits.argsort(stable=True)
            order = order[tokens[order].argsort(stable=True)]
            firsts = order[tokens[order].diff(prepend=tokens.new_full((1,), -1)) != 0]
            best[tokens[firsts]] = ids[firsts]
            least = misfits.new_zeros(len(best)).index_put_((tokens[firsts],), misfits[firsts])
            own, of_best = (local_ids(each, self._layer.expert_map).sort(1).values for each in (ids, best[tokens]))
            is_unclear[tokens[(misfits <= least[tokens] + _CLEAR_LEAD) & (own != of_best).any(1)]] = True
        return best, is_unclear

    def fit(self, output: Tensor, ids: Tensor) -> Fit:
        """The weights within their error that bring each token's experts `ids` [T, k] nearest to the output."""
        tokens = torch.arange(len(ids), device=ids.device)
        fit = self._fits(output, tokens, ids)
        if self._layer.weighted != "input" or not self._layer.follows_quantization:
            return fit
        pieces = tokens.split(max(1, self._at_once // _SCAN_STEPS))
        return fit._replace(weights=torch.cat([self._scanned(output, each, ids[each], fit.gates) for each in pieces]))

    def _fits(self, output: Tensor, tokens: Tensor, ids: Tensor) -> Fit:
        pieces = zip(tokens.split(self._at_once), ids.split(self._at_once), strict=True)
        return Fit(*map(torch.cat, zip(*(self._fit(output, *each) for each in pieces), strict=True)))

    @property
    def _at_once(self) -> int:
        return self._layer.tokens_within(BUDGET_ELEMENTS, 2)

    def _fit(self, output: Tensor, tokens: Tensor, ids: Tensor) -> Fit:
        weights, error = (each.nan_to_num(0, 0, 0) for each in self._slack.weights(tokens, ids))
        both = zip(self._of_experts(tokens, ids, weights), self._of_shared(tokens), strict=True)
        value, variance, slope = (torch.cat(each, 1) for each in both)
        sigma = self._sigma(value.sum(1), variance.sum(1))
        z, directions = _finite((output[tokens] - value.sum(1)) / sigma), _finite(slope / sigma[:, None])
        changes = _bounded_least_squares(directions, z, torch.cat([error, self._gates.error[tokens]], 1))
        misfit = (z - (changes[:, :, None] * directions).sum(1)).square().sum(1)
        return Fit(weights + changes[:, :-1], self._gates.exact[tokens] + changes[:, -1:], misfit)

    def _scanned(self, output: Tensor, tokens: Tensor, ids: Tensor, gates: Tensor) -> Tensor:
        """A weight on a quantized input moves the output in jumps, as codes flip. So its values are tried in turn,
        most densely near the exact one."""
        weights, error = (each.nan_to_num(0, 0, 0) for each in self._slack.weights(tokens, ids))
        steps = torch.linspace(-1, 1, _SCAN_STEPS, dtype=weights.dtype, device=weights.device)
        tried = weights[:, :, None] + error[:, :, None] * steps * steps.abs()
        terms = self._of_experts(tokens, ids.repeat_interleave(_SCAN_STEPS, 1), tried.flatten(1))
        value, variance = (each.unflatten(1, tried.shape[1:]) for each in (terms.value, terms.variance))
        shared = self._of_shared(tokens)
        wanted = output[tokens, None] - shared.slope * gates[tokens, None]

        rows, pairs = torch.arange(len(ids), device=ids.device)[:, None], torch.arange(ids.shape[1], device=ids.device)
        best = torch.full_like(ids, _SCAN_STEPS // 2)
        for j in pairs.tolist() * 2:
            others = rows, pairs[pairs != j], best[:, pairs != j]
            total, total_variance = (each[:, j] + each[others].sum(1, keepdim=True) for each in (value, variance))
            z = _finite((wanted - total) / self._sigma(total, total_variance + shared.variance))
            best[:, j] = z.square().sum(2).argmin(1)
        return tried[rows, pairs, best]

    def _searched(self, output: Tensor, tokens: Tensor, choices: Choices, width: int) -> Tensor:
        """[n, k]. From the exact router's choice, exchange one expert for another while that fits better.

        Near-ties hardly change the sum that weights are divided by, so here it stays as it was.
        """
        p, k, start = self._slack.problem, self._layer.top_k, self._layer.topk_ids[tokens].long()
        ranks = choices.is_possible[tokens].int().scatter_(1, start, 2)
        rank, experts = ranks.topk(width)  # the first k are the current choice
        scores = self._slack.scores[tokens[:, None], experts]
        total = scores[:, :k].sum(1, keepdim=True) + p.router.eps if p.router.renormalize else 1
        weights = routing.weights(replace(p.router, renormalize=False), scores / total, experts, p.expert_scales)
        routed, shared = self._of_experts(tokens, experts, weights), self._of_shared(tokens)
        rest = output[tokens] - shared.value[:, 0]
        sigma = self._sigma(routed.value[:, :k].sum(1), routed.variance[:, :k].sum(1) + shared.variance[:, 0])
        shares, wanted = _finite(routed.value / sigma[:, None]), _finite(rest / sigma)

        rows, is_sure = torch.arange(len(tokens), device=tokens.device), choices.is_sure[tokens].gather(1, experts)
        chosen = torch.arange(k, device=tokens.device).repeat(len(tokens), 1)
        for _ in range(2 * k):
            current = shares[rows[:, None], chosen]
            left = wanted - current.sum(1)
            is_free = (rank > 0).scatter_(1, chosen, False)
            may_swap = ~is_sure.gather(1, chosen)[:, :, None] & is_free[:, None]
            distances = torch.cdist(left[:, None] + current, shares).masked_fill_(~may_swap, math.inf)
            nearest, swap = distances.flatten(1).min(1)
            if not (is_better := nearest < left.norm(dim=1) * (1 - 1e-6)).any():
                break
            chosen[rows[is_better], swap[is_better] // width] = swap[is_better] % width
        return experts.gather(1, chosen)

    def _of_experts(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> _Terms:
        """A pair that several rows have is computed once."""
        layer, E = replace(self._layer, shared=None), self._slack.scores.shape[1]
        if layer.weighted == "input":
            pairs = _with_one_expert(layer, tokens.repeat_interleave(ids.shape[1]), ids.flatten(), weights.flatten())
            found = (*outputs(pairs, Variance(self._contract)).unbind(1), _slope_on_input(pairs))
            return _Terms(*(each.unflatten(0, ids.shape) for each in found))
        keys, where = (tokens[:, None] * E + ids).unique(return_inverse=True)
        pairs = _with_one_expert(layer, keys // E, keys % E, weights.new_ones(len(keys)))
        return _weighted(outputs(pairs, Variance(self._contract))[where], weights)

    def _of_shared(self, tokens: Tensor) -> _Terms:
        gates = self._gates.exact[tokens]
        if self._layer.shared is None:
            return _weighted(gates.new_zeros(len(tokens), 1, 2, self._layer.hidden), gates)
        distinct, where = tokens.unique(return_inverse=True)
        return _weighted(outputs(self._layer.shared.select(distinct), Variance(self._contract))[where, None], gates)

    def _sigma(self, total: Tensor, variance: Tensor) -> Tensor:
        return (variance + self._contract.variance("output", total.square())).sqrt_()


def _with_one_expert(layer: Subject, tokens: Tensor, experts: Tensor, weights: Tensor) -> Subject:
    return replace(layer.select(tokens), topk_ids=experts[:, None], topk_weights=weights[:, None])


def _weighted(unweighted: Tensor, weights: Tensor) -> _Terms:
    """From values and variances, [n, m, 2, H], and weights [n, m]."""
    (value, variance), weights = unweighted.unbind(2), weights[:, :, None]
    return _Terms(value * weights, variance * weights.square(), value)


def _slope_on_input(pairs: Subject) -> Tensor:
    """Without quantized inputs: the codes that a change flips are no direction."""
    smooth = replace(pairs, projections={n: replace(q, input_quantization=None) for n, q in pairs.projections.items()})
    weights = pairs.topk_weights
    above, below = (outputs(replace(smooth, topk_weights=weights * (1 + d)), Arithmetic()) for d in (_NUDGE, -_NUDGE))
    return (above - below)[:, 0] / (2 * _NUDGE * weights)


def _finite(values: Tensor) -> Tensor:
    """What is NaN or infinite says nothing about the routing."""
    return values.nan_to_num(0, 0, 0).clamp_(-1e100, 1e100)


def _bounded_least_squares(directions: Tensor, z: Tensor, bounds: Tensor) -> Tensor:
    """The c [n, m] with |c| ≤ `bounds` that makes z [n, H] − c·directions [n, m, H] least, one coordinate at a time."""
    gram, along = directions @ directions.mT, (directions @ z[:, :, None])[:, :, 0]
    lengths, found = gram.diagonal(dim1=1, dim2=2).clamp(min=1e-300), torch.zeros_like(along)
    for _, j in itertools.product(range(_SWEEPS), range(found.shape[1])):
        step = (along[:, j] - (gram[:, j] * found).sum(1)) / lengths[:, j]
        found[:, j] = (found[:, j] + step).clamp_(-bounds[:, j], bounds[:, j])
    return found
