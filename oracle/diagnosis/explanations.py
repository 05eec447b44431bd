"""Other formulas that an output might have come from. Each is a small, plausible misreading of the right one."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.activation import Activation, is_gated
from moecheck.core.formulas import ALL_ACTIVATIONS, Formula
from moecheck.oracle.formula import SHARED, Arithmetic, Term, expert_terms, outputs
from moecheck.oracle.limits import Limits
from moecheck.oracle.matmuls import Matmul
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import name_indices

_TILES = (16, 32, 64, 128, 256)
_COLUMNS_PER_UNKNOWN = 8  # with fewer, a fit by token would fit anything


@dataclass(frozen=True)
class Explanation:
    cause: str
    sentence: str
    output: Tensor  # [T, H]: what that formula gives
    fitted: bool = False  # whether a number in it was chosen to suit the output
    terms: tuple[Term, ...] = ()  # those that it leaves out or scales


@dataclass(frozen=True)
class Evidence:
    """Some tokens of a failed output."""

    problem: Subject
    limits: Limits
    output: Tensor  # float64
    wrong: Tensor  # [T] bool
    all_truth: Tensor  # of every token, not only these

    def with_factors(self, factors: Mapping[Term, Tensor | float]) -> Tensor:
        """The output [T, H] if those terms were multiplied so."""
        return outputs(self.problem, _Altered(factors))[:, 0]

    def misfit(self, predicted: Tensor) -> Tensor:
        """Σz² of each token against outputs [..., T, H]."""
        return ((self.output - predicted) / self.limits.sigma).square().sum(-1).nan_to_num(math.inf)


class _Altered(Arithmetic):
    """With factors on some terms, and with base matmuls that stop at the last whole `tile`."""

    def __init__(self, factors: Mapping[Term, Tensor | float], tile: int = 1) -> None:
        self._factors, self._tile = factors, tile

    def term(self, term: Term, value: Tensor) -> Tensor:
        return value * self._factors.get(term, 1)

    def multiply(self, matmul: Matmul, v: Tensor, start: Tensor | None = None, part: int = 0) -> Tensor:
        whole = v.shape[2] // self._tile * self._tile if matmul.factor == "weight" else v.shape[2]
        return super().multiply(matmul, v * (torch.arange(v.shape[2], device=v.device) < whole))


def _exact(s: Subject) -> Tensor:
    return outputs(s, Arithmetic())[:, 0]


def _with_activation(s: Subject, f: Activation) -> Tensor:
    return _exact(replace(s, activation=f, shared=s.shared and replace(s.shared, activation=f)))


def fixed_formulas(e: Evidence) -> Iterator[Explanation]:
    """Explanations with at most one unknown, the plainest first."""
    if not e.output[e.wrong].any():
        yield Explanation("expert missing", "The output there is zero.", torch.zeros_like(e.output))
    for family in (_scaled_terms, _routing_weights, _activations, _weight_decodings, _short_sums):
        yield from family(e)


def by_token(e: Evidence) -> Iterator[Explanation]:
    """Explanations with unknowns for each token, the plainest first. Each can imitate some before it."""
    p, truth = e.problem, e.limits.truth
    if p.hidden < _COLUMNS_PER_UNKNOWN:
        return
    if p.rank:
        enabled = replace(p, slot_enabled=torch.ones_like(p.slot_enabled))
        each = [replace(enabled, token_slot=torch.full_like(p.token_slot, s)) for s in range(-1, len(p.slot_enabled))]
        by_slot = torch.stack([_exact(q) for q in each])
        best = e.misfit(by_slot).argmin(0)
        used = (best[e.wrong] - 1).unique().tolist()
        slots = name_indices([s for s in used if s >= 0])
        sentence = f"They got the adapter of another slot ({slots}{', or none' * (-1 in used)})."
        if torch.equal(best[e.wrong] - 1, p.token_slot[e.wrong].long()):
            sentence = f"They got the adapter of their slot ({slots}), although it is disabled."
        yield Explanation("wrong adapter", sentence, by_slot[best, torch.arange(p.tokens)])

    nearest = torch.cdist(e.output, e.all_truth.nan_to_num()).argmin(1)
    yield Explanation("rows permuted", "Their rows hold the right answers of other tokens.", e.all_truth[nearest])

    if p.hidden >= _COLUMNS_PER_UNKNOWN * p.top_k:
        shares = e.limits.directions.vectors[:, -p.top_k :]
        gains = _least_squares(shares, replace(e, output=e.output - (truth - shares.sum(1))))
        lost = (gains < 0.5) & (shares != 0).any(2)
        experts = name_indices(p.topk_ids[lost & e.wrong[:, None]].unique().tolist())
        yield Explanation(
            "expert missing", f"They lack the share of experts {experts}.", truth - _mix(lost.double(), shares)
        )
        if _vary_within_experts(gains, shares, e):
            cause, sentence = "routing weight", "The experts are right, but their routing weights are not."
        else:  # a wrong scale of an expert's weights would look the same
            cause, sentence = "", "Each expert's share points the right way, but has the wrong size."
        yield Explanation(cause, sentence, truth + _mix(gains - 1, shares))
    E = max((q.shape[0] for q in p.projections.values()), default=0)
    if p.weighted != "input" and 1 < E <= min(64, p.hidden // _COLUMNS_PER_UNKNOWN):
        ids = torch.arange(E, device=truth.device).expand(p.tokens, -1)
        every = replace(p, topk_ids=ids, topk_weights=torch.ones_like(ids).float(), expert_map=None)
        shares = expert_terms(every, Arithmetic())[:, :, 0]
        shared, shares = shares[:, :-E].sum(1), shares[:, -E:]
        gains = _least_squares(shares, replace(e, output=e.output - shared))
        is_routed = (p.local_ids[:, :, None] == ids[:, None]).any(1)
        if (gains[~is_routed & e.wrong[:, None]] > p.topk_weights.abs().median() / 4).any():
            sentence = "They hold the output of an expert that they were not routed to."
            yield Explanation("wrong expert", sentence, shared + _mix(gains, shares))


def _vary_within_experts(gains: Tensor, shares: Tensor, e: Evidence) -> bool:
    """Whether the factors [T, k] on the experts' shares belong to the pairs, and not to the experts or the slots."""
    p = e.problem
    counted = (shares != 0).any(2) & e.wrong[:, None]
    kinds = (p.topk_ids * (len(p.slot_enabled) + 1) + p.token_slot[:, None] + 1)[counted]
    _, kind, counts = kinds.unique(return_inverse=True, return_counts=True)
    errors = gains[counted] - 1
    means = errors.new_zeros(len(counts)).index_add_(0, kind, errors) / counts
    spare = len(errors) - len(counts)
    # Quantized inputs are so noisy that these factors can stand in for other errors.
    if spare < 4 or p.fp8_activations or p.follows_quantization:
        return False
    return bool((errors - means[kind]).square().sum() / spare > 0.05 * errors.square().mean())


