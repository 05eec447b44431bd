"""The verdict on a whole layer's output."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moecheck import reference
from moecheck.core.chunks import BUDGET_ELEMENTS, MOST_WITNESSED, WITNESS_ELEMENTS, WITNESSES
from moecheck.core.errors import InputError
from moecheck.core.formats import TORCH_DTYPES
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.oracle import budget
from moecheck.oracle.accuracy import accuracy, figure
from moecheck.oracle.blindness import WITHOUT_ADAPTERS, ZEROS, why_blind
from moecheck.oracle.diagnosis import explain
from moecheck.oracle.location import first_departure, locate
from moecheck.oracle.panel import Panel, standardized
from moecheck.oracle.pieces import Piece, Subject
from moecheck.oracle.probes import probe_steps
from moecheck.oracle.profile import profile
from moecheck.oracle.rounding import Contract
from moecheck.oracle.statistics import Scores, worst
from moecheck.oracle.verdict import Verdict, name_indices
from moecheck.oracle.witnesses import added_outputs, witness_outputs


def judge(p: Problem, output: Tensor, precision: Precision | None = None) -> Verdict:
    """Is `output` what a correct kernel with that precision contract could have returned for `p`?"""
    return expect(p, precision).judge(output)


def assert_correct(output: Tensor, problem: Problem, precision: Precision | None = None) -> None:
    """Raise `AssertionError`, with the diagnosis, unless the verdict is a pass. Inconclusive is not a pass."""
    __tracebackhide__ = True
    if not (verdict := judge(problem, output, precision)):
        raise AssertionError(f"{verdict}\ncontract: {precision or Precision()}")


def expect(p: Problem, precision: Precision | None = None, shrink_parts: int = 1) -> "Expectation":
    """All that the oracle knows before it sees an output. One of these can judge many outputs."""
    if not isinstance(p, Problem):
        raise InputError(f"expected a Problem and got a {type(p).__name__}: are the problem and the output swapped?")
    if p.x.dtype not in TORCH_DTYPES.values():
        raise InputError(f"the truth is float64, so x must be one of {', '.join(TORCH_DTYPES)}; got {p.x.dtype}")
    if any(q.adapter_shards > 1 for q in p.projections.values()):
        raise InputError("a rank with fully sharded adapters cannot be judged alone: use a case with a split")
    p.check_indices()
    contract = Contract(precision or Precision(), p.x.dtype, p.fp8_activations, shrink_parts)
    truth, sigma = (p.x.new_empty(p.x.shape, dtype=torch.float64) for _ in range(2))
    step = _tokens_within(p, BUDGET_ELEMENTS, 1)
    with torch.inference_mode():
        for rows in (slice(start, start + step) for start in range(0, p.tokens, step)):
            truth[rows], sigma[rows] = reference.layer(p.select(rows)), budget.sigma(p.select(rows), contract)
    return Expectation(p, contract, truth, sigma)


def expect_piece(p: Piece, truth: Tensor, precision: Precision) -> "Expectation":
    contract, sigma = Contract(precision, p.x.dtype, p.fp8_activations), torch.empty_like(truth)
    step = _tokens_within(p, BUDGET_ELEMENTS, 1)
    for rows in (slice(start, start + step) for start in range(0, p.tokens, step)):
        sigma[rows] = budget.sigma(p.select(rows), contract)
    return Expectation(p, contract, truth, sigma)


@dataclass(frozen=True, eq=False)
class Expectation:
    """Witnesses cost 64 layers. So on a large problem they examine a sample of the tokens, and then every other
    token that the budget alone does not clear."""

    problem: Subject
    contract: Contract
    truth: Tensor  # [T, H] float64
    sigma: Tensor  # [T, H]: the budget alone
    parts: tuple["Expectation", ...] = ()  # of the ranks, if this is their sum
    numbers: Sequence[int] | None = None  # of the tokens, if they were taken from a larger problem
    witnesses: Tensor | None = None  # their outputs on every token, if those are at hand. The panel uses them up

    @functools.cached_property
    def sample(self) -> Tensor:
        """All tokens if they fit; else the first few, which hold each slot in generated cases, and an even spread."""
        T, room, device = self.problem.tokens, witnessed_at_once(self.problem), self.truth.device
        if room >= T:
            return torch.arange(T, device=device)
        spread = torch.linspace(T - 1, room // 2, room - room // 2, dtype=torch.float64, device=device).long()
        return torch.cat([torch.arange(room // 2, device=device), spread]).unique()

    @functools.cached_property
    def panel(self) -> Panel:
        return self._convene(self.sample, self.witnesses)

    @torch.inference_mode()
    def judge(self, output: Any, diagnose: bool = True, measure: bool = True) -> Verdict:
        """`diagnose=False` leaves out the figures for reports, and a failure's diagnosis, which is dear.

        `measure=False` leaves out those figures unless it fails.
        """
        if fault := wrong_form(output, self.problem.x.new_empty(()).expand(self.truth.shape)):
            return Verdict("fail", fault, "form", cause="form")
        if not output.numel():
            return Verdict("pass", max_z=0.0, rms_z=0.0, budget_used=0.0)

        z = standardized(output, self.truth, self.sigma)
        usable = (self.truth.isfinite() & self.sigma.isfinite()).all(1)
        # With errors that use their whole budget Σz² would average H. Correct kernels use a third of that or less.
        ratios = z.abs().amax(1) / self.panel.element_limit * usable
        suspected = (ratios > 1) | ((z.square().mean(1) > 1) & usable)
        suspected[self.sample] = False
        scores: list[Scores] = []
        sound = True
        for tokens in (self.sample, *torch.where(suspected)[0].split(witnessed_at_once(self.problem))):
            if not len(tokens) or (scores and worst(scores)[0] > 1):
                break
            panel = self._convene(tokens) if scores else self.panel
            z[tokens], usable[tokens] = panel.z(output[tokens]), panel.usable
            sound &= panel.is_sound
            # Suspects were picked for their large errors, so a test that pools them would be biased.
            found = [each for each in panel.scores(z[tokens]) if each.members is None or not scores]
            ratios[tokens] = torch.stack([each.ratios for each in found if each.members is None]).amax(0)
            scores += found
            suspected[tokens] = False
        z[~usable] = 0

        used, test, index = worst(scores)
        used = max(used, float(ratios.max()))
        verdict = Verdict("pass", max_z=float(z.abs().max()), rms_z=float(z.square().mean().sqrt()), budget_used=used)
        if diagnose and (measure or used > 1):
            verdict = self._measured(verdict, output, z, usable)
        if used > 1:
            # Once one is found wrong, the other suspects are not examined. Those far past the budget are wrong too.
            wrong, subject = torch.where((ratios > 1) | (suspected & (z.square().mean(1) > 4)))[0], ""
            if not len(wrong) and test.members is not None:  # no token is wrong by itself
                wrong, subject = self.sample[test.members[index]], test.labels[index]
            verdict = replace(verdict, status="fail", test=test.test, tokens=tuple(wrong.tolist()))
            if not diagnose:
                return verdict
            diagnosis = explain(self.problem, self.contract, self.truth, self.sigma, output, verdict.tokens)
            where = locate(self.problem, z, verdict.tokens, used, subject, self.numbers)
            return replace(
                verdict,
                reason=f"{where} {diagnosis.sentence}",
                cause=diagnosis.cause,
                explanation=diagnosis.sentence,
                looser_contract=diagnosis.looser_contract,
                residual=self.panel.off_the_truth(z[self.sample]) if diagnosis.looser_contract else None,
            )
        if self._probe_steps is not None:
            return self._judge_probe(output, self._probe_steps)
        if not usable.all():
            tokens_named = name_indices(
                [self.numbers[t] if self.numbers else t for t in torch.where(~usable)[0].tolist()]
            )
            reason = f"a correct kernel may overflow or meet NaN on tokens {tokens_named}; the others are right"
            return replace(verdict, status="inconclusive", reason=reason)
        if not sound:
            return replace(
                verdict, status="inconclusive", reason="the oracle found no finite limit for one of its tests"
            )
        if self._blindness:
            return replace(verdict, status="inconclusive", reason=self._blindness)
        return replace(verdict, adapter_effects=self._adapter_effects)

    def first_departure(self, shown: Mapping[str, Tensor], tokens: tuple[int, ...]) -> str:
        """A sentence on the first of a target's intermediates that is wrong for those tokens."""
        p = self.problem
        return first_departure(p, self.contract, shown, tokens) if isinstance(p, Problem) else ""

    def _measured(self, verdict: Verdict, output: Tensor, z: Tensor, usable: Tensor) -> Verdict:
        panel = self.panel
        # Tokens that the witnesses did not examine are given the worst that they showed on any other.
        reach = (self.sigma * panel.reach.max()).index_copy_(0, self.sample, panel.reach * panel.sigma)
        figures = accuracy(output, self.truth, reach, usable)
        if figures and (seen := panel.adapter_error_seen(z[self.sample])):
            figures["adapter_error_seen"] = figure(seen)
        picture = profile(self.problem, z, panel.element_limit, panel.histogram) | {"sampled": bool(self.numbers)}
        return replace(verdict, accuracy=figures, profile=picture)

    @functools.cached_property
    def _probe_steps(self) -> Tensor | None:
        return probe_steps(self.problem) if isinstance(self.problem, Problem) else None

    def _judge_probe(self, output: Tensor, steps: Tensor) -> Verdict:
        z = standardized(output, self.truth, steps.clamp(min=1e-300))
        tokens = tuple(torch.where(z.abs().amax(1) > 1)[0].tolist())
        if not tokens:
            return Verdict("pass", max_z=0.0, rms_z=0.0, budget_used=0.0)
        where = locate(self.problem, z, tokens, torch.inf, "", self.numbers)
        return Verdict("fail", f"{where} These inputs are an exact probe, on which nothing rounds.", "exact", tokens)

    @functools.cached_property
    def _blindness(self) -> str:
        """Why a pass would mean nothing here, if it would."""
        panel = self.panel
        adapters = panel.directions.without_adapters
        for name, change in ((ZEROS, -panel.truth), (WITHOUT_ADAPTERS, adapters)):
            # A change at the level of float64's own rounding is no change: the adapters are zero.
            if (change.abs() > 1e-13 * panel.truth.abs().amax()).any():
                if worst(panel.scores(panel.z(panel.truth + change)))[0] <= 1:
                    return why_blind(self.problem.select(self.sample), self.contract, panel.truth, name)
        return ""

    @functools.cached_property
    def _adapter_effects(self) -> tuple[float | None, ...]:
        p, panel = self.problem, self.panel
        slots = reference.token_slots(p.token_slot, p.slot_enabled)[self.sample]
        squares = (panel.directions.without_adapters / panel.sigma).square().mean(1)
        means = torch.zeros(p.slots + 1).to(squares).index_add_(0, slots + 1, squares)
        means /= torch.bincount(slots + 1, minlength=p.slots + 1)
        return tuple(each if math.isfinite(each) else None for each in means[1:].sqrt().tolist())

    def _convene(self, tokens: Tensor, drawn: Tensor | None = None) -> Panel:
        p = self.problem
        if drawn is None:
            for part in self.parts:
                drawn = added_outputs(drawn, witness_outputs(part.problem.select(tokens), part.contract), part.contract)
        return Panel.convene(p.select(tokens), self.truth[tokens], self.sigma[tokens], self.contract, p.tokens, drawn)


def witnessed_at_once(p: Subject) -> int:
    """The most tokens that one panel examines."""
    return min(MOST_WITNESSED, max(4, _tokens_within(p, WITNESS_ELEMENTS, WITNESSES)))


def _tokens_within(p: Subject, elements: dict[str, int], copies: int) -> int:
    width = p.top_k * max(p.hidden, p.intermediate, p.rank, copies)
    width += max(p.shared.up.shape[1:]) if p.shared else 0
    return max(1, elements.get(p.x.device.type, elements["cpu"]) // (copies * max(1, width)))


def wrong_form(output: Any, x: Tensor) -> str | None:
    if not isinstance(output, Tensor):
        return f"The target returned {type(output).__name__}, not a tensor."
    for name in ("shape", "dtype", "device", "layout"):
        if getattr(output, name) != getattr(x, name):
            return f"The output's {name} is {getattr(output, name)}; it must be {getattr(x, name)}."
    return None
