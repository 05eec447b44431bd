"""Choosing among explanations. One fits if the output, corrected by it, would pass; where none does, we say so."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moecheck.core.precision import USUAL_PLACES
from moecheck.oracle.batch_scales import with_known_scales
from moecheck.oracle.budget import Variance
from moecheck.oracle.diagnosis.explanations import Evidence, Explanation, by_token, fixed_formulas
from moecheck.oracle.diagnosis.rules import likeliest_rule
from moecheck.oracle.formula import outputs
from moecheck.oracle.limits import Limits
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import worst
from moecheck.oracle.subject import Subject

_MOST_TOKENS, _MOST_PRODUCTS = 64, 2**27  # every explanation runs the layer on the tokens examined
# A gain of 50 in Σz² is a likelihood ratio of e²⁵, with room for errors that are not independent.
_DECISIVE = 50
_LEFT_AT_MOST = 1 / 4  # of Σz², where that ratio cannot be trusted
# With one hidden channel or one token, nearly any error is some term times a number. A number that was fitted to one
# token must also predict three others.
_LEAST_WIDTH, _LEAST_TOKENS = 8, 4


@dataclass(frozen=True)
class Diagnosis:
    cause: str  # a short name; empty if none is known
    sentence: str
    looser_contract: str = ""  # one under which an error with no known cause would pass


_TOO_FEW = Diagnosis("", "Too few tokens are wrong to tell causes apart.")


def explain(
    p: Subject, contract: Contract, truth: Tensor, sigma: Tensor, output: Tensor, tokens: tuple[int, ...]
) -> Diagnosis:
    wrong = torch.zeros(p.tokens, dtype=torch.bool, device=truth.device)
    wrong[list(tokens)] = True
    if not output[wrong].isfinite().all():
        return Diagnosis(
            "not finite",
            "They hold NaN or infinity: memory that was never written or lies outside a tensor, or an overflow.",
        )
    if min(p.hidden, p.intermediate) < _LEAST_WIDTH:
        return Diagnosis("", "The case is too narrow to tell causes apart.")

    room = max(2 * _LEAST_TOKENS, min(_MOST_TOKENS, _MOST_PRODUCTS // (p.top_k * p.hidden * p.intermediate)))
    usable = (truth.isfinite() & sigma.isfinite() & output.isfinite()).all(1)
    rows = _spread(torch.where(wrong)[0], room)
    rows = torch.cat([rows, _spread(torch.where(usable & ~wrong)[0], room - len(rows))])
    part = p.select(rows)
    limits = Limits.of(part, truth[rows], sigma[rows], contract, p.tokens)
    evidence = Evidence(part, limits, output[rows].double(), wrong[rows], truth)

    # An error that is the same in every column, as on constant inputs, would suit any formula with a free number.
    # And any change of inputs that are quantized acts as such a number.
    featureless = _passes(evidence, limits.truth + (evidence.output - limits.truth).roll(1, 1))
    formulas = (f for f in fixed_formulas(evidence) if not (featureless and (f.fitted or p.follows_quantization)))
    if fitting := sorted(_fitting(evidence, formulas), key=lambda each: each[0]):
        return _plainest(fitting, evidence, len(tokens))
    if featureless:
        return Diagnosis("", "The error is alike in all columns, which leaves too little to tell its cause.")
    if (other := likeliest_rule(evidence)) and _z_if_passing(evidence, other[1], contract) is not None:
        return Diagnosis("input quantization", other[0])
    if len(tokens) >= _LEAST_TOKENS and (looser := _looser_contract(evidence, contract)):
        return Diagnosis("", f"None of the formulas tried fits. The error is as large as with {looser}.", looser)
    for left, _, explanation in _fitting(evidence, by_token(evidence)):
        # With unknowns for each token, anything would shave a little off a marginal alarm.
        if left < _LEFT_AT_MOST * float(evidence.misfit(limits.truth).sum()):
            return Diagnosis(explanation.cause, explanation.sentence)
    return Diagnosis("", "None of the explanations tried fits the error.")


def _spread(indices: Tensor, count: int) -> Tensor:
    return indices if len(indices) <= count else indices[torch.linspace(0, len(indices) - 1, count).long()]


def _fitting(e: Evidence, explanations: Iterable[Explanation]) -> Iterable[tuple[float, int, Explanation]]:
    """`(Σz² left, position, explanation)` of those that fit."""
    truth, before = e.limits.truth, e.misfit(e.limits.truth)
    most_left = float(before.sum()) - _DECISIVE
    if e.problem.follows_quantization:  # a few flipped codes are no bell, and any small change may suit them
        most_left = min(most_left, _LEFT_AT_MOST * float(before.sum()))
    for position, explanation in enumerate(explanations):
        after = e.misfit(explanation.output)
        # The mistake may be made for every token, or only for some.
        for affected in (torch.ones_like(e.wrong), e.wrong | (after < before - _DECISIVE)):
            predicted = torch.where(affected[:, None], explanation.output, truth)
            left = float(torch.where(affected, after, before).sum())
            if left < most_left and _passes(e, predicted):
                yield left, position, replace(explanation, output=predicted)
                break


def _passes(e: Evidence, predicted: Tensor) -> bool:
    z = ((e.output - predicted) / _widened_sigma(e, predicted)).nan_to_num(1e100) * e.limits.usable[:, None]
    return worst(e.limits.scores(z))[0] <= 1


def _widened_sigma(e: Evidence, predicted: Tensor) -> Tensor:
    """Where the other formula's values are far from the right ones, its rounding errors are not ours either."""
    truth, sigma = e.limits.truth, e.limits.sigma
    unit = sigma.norm(dim=1, keepdim=True) / truth.norm(dim=1, keepdim=True).clamp(min=1e-300)
    unit = unit.clamp(max=float(unit.min()) * 4)  # a row whose truth is zero has no scale of its own
    change = predicted - truth
    return (sigma.square() + (2 * unit).square() * (change.square() + change.square().mean(1, keepdim=True))).sqrt()


