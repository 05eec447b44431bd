"""The verdict on a block: is there a routing that rounding allows, for which the layer's oracle passes the output?

Each token with a near-tie takes the allowed set of experts that fits its output best. The output is judged with the
exact weights of those. If it fails, it is judged again with the weights, within a router's error, that fit it best.
"""

import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.block import BlockProblem
from moecheck.core.chunks import is_sampled
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.batch_scales import problem_with_known_scales
from moecheck.oracle.block_fitting import Fitter, Gates
from moecheck.oracle.choices import MOST_CHOICES, Choices, allowed_choices
from moecheck.oracle.diagnosis.routers import Misreading, misreadings
from moecheck.oracle.expectation import Expectation, expectation_of
from moecheck.oracle.formula import Arithmetic, outputs
from moecheck.oracle.rounding import APPROXIMATE_TANH_ERROR, U32, Contract
from moecheck.oracle.routing_slack import FUNCTION_ERROR, RoutingSlack
from moecheck.oracle.sampled import sampled_tokens
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import Verdict, name_indices, wrong_form

_LOOSEST_WEIGHT = 1 / 4  # of a token's largest. Where rounding may move one further, a pass would mean little
_OPEN_SCALE = "the output does not fit, but a token whose routing is unknown may have set the scale that all share"
_MOST_STRAYS, _DIAGNOSED_TOKENS, _LEAST_WIDTH = 16, 16, 8


def judge_block(p: BlockProblem, output: Any, precision: Precision | None = None) -> Verdict:
    return expect_block(p, precision or Precision()).judge(output)


@torch.inference_mode()
def expect_block(p: BlockProblem, precision: Precision) -> "BlockExpectation | _SampledBlock":
    if not isinstance(p, BlockProblem):
        raise InputError(f"expected a BlockProblem and got a {type(p).__name__}")
    if p.x.dtype not in TORCH_DTYPES.values():
        raise InputError(f"the truth is float64, so x must be one of {', '.join(TORCH_DTYPES)}; got {p.x.dtype}")
    (layer := p.unrouted()).check_indices()
    if p.padding is not None:
        logits = p.routing.logits.masked_fill(p.padding[:, None], 0)
        p = replace(p, x=layer.without_padding().x, routing=replace(p.routing, logits=logits))
    is_large = is_sampled(p.tokens, layer.top_k, layer.hidden, layer.intermediate, p.x.device.type)
    return (_SampledBlock if is_large else BlockExpectation)(p, Contract(precision, p.x.dtype))