def _least_squares(vectors: Tensor, e: Evidence) -> Tensor:
    """[T, n]: the mix of each token's `vectors` [T, n, H] that is nearest its output."""
    sigma = e.limits.sigma + 1e-3 * e.limits.sigma.mean()  # a token with no local expert has next to none
    return (torch.linalg.pinv((vectors / sigma[:, None]).mT) @ (e.output / sigma)[:, :, None])[:, :, 0]


def _mix(gains: Tensor, vectors: Tensor) -> Tensor:
    return (gains[:, :, None] * vectors).sum(1)


def _term_groups(e: Evidence) -> Iterator[tuple[str, tuple[Term, ...]]]:
    for kind in ("adapter", "bias"):
        terms = tuple(term for term in e.limits.directions.terms if term.kind == kind)
        if len(terms) > 1:
            yield kind, terms
        if len(terms) == 3:
            yield f"gate and up {kind}", terms[:2]
        yield from ((f"{term.projection} {kind}", (term,)) for term in terms)
    if e.problem.shared:
        yield "shared expert", (SHARED,)


def _scaled_terms(e: Evidence) -> Iterator[Explanation]:
    truth = e.limits.truth
    for label, terms in _term_groups(e):
        without = e.with_factors(dict.fromkeys(terms, 0))
        yield Explanation(f"{label} missing", f"The error equals the missing {label} term.", without, terms=terms)
        gain, output, slope = 1.0, truth, truth - without
        for _ in range(4):  # the secant method, since a term before the activation does not act linearly
            step = _step(e, output, slope)
            if not 1e-7 < abs(step) < 1e4:
                break
            gain, before, output = gain + step, output, e.with_factors(dict.fromkeys(terms, gain + step))
            if abs(step) > 0.1 or not e.problem.follows_quantization:  # a short step shows little but flipped codes
                slope = (output - before) / step
        how = "counted twice" if abs(gain - 2) < 0.02 else f"scaled by {gain:.4g}"
        yield Explanation(f"{label} scaled", f"The error equals the {label} term {how}.", output, True, terms)

    gain = 1 + _step(e, truth, truth)
    sentence = f"The whole output is scaled by {gain:.6g}"
    # Cutting instead of rounding loses 0.72·u of a value on average, and a kernel may do it in up to seven places.
    if 0.3 < (1 - gain) / (torch.finfo(e.problem.x.dtype).eps / 2) < 5:
        yield Explanation("lower precision", f"{sentence}, as by casts that truncate.", gain * truth, fitted=True)
    else:
        yield Explanation("output scaled", f"{sentence}.", gain * truth, fitted=True)