def _plainest(fitting: list[tuple[float, int, Explanation]], e: Evidence, wrong_tokens: int) -> Diagnosis:
    """Of those that fit as well as the best, the first. If they disagree on the cause and on the output, none."""
    tied = sorted((each for each in fitting if each[0] < fitting[0][0] + _DECISIVE), key=lambda each: each[1])
    first = tied[0][2]
    for _, _, other in tied[1:]:
        same_term = bool(first.terms) and other.terms == first.terms
        distance = float(((other.output - first.output) / e.limits.sigma).square().sum())
        if other.cause != first.cause and not same_term and distance > _DECISIVE / 10:
            if wrong_tokens < _LEAST_TOKENS and (first.fitted or other.fitted):
                return _TOO_FEW
            return Diagnosis("", f"Two explanations fit equally. {first.sentence} Or: {other.sentence}")
    if first.fitted:
        return _TOO_FEW if wrong_tokens < _LEAST_TOKENS else Diagnosis(first.cause, first.sentence)
    in_order = (each for _, _, each in sorted(fitting, key=lambda each: each[1]))
    variants = [each for each in in_order if each.cause == first.cause and not each.fitted]
    return Diagnosis(first.cause, _closest(variants, e, _widened_sigma(e, first.output)).sentence)


def _closest(variants: list[Explanation], e: Evidence, sigma: Tensor) -> Explanation:
    """The first that is as good as any. By the truth's σ, the rounding of a token that lost its clamp would decide."""
    left = [float(((e.output - each.output) / sigma).square().nan_to_num(1e100).sum()) for each in variants]
    return next(each for each, misfit in zip(variants, left, strict=True) if misfit <= min(left) + _DECISIVE)


def _looser_contract(e: Evidence, contract: Contract) -> str:
    declared, usual = contract.precision, frozenset(USUAL_PLACES)
    options = {"rounding at all the usual places": replace(declared, rounds=usual | set(declared.rounds))}
    options["rounding at weight"] = replace(declared, rounds={"weight", *declared.rounds})
    if e.problem.follows_quantization:
        options["rounding at input_scaling"] = replace(declared, rounds={"input_scaling", *declared.rounds})
    if contract.dtype == torch.float32:
        options["TF32 matmuls"] = replace(declared, tf32=True)
    for name in {torch.float32: ("float16", "bfloat16"), torch.float16: ("bfloat16",)}.get(contract.dtype, ()):
        options[f"intermediates in {name}"] = replace(declared, rounds=usual, intermediates=name)
    for name, precision in options.items():
        if precision == declared:
            continue
        if (z := _z_if_passing(e, e.problem, replace(contract, precision=precision))) is not None:
            # Any small error hides in a wide budget. Rounding would use a good part of it, and on most tokens.
            return name if z[e.wrong].square().mean(1).median() > 0.1**2 else ""
    return ""


def _z_if_passing(e: Evidence, s: Subject, contract: Contract) -> Tensor | None:
    """Of the output as an answer to `s` under that contract. Where zeros would pass as well, that tells nothing."""
    s = with_known_scales(s, contract)
    truth, variance = outputs(s, Variance(contract)).unbind(1)
    limits = Limits.of(s, truth, variance.sqrt(), contract, len(e.all_truth))
    z = limits.z(e.output)
    if worst(limits.scores(z))[0] <= 1 < worst(limits.scores(limits.z(torch.zeros_like(e.output))))[0]:
        return z
    return None