class BlockExpectation:
    """`numbers` are those of its tokens in a larger problem. `shared_scale` is for the diagnosis."""

    def __init__(
        self, p: BlockProblem, contract: Contract, numbers: list[int] | None = None, shared_scale: float = 1
    ) -> None:
        self._problem, self._contract, self._numbers = p, contract, numbers
        self._all = torch.arange(p.tokens, device=p.x.device)
        self._has_batch_scales = p.unrouted().has_batch_scales
        # Otherwise an expert with a weight of zero leaves no trace, and it does not matter which one was taken.
        underflow_ties = self._has_batch_scales or (p.weight_on_input and _answers_zeros(p))
        self._slack = RoutingSlack(p.routing, contract.format_at("routing_weight"), underflow_ties)
        self._exact_ids = reference.route(**vars(p.routing))[0].long()
        weights, error = self._slack.weights(self._all, self._exact_ids)
        gates = _shared_gates(p, contract)
        is_sharp = (error <= _LOOSEST_WEIGHT * weights.abs().amax(1, keepdim=True)) & (gates.error <= _LOOSEST_WEIGHT)
        self._is_real = torch.ones_like(self._slack.has_answer) if p.padding is None else ~p.padding
        self._has_answer = self._slack.has_answer & is_sharp.all(1)
        self._gates = Gates(*(each.nan_to_num(0) * shared_scale for each in gates))
        self._last: tuple[Tensor, Expectation] | None = None

    @torch.inference_mode()
    def judge(self, output: Any, **options: bool) -> Verdict:
        if (fault := wrong_form(output, self._problem.x)) is not None:
            return fault
        ids, is_unclear = self._exact_ids, torch.zeros_like(self._is_real)
        if self._has_ties:
            ids, is_unclear = self._fitter.likeliest_ids(output, self._choices)
        exact = self._with_exact_weights(ids)
        if exact.judge(output, diagnose=False).status != "fail":
            return self._unless_unchecked(exact.judge(output, **options))

        fit, is_crowded = self._fitter.fit(output, ids), self._choices.is_crowded
        fitted = self._expectation(ids, fit.weights, fit.gates)
        if fitted.judge(output, diagnose=False).status != "fail":
            return self._unless_unchecked(fitted.judge(output, **options))
        is_finite = output.isfinite().all(1)
        if is_crowded.any():  # the search may have missed their sets, so only the others can show a fault
            fitted = self._expectation(ids, fit.weights, fit.gates, left_out=is_crowded & is_finite)
        verdict = fitted.judge(output, **options)
        is_open = is_crowded | is_unclear | (self._is_real & ~self._has_answer)
        is_scale_open = self._has_batch_scales and is_open.any()
        if verdict.status != "fail":
            reason = f"ties allow some tokens over {MOST_CHOICES} sets of experts, and none of those tried fits"
            return Verdict("inconclusive", reason)
        if is_scale_open and is_finite[list(verdict.tokens)].all():
            return Verdict("inconclusive", _OPEN_SCALE)
        self._require_reference(verdict.tokens[0], ids, exact)
        return self._diagnosed(verdict, output, exact) if options.get("diagnose", True) else verdict

    @functools.cached_property
    def _choices(self) -> Choices:
        return allowed_choices(self._slack, self._is_real & self._has_answer)

    @property
    def _has_ties(self) -> bool:
        return bool(len(self._choices.tokens) or self._choices.is_crowded.any())

    @functools.cached_property
    def _fitter(self) -> Fitter:
        return Fitter(Subject.of(self._layer(self._exact_ids)), self._contract, self._slack, self._gates)

    def _layer(self, ids: Tensor, weights: Tensor | None = None) -> Problem:
        """Tokens without an answer are padding to it."""
        p, weights = self._problem, self._slack.weights(self._all, ids)[0] if weights is None else weights
        layer = replace(p.unrouted(), topk_ids=ids, topk_weights=weights.nan_to_num(0))
        if not self._has_answer.all():
            layer = replace(layer, padding=~(self._is_real & self._has_answer))
        return problem_with_known_scales(layer, self._contract)

    def _expectation(
        self, ids: Tensor, weights: Tensor | None, gates: Tensor, left_out: Tensor | None = None
    ) -> Expectation:
        layer = self._layer(ids, weights)
        if left_out is not None:
            layer = replace(layer, padding=left_out if layer.padding is None else left_out | layer.padding)
        return replace(expectation_of(_gated(layer, gates), self._contract), numbers=self._numbers)

    def _with_exact_weights(self, ids: Tensor) -> Expectation:
        """A kernel mostly breaks ties in one way, however often it is called."""
        if self._last is None or not torch.equal(self._last[0], ids):
            self._last = ids, self._expectation(ids, None, self._gates.exact)
        return self._last[1]

    def _unless_unchecked(self, verdict: Verdict) -> Verdict:
        unchecked = torch.where(self._is_real & ~self._has_answer)[0].tolist()
        if verdict.status == "fail" or not unchecked:
            return verdict
        tokens = name_indices([self._numbers[t] for t in unchecked] if self._numbers else unchecked)
        reason = f"a correct router may give tokens {tokens} NaN or nearly any weight; no other was found wrong"
        return replace(verdict, status="inconclusive", reason=reason, code="may overflow")

    def _require_reference(self, token: int, ids: Tensor, exact: Expectation) -> None:
        """No kernel is blamed unless the reference agrees with the oracle's formula."""
        row = slice(token, token + 1)
        layer = self._layer(ids).select(row)
        answer = reference.layer(replace(layer, shared=None))
        if (shared := layer.shared_layer()) is not None:
            answer += self._gates.exact[row] * reference.layer(shared)
        if ((answer - exact.truth[row]).abs() > exact.sigma[row] / 16).any():
            raise RuntimeError("the oracle's formula departs from the reference")

    def _diagnosed(self, failure: Verdict, output: Tensor, exact: Expectation) -> Verdict:
        """Fitted weights take up a part of any error, which can hide its cause. So the exact ones are tried too."""
        if failure.cause == "not finite":
            return failure
        if misreading := self._misreading(failure.tokens, output, exact):
            cause, sentence = misreading.cause, misreading.sentence
        elif not failure.cause and (other := exact.judge(output)).cause:
            cause, sentence = other.cause, other.explanation
        else:
            return failure
        reason = failure.reason.replace(failure.explanation, sentence) if failure.explanation else failure.reason
        return replace(failure, reason=reason, cause=cause, explanation=sentence, looser_contract="", residual=None)

    def _misreading(self, wrong: tuple[int, ...], output: Tensor, exact: Expectation) -> Misreading | None:
        """Of those that come about as near as any to the wrong tokens, the first under which they would pass."""
        if output.shape[1] < _LEAST_WIDTH:
            return None
        tokens = self._all.new_tensor(wrong[:: -(-len(wrong) // _DIAGNOSED_TOKENS)])
        p = BlockProblem.of(self._layer(self._exact_ids), self._problem.routing, self._problem.shared_gate)
        part, output, sigma = p.select(tokens), output[tokens], exact.sigma[tokens]

        def misfit(predicted: Tensor) -> float:  # a median, since some tokens may have broken a tie otherwise
            return float(((output - predicted) / sigma).square().sum(1).nan_to_num(1e300).median())

        others = [
            (each, BlockExpectation(each.problem, self._contract, shared_scale=each.shared_scale))
            for each in misreadings(part)
        ]
        misfits = [misfit(other._exact_output()) for _, other in others]
        bar = min(misfit(exact.truth[tokens]) / 4, 4 * min(misfits, default=0))
        near = (each for each, left in zip(others, misfits, strict=True) if left <= bar)
        return next((each for each, other in near if other.judge(output, diagnose=False)), None)

    def _exact_output(self) -> Tensor:
        return outputs(_gated(self._layer(self._exact_ids), self._gates.exact), Arithmetic())[:, 0]


class _SampledBlock:
    """As for a layer of that size, the other tokens are only required to be finite."""

    def __init__(self, p: BlockProblem, contract: Contract) -> None:
        ids, weights = reference.route(**vars(p.routing))
        layer = replace(p.unrouted(), topk_ids=ids, topk_weights=weights)
        self._has_batch_scales, self._contract, self._tokens = layer.has_batch_scales, contract, sampled_tokens(layer)
        self._problem = BlockProblem.of(problem_with_known_scales(layer, contract), p.routing, p.shared_gate)

    @torch.inference_mode()
    def judge(self, output: Any, **options: bool) -> Verdict:
        p = self._problem
        if (fault := wrong_form(output, p.x)) is not None:
            return fault
        is_stray = ~output.sum(1, dtype=torch.float32).isfinite()
        strays = torch.where(is_stray if p.padding is None else is_stray & ~p.padding)[0][:_MOST_STRAYS].tolist()
        tokens = sorted({*self._tokens, *strays})
        part = p.select(torch.tensor(tokens, device=p.x.device))
        verdict = BlockExpectation(part, self._contract, tokens).judge(output[tokens], **options)
        if verdict.status == "fail" and self._has_batch_scales and not strays:
            return Verdict("inconclusive", _OPEN_SCALE)
        reason = f"{verdict.reason} A sample of {len(tokens)} of the {len(output):,} tokens was judged.".strip()
        return replace(verdict, reason=reason, tokens=tuple(tokens[t] for t in verdict.tokens), sampled=len(tokens))


def _answers_zeros(p: BlockProblem) -> bool:
    """Whether an expert may make something of an input of zeros."""
    zero = p.x.new_zeros(1, dtype=torch.float64)
    return any(q and q.bias is not None for q in (p.gate, p.up, p.down)) or bool(p.activation(zero, zero))


def _gated(layer: Problem, gates: Tensor) -> Subject:
    s = Subject.of(layer)
    return replace(s, shared=replace(s.shared, topk_weights=gates)) if s.shared else s


def _shared_gates(p: BlockProblem, contract: Contract) -> Gates:
    """`sigmoid(x·w)`. The sum errs as a matmul's does, within 6σ. Its products, the sum itself and the steps of the
    sigmoid may be rounded as routing weights are."""
    if p.shared_gate is None:
        ones = p.x.new_ones(p.tokens, 1, dtype=torch.float64)
        return Gates(ones, torch.zeros_like(ones))
    products, H = p.x.double() * p.shared_gate.double(), p.x.shape[1]
    logit, squares = products.sum(1, keepdim=True), products.square().sum(1, keepdim=True)
    u = torch.finfo(contract.format_at("routing_weight")).eps / 2
    variance = squares * contract.scatter(H) + (logit * contract.drift(H, fp8_inputs=None)).square()
    variance += contract.variance("routing_weight", squares)
    variance += contract.split_variance(logit, squares, 1) * contract.split_roundings(H)
    logit_error, exact = 6 * variance.sqrt() + (u + 3 * U32) * logit.abs(), logit.sigmoid()
    swing = torch.maximum((logit + logit_error).sigmoid() - exact, exact - (logit - logit_error).sigmoid())
    # (1 + tanh)/2 leaves half of the tanh's error, however small the sigmoid is.
    of_tanh = torch.finfo(contract.format_at("tanh_sigmoid")).eps / 2 + FUNCTION_ERROR
    of_tanh += APPROXIMATE_TANH_ERROR * contract.declares("approximate_tanh")
    of_steps = (exact + swing) * (3 * u + FUNCTION_ERROR) + of_tanh / 2 * contract.allows_tanh_sigmoid
    return Gates(exact, swing + of_steps)
