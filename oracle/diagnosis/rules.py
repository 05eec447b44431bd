"""Telling by which rule a kernel quantized its inputs, if not by the one that the problem has."""

from collections.abc import Iterator
from dataclasses import replace

from moecheck.core.input_quantization import RULES, InputQuantization
from moecheck.oracle.diagnosis.explanations import Evidence
from moecheck.oracle.formula import Arithmetic, outputs
from moecheck.oracle.subject import Subject

Rules = tuple[InputQuantization | None, InputQuantization | None]  # of x, and of the hidden values

# Of Σz². A wrong rule adds its own noise to the kernel's, and the right one leaves only rounding and flipped codes.
_LEFT_AT_MOST = 0.6


def likeliest_rule(e: Evidence) -> tuple[str, Subject] | None:
    """A sentence, and the problem under that rule. Rules that these inputs cannot tell apart are all named."""
    s = e.problem
    if not s.projections or s.fp8_activations:
        return None
    others = {words: _with_rules(s, rules) for words, rules in _other_rules(s)}
    misfits = {words: float(e.misfit(outputs(each, Arithmetic())[:, 0]).sum()) for words, each in others.items()}
    best = min(misfits, key=misfits.__getitem__)
    if not misfits[best] < _LEFT_AT_MOST * float(e.misfit(e.limits.truth).sum()):
        return None
    if best not in RULES:
        return best, others[best]
    alike = [name for name in RULES if misfits.get(name, float("inf")) <= 1.25 * misfits[best]]
    return f"The inputs are quantized as {' or '.join(alike)}.", others[best]


def _other_rules(s: Subject) -> Iterator[tuple[str, Rules]]:
    """Each under its name, or under a sentence."""
    first, *_, last = (q.input_quantization for q in [*s.projections.values()] * 2)
    for name, rule in RULES.items():
        if not rule.has_given_scale:
            yield name, (rule, rule)
    if first or last:
        yield "The inputs are not quantized.", (None, None)
    if first and last and s.activation:
        yield "Only x is quantized, and not the activation's result.", (first, None)
        yield "Only the activation's result is quantized, and not x.", (None, last)
        if first != last:
            yield "The activation's result is quantized with the scale of x.", (first, first)
            yield "The scales of x and of the activation's result are exchanged.", (last, first)


def _with_rules(s: Subject, rules: Rules) -> Subject:
    projections = {name: replace(q, input_quantization=rules[name == "down"]) for name, q in s.projections.items()}
    return replace(s, projections=projections, shared=s.shared and _with_rules(s.shared, rules))
