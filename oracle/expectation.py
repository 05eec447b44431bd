"""The verdict on one output."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.chunks import BUDGET_ELEMENTS, FEW_WITNESSES, MOST_WITNESSED, WITNESS_ELEMENTS, WITNESSES
from moecheck.core.dtypes import TORCH_DTYPES
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle.accuracy import accuracy, figure
from moecheck.oracle.batch_scales import problem_with_known_scales, with_known_scales
from moecheck.oracle.budget import Variance
from moecheck.oracle.diagnosis.blindness import WITHOUT_ADAPTERS, ZEROS, why_blind
from moecheck.oracle.diagnosis.choosing import explain
from moecheck.oracle.diagnosis.location import first_departure, locate
from moecheck.oracle.formula import OUTPUT, outputs
from moecheck.oracle.limits import Limits, standardized
from moecheck.oracle.probes import probe_steps
from moecheck.oracle.profile import profile
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import Scores, worst
from moecheck.oracle.subject import Subject
from moecheck.oracle.verdict import Verdict, name_indices, wrong_form
from moecheck.oracle.witnesses import Witnesses

_NEAR = 0.9  # of a limit that a few witnesses gave. From there on, all are called


def judge(p: Problem, output: Tensor, precision: Precision | None = None) -> Verdict:
    """Is `output` what a correct kernel with that precision contract could have returned for `p`?"""
    return expect(p, precision).judge(output)


def assert_correct(output: Tensor, problem: Problem, precision: Precision | None = None) -> None:
    """Raise `AssertionError`, with the diagnosis, unless the verdict is a pass. Inconclusive is not a pass."""
    __tracebackhide__ = True
    if not (verdict := judge(problem, output, precision)):
        raise AssertionError(f"{verdict}\ncontract: {precision or Precision()}")


@torch.inference_mode()
def expect(p: Problem, precision: Precision | None = None, shrink_parts: int = 1) -> "Expectation":
    """All that the oracle knows before it sees an output. One of these can judge many outputs."""
    if not isinstance(p, Problem):
        raise InputError(f"expected a Problem and got a {type(p).__name__}: are the problem and the output swapped?")
    if p.x.dtype not in TORCH_DTYPES.values():
        raise InputError(f"the truth is float64, so x must be one of {', '.join(TORCH_DTYPES)}; got {p.x.dtype}")
    if any(q.adapter_shards > 1 for q in p.projections.values()):
        raise InputError("a rank with fully sharded adapters cannot be judged alone: use a case with a split")
    p.check_indices()
    return expectation_of(p, Contract(precision or Precision(), p.x.dtype, shrink_parts))


def expectation_of(p: Problem | Subject, contract: Contract) -> "Expectation":
    p = problem_with_known_scales(p, contract) if isinstance(p, Problem) else with_known_scales(p, contract)
    s = Subject.of(p)
    with torch.inference_mode(False):  # the caller may want to change copies of them in place
        truth, sigma = (s.x.new_empty(s.tokens, s.hidden, dtype=torch.float64) for _ in range(2))
    step = s.tokens_within(BUDGET_ELEMENTS, 1)
    for rows in (slice(start, start + step) for start in range(0, s.tokens, step)):
        truth[rows], sigma[rows] = outputs(s if step >= s.tokens else s.select(rows), Variance(contract)).unbind(1)
    return Expectation(p, contract, truth, sigma.sqrt_(), prepared=s)


class _Tested(NamedTuple):
    limits: Limits  # of the sample
    z: Tensor
    usable: Tensor  # [T]
    is_wrong: Tensor  # [T]: by itself
    scores: list[Scores]
    used: float  # the largest statistic over its limit
    is_sound: bool


@dataclass(frozen=True, eq=False)
class Expectation:
    """Witnesses cost many layers. So a few are called first. And on a large problem they examine a sample of the
    tokens, and then every other token that the budget alone does not clear."""

    problem: Problem | Subject
    contract: Contract
    truth: Tensor  # [T, H] float64
    sigma: Tensor  # [T, H]: the budget alone
    parts: tuple["Expectation", ...] = ()  # of the ranks, if this is their sum
    numbers: Sequence[int] | None = None  # of the tokens, if they were taken from a larger problem
    witnesses: Tensor | None = None  # a few witnesses' outputs on every token, if at hand. They are used up
    prepared: Subject | None = None  # the problem, with the weights that were decoded for it
    _limits: dict[int, Limits] = field(default_factory=dict, init=False)  # of the sample, by the number of witnesses

    @functools.cached_property
    def subject(self) -> Subject:
        return self.prepared or Subject.of(self.problem)

    @functools.cached_property
    def sample(self) -> Tensor:
        """All tokens if they fit; else the first few, which hold each slot in generated cases, and an even spread."""
        T, room, device = len(self.truth), witnessed_at_once(self.subject), self.truth.device
        if room >= T:
            return torch.arange(T, device=device)
        spread = torch.linspace(T - 1, room // 2, room - room // 2, dtype=torch.float64, device=device).long()
        return torch.cat([torch.arange(room // 2, device=device), spread]).unique()

    @torch.inference_mode()
    def judge(self, output: Any, diagnose: bool = True, measure: bool = True, all_witnesses: bool = False) -> Verdict:
        """`diagnose=False` leaves out the figures for reports, and a failure's diagnosis, which is dear.

        `measure=False` leaves out those figures unless it fails. `all_witnesses` makes those of a pass exact.
        """
        if (fault := wrong_form(output, self.subject.x.new_empty(()).expand(self.truth.shape))) is not None:
            return fault
        if not output.numel():
            return Verdict("pass", max_z=0.0, rms_z=0.0, budget_used=0.0)
        if (padding := self.subject.padding) is not None:
            if padding.all():
                return Verdict("inconclusive", "every token is padding")
            output = output.masked_fill(padding[:, None], 0)
        tested = None if all_witnesses else self._test(output, FEW_WITNESSES)
        is_plain = tested and tested.used < _NEAR and tested.is_sound and tested.usable.all() and self._sees_plainly
        if tested is None or not is_plain:
            tested = self._test(output, WITNESSES)
        z = tested.z
        verdict = Verdict("pass", max_z=float(z.abs().max()), rms_z=float(z.square().mean().sqrt()))
        verdict = replace(verdict, budget_used=tested.used)
        if diagnose and (measure or tested.used > 1):
            verdict = self._measured(verdict, output, tested)
        if tested.used > 1:
            return self._failure(verdict, output, tested, diagnose)
        if self._probe_steps is not None:
            return self._judge_probe(output, self._probe_steps)
        if not tested.usable.all():
            tokens = name_indices(
                [self.numbers[t] if self.numbers else t for t in torch.where(~tested.usable)[0].tolist()]
            )
            reason = f"a correct kernel may overflow or meet NaN on tokens {tokens}; the others are right"
            return replace(verdict, status="inconclusive", reason=reason, code="may overflow")
        if not tested.is_sound:
            reason = "the oracle found no finite limit for one of its tests"
            return replace(verdict, status="inconclusive", reason=reason)
        if not is_plain and self._blindness:
            return replace(verdict, status="inconclusive", reason=self._blindness)
        return replace(verdict, adapter_effects=self._adapter_effects(tested.limits) if diagnose else ())

    def first_departure(self, shown: Mapping[str, Tensor], tokens: tuple[int, ...]) -> str:
        """A sentence on the first of a target's intermediates that is wrong for those tokens."""
        return first_departure(self.subject, self.contract.precision, shown, tokens)

    def _test(self, output: Tensor, copies: int) -> _Tested:
        """That many witnesses examine the sample. All examine each other suspect, and each token that a few left near
        a limit of its own."""
        limits, z = self._limits_of_sample(copies), standardized(output, self.truth, self.sigma)
        usable = (self.truth + self.sigma).isfinite().all(1)
        ratios, mean_squares = z.abs().amax(1) / limits.element * usable, z.square().mean(1) * usable

        def examine(tokens: Tensor, own: Limits) -> list[Scores]:
            z[tokens], usable[tokens] = own.z(output[tokens]), own.usable
            found = own.scores(z[tokens])
            ratios[tokens] = torch.stack([each.ratios for each in found if each.members is None]).amax(0)
            return found

        # With errors that use their whole budget Σz² would average H. Correct kernels use a third of that or less.
        suspected, scores, is_sound = (ratios > 1) | (mean_squares > 1), examine(self.sample, limits), limits.is_sound
        suspected[self.sample] = (ratios[self.sample] >= _NEAR) & (copies < WITNESSES)
        if copies < WITNESSES:  # `ratios` keeps those of single tokens
            scores = [each for each in scores if each.members is not None]
        for tokens in torch.where(suspected)[0].split(witnessed_at_once(self.subject)):
            if not len(tokens) or worst(scores)[0] > (_NEAR if copies < WITNESSES else 1):
                break
            own, suspected[tokens] = self._limits_of(tokens, WITNESSES), False
            # Suspects were picked for their large errors, so a test that pools them would be biased.
            scores += [each for each in examine(tokens, own) if each.members is None]
            is_sound &= own.is_sound
        # Once one is found wrong, the other suspects are not examined. Those far past the budget are wrong too.
        is_wrong = (ratios > 1) | (suspected & (mean_squares > 4))
        used = max(worst(scores)[0], float(ratios.max()))
        return _Tested(limits, z.masked_fill_(~usable[:, None], 0), usable, is_wrong, scores, used, is_sound)

    def _limits_of_sample(self, copies: int) -> Limits:
        if copies not in self._limits:
            self._limits[copies] = self._limits_of(self.sample, copies, self.witnesses if copies < WITNESSES else None)
        return self._limits[copies]

    def _limits_of(self, tokens: Tensor, copies: int, drawn: Tensor | None = None) -> Limits:
        s = self.subject if len(tokens) == len(self.truth) else self.subject.select(tokens)
        how = Witnesses(self.contract, s.x.device, copies)
        for part in self.parts if drawn is None else ():
            own = outputs(part.subject.select(tokens), Witnesses(part.contract, s.x.device, copies))
            drawn = own if drawn is None else how.round(OUTPUT, drawn + own)
        drawn = outputs(s, how) if drawn is None else drawn
        return Limits.of(s, self.truth[tokens], self.sigma[tokens], self.contract, len(self.truth), drawn)

    def _failure(self, verdict: Verdict, output: Tensor, tested: _Tested, diagnose: bool) -> Verdict:
        (_, test, index), wrong, group = worst(tested.scores), torch.where(tested.is_wrong)[0], ""
        if not len(wrong) and test.members is not None:  # no token is wrong by itself
            wrong, group = self.sample[test.members[index]], test.labels[index]
        self._require_reference(wrong[:1])
        verdict = replace(verdict, status="fail", test=test.test, tokens=tuple(wrong.tolist()))
        if not diagnose:
            return verdict
        diagnosis = explain(self.subject, self.contract, self.truth, self.sigma, output, verdict.tokens)
        where = locate(self.subject, tested.z, verdict.tokens, tested.used, group, self.numbers)
        return replace(
            verdict,
            reason=f"{where} {diagnosis.sentence}",
            cause=diagnosis.cause,
            explanation=diagnosis.sentence,
            looser_contract=diagnosis.looser_contract,
            residual=tested.limits.off_the_truth(tested.z[self.sample]) if diagnosis.looser_contract else None,
        )

    def _require_reference(self, tokens: Tensor) -> None:
        """The truth comes from the oracle's batched formula. No kernel is blamed unless the reference agrees."""
        if isinstance(self.problem, Problem):
            gap = reference.layer(self.problem.select(tokens)) - self.truth[tokens]
            if (gap.abs() > self.sigma[tokens] / 16).any():
                raise RuntimeError("the oracle's formula departs from the reference")

    def _measured(self, verdict: Verdict, output: Tensor, tested: _Tested) -> Verdict:
        limits = tested.limits
        # Tokens that the witnesses did not examine are given the worst that they showed on any other.
        reach = (self.sigma * limits.reach.max()).index_copy_(0, self.sample, limits.reach * limits.sigma)
        figures = accuracy(output, self.truth, reach, tested.usable)
        if figures and self.subject.rank and (seen := limits.adapter_error_seen(tested.z[self.sample])):
            figures["adapter_error_seen"] = figure(seen)
        picture = profile(self.subject, tested.z, limits.element, limits.histogram) | {"sampled": bool(self.numbers)}
        return replace(verdict, accuracy=figures, profile=picture)

    @functools.cached_property
    def _probe_steps(self) -> Tensor | None:
        return probe_steps(self.subject)

    def _judge_probe(self, output: Tensor, steps: Tensor) -> Verdict:
        z = standardized(output, self.truth, steps.clamp(min=1e-300))
        tokens = tuple(torch.where(z.abs().amax(1) > 1)[0].tolist())
        if not tokens:
            return Verdict("pass", max_z=0.0, rms_z=0.0, budget_used=0.0)
        where = locate(self.subject, z, tokens, torch.inf, "", self.numbers)
        return Verdict("fail", f"{where} These inputs are an exact probe, on which nothing rounds.", "exact", tokens)

    def _wrong_answers(self, limits: Limits) -> dict[str, Tensor]:
        """As changes. One at the level of float64's own rounding is none: the adapters are zero."""
        changes = {ZEROS: -limits.truth, WITHOUT_ADAPTERS: limits.directions.without_adapters}
        least = 1e-13 * limits.truth.abs().amax()
        return {name: change for name, change in changes.items() if (change.abs() > least).any()}

    @functools.cached_property
    def _sees_plainly(self) -> bool:
        """Whether those answers have an element past its limit, even if all witnesses show thrice what a few did."""
        limits = self._limits_of_sample(FEW_WITNESSES)
        most = limits.element * limits.sigma * (3 * limits.reach).clamp(min=1)
        return all((change.abs() > most).any() for change in self._wrong_answers(limits).values())

    @functools.cached_property
    def _blindness(self) -> str:
        """Why a pass would mean nothing here, if it would."""
        limits = self._limits_of_sample(WITNESSES)
        for name, change in self._wrong_answers(limits).items():
            if worst(limits.scores(limits.z(limits.truth + change)))[0] <= 1:
                return why_blind(self.subject.select(self.sample), self.contract, limits.truth, name)
        return ""

    def _adapter_effects(self, limits: Limits) -> tuple[float | None, ...]:
        slots, bins = self.subject.slots[self.sample] + 1, len(self.subject.slot_enabled) + 1
        squares = (limits.directions.without_adapters / limits.sigma).square().mean(1)
        means = squares.new_zeros(bins).index_add_(0, slots, squares) / torch.bincount(slots, minlength=bins)
        return tuple(each if math.isfinite(each) else None for each in means[1:].sqrt().tolist())


def witnessed_at_once(s: Subject) -> int:
    """The most tokens that one set of limits is for."""
    return min(MOST_WITNESSED, max(4, s.tokens_within(WITNESS_ELEMENTS, WITNESSES)))