def _step(e: Evidence, output: Tensor, slope: Tensor) -> float:
    """How far along `slope` the evidence lies from `output`. Tokens that are plainly right have no say."""
    rows = e.wrong if e.misfit(e.limits.truth).max() > 100 * e.problem.hidden else slice(None)
    along, error = (slope / e.limits.sigma)[rows], ((e.output - output) / e.limits.sigma)[rows]
    return float(((along * error).sum() / along.square().sum()).nan_to_num(0))


def _routing_weights(e: Evidence) -> Iterator[Explanation]:
    p, on_input = e.problem, e.problem.weighted == "input"
    if p.weighted and p.activation:
        sentence = f"The routing weight is applied to the experts' {'output' if on_input else 'input'}."
        yield Explanation("routing weight", sentence, _exact(replace(p, weighted="output" if on_input else "input")))
    if not p.weighted:
        return
    weights, total = p.topk_weights, p.topk_weights.sum(1, keepdim=True)
    for how, used in (("applied twice", weights.square()), ("left out", weights**0), ("normalized", weights / total)):
        yield Explanation("routing weight", f"The routing weights are {how}.", _exact(replace(p, topk_weights=used)))

    weights = weights.masked_fill(weights == 0, 1e-20)  # so that a factor can undo it
    e, weight = replace(e, problem=replace(p, topk_weights=weights)), weights[p.pairs].double()[:, None, None]
    factor, how = 1 / weight, "is added after the routing weight, not before"
    if on_input:
        factor, how = weight, "is multiplied by the routing weight, which its input already had"
    for term in (term for term in e.limits.directions.terms if term.projection == "down"):
        yield Explanation("routing weight", f"The down {term.kind} {how}.", e.with_factors({term: factor}))
    if on_input and p.rank:
        early = {Term(name, "adapter"): 1 / weight for name in ("gate", "up")}
        sentence = "The adapters get the input without its routing weight"
        yield Explanation("routing weight", f"{sentence}.", e.with_factors(early))
        output = e.with_factors(early | {Term("down", "adapter"): weight})
        yield Explanation("routing weight", f"{sentence}, and apply that to down's term.", output)


def _activations(e: Evidence) -> Iterator[Explanation]:
    p, f = e.problem, e.problem.activation
    if f is None:
        return

    def given_by(function: Callable[..., Tensor]) -> Tensor:
        return _with_activation(p, Activation("own:misread", own=Formula(function)))

    if f.gated:
        swapped = Activation("own:swapped", own=Formula(lambda gate, up: f.gating(up, gate)))
        yield Explanation("gate and up swapped", "Gate and up are swapped.", _exact(replace(p, activation=swapped)))
    for how, function in f.formula.misreadings.items():
        output = given_by(functools.partial(function, **f.parameters))
        yield Explanation("activation", f"The activation {how.format(**f.parameters)}.", output)
    if f.case_parameters:
        usual = ", ".join(f"{name} {value:g}" for name, value in Activation(f.name).parameters.items())
        sentence = f"The activation ignores its parameters, and has {usual}."
        yield Explanation("activation", sentence, _with_activation(p, Activation(f.name)))
    for name in (name for name in ALL_ACTIVATIONS if is_gated(name) == f.gated and name != f.name):
        yield Explanation(
            "activation", f"The activation is {name}, not {f.name}.", _with_activation(p, Activation(name))
        )


def _weight_decodings(e: Evidence) -> Iterator[Explanation]:
    p = e.problem
    for misread in zip(*(q.storage.misreadings(q) for q in p.projections.values()), strict=False):
        projections = dict(zip(p.projections, (q for _, q in misread), strict=True))
        yield Explanation("weight decoding", misread[0][0], _exact(replace(p, projections=projections)))
    if "gate" in p.projections and (whole := p.projections["gate"].global_scales) is not None:
        alike = p.projections | {"up": replace(p.projections["up"], global_scales=whole)}
        yield Explanation("weight decoding", "Up is given gate's global scale.", _exact(replace(p, projections=alike)))


def _short_sums(e: Evidence) -> Iterator[Explanation]:
    p = e.problem
    for tile in _TILES:
        if p.projections and (p.hidden % tile or p.intermediate % tile):
            sentence = f"The matmuls stop at the last whole tile of {tile} inputs."
            if tile > min(p.hidden, p.intermediate):  # a product is just missing, which has other causes too
                sentence = f"A matmul of under {tile} inputs adds nothing, as if it stopped at the last whole tile."
            yield Explanation("inputs missing", sentence, outputs(p, _Altered({}, tile))[:, 0])
        if tile < p.rank:
            kept = {
                Term(name, "ranks"): torch.arange(q.rank).to(p.x.device) < tile for name, q in p.projections.items()
            }
            sentence = f"Only the first {tile} ranks of the adapters are used."
            yield Explanation("ranks missing", sentence, e.with_factors(kept))
