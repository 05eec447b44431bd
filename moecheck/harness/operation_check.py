"""One call of any operation in guarded memory, a repeat of it, and the verdict on each."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.operation import Operation
from moecheck.core.precision import Precision
from moecheck.core.target import Layer, Target
from moecheck.core.tensors import named_tensors
from moecheck.harness.advising import nudged
from moecheck.harness.batch_invariance import departure, other_batches, why_unchecked
from moecheck.harness.calling import Clock, Ended, in_target, kept, require_intact
from moecheck.harness.digest import digest
from moecheck.harness.guards import Guarded
from moecheck.oracle import Verdict
from moecheck.records.result import NOT_BATCH_INVARIANT, Detail

STALE = "A newly prepared layer gets it right: something old is kept."


@dataclass
class OperationCheck:
    """One case's problem, with the truths worked out for it so far. Many targets can be put through one.

    The target runs on `device`, and the oracle where `problem` lies.
    """

    operation: Operation
    case: Case
    problem: Any
    device: torch.device
    clock: Clock
    detail: Detail
    _judges: dict[tuple[str, Precision], Callable[..., Verdict]] = field(default_factory=dict, init=False)

    def run(self, target: Target) -> Verdict:
        guarded = Guarded(self.problem, self.device)
        with self._in_target():
            layer = target.prepare(guarded.problem)
            output = kept(layer(guarded.problem), guarded)
        require_intact(guarded)
        verdict = self._judged(target, output, diagnose=self.detail != "status", all_witnesses=self.detail == "figures")
        if verdict.status == "fail":
            return self._explained(replace(verdict, digest=digest(output)), target, layer, guarded.problem)
        verdict = replace(verdict, digest=digest(self.operation.unique_part(output)))
        if self._wants_a_repeat(target) and (failure := self._repeat(target, layer, guarded, output)) is not None:
            return replace(failure, digest=verdict.digest)
        if getattr(target, "batch_invariant", False) and not why_unchecked(self.case):
            self._require_batch_invariance(target, layer, output)
        return self._after_further_calls(verdict, target, layer, guarded.problem, output)

    def nudged(self) -> Self:
        return replace(self, problem=nudged(self.problem), detail="cause")

    def _wants_a_repeat(self, target: Target) -> bool:
        """On a GPU it costs nothing, and may show a race."""
        return self.device.type == "cuda" or target.deterministic

    def _explained(self, failure: Verdict, target: Target, layer: Layer, given: Any) -> Verdict:
        """With what calling the target again can add."""
        return failure

    def _after_further_calls(self, verdict: Verdict, target: Target, layer: Layer, given: Any, first: Any) -> Verdict:
        """The first failure among them; else the first that is inconclusive; else `verdict`."""
        bits = verdict.digest
        for number, tokens in enumerate(self.case.calls):
            assert self.operation.later_problem is not None
            later, name = self.operation.later_problem(self.case, self.problem, number), f"call {number + 2}"
            output = self._called(layer, later)
            other, bits = self._judged(target, output, name, later, measure=False), digest(output, bits)
            if other.status == "fail":
                reason = f"The first call was right, but not one on {tokens} other tokens ({name}). {other.reason}"
                other = replace(other, reason=reason, looser_contract="", digest=bits)
                with contextlib.suppress(Ended):  # the failure stands, whatever becomes of its diagnosis
                    fresh = self._called(lambda p: target.prepare(p)(p), later)
                    if self._judged(target, fresh, name, later, diagnose=False).status != "fail":
                        return replace(other, reason=f"{reason} {STALE}", cause="stale state", explanation=STALE)
                return other
            if verdict and not other:
                verdict = other
        return replace(verdict, digest=bits)

    def _require_batch_invariance(self, target: Target, layer: Layer, first: Any) -> None:
        batching = self.operation.batching
        assert batching is not None
        own = batching.rows(self.problem, first)

        def rows_of(tokens: Tensor, words: str) -> list[Tensor]:
            given = batching.select(self.problem, tokens)
            output = self._called(layer, given)
            with contextlib.suppress(IndexError, TypeError, RuntimeError):  # what is no such output has no such rows
                rows = [] if self.operation.malformed(output) else batching.rows(given, output)
                wanted = [((len(tokens), *each.shape[1:]), each.dtype) for each in own]
                if [(getattr(each, "shape", None), getattr(each, "dtype", None)) for each in rows] == wanted:
                    return rows
            raise Ended("fail", f"The first call was right, but the output {words} has another form.", "form")

        count, home = len(own[0]), own[0].device
        if self.case.strided_x or self.case.indices == "strided":  # the other batches are contiguous
            own = rows_of(torch.arange(count, device=home), "for contiguous inputs")
        for words, chosen in other_batches(self.case, count, target.supports, self.device.type):
            tokens = chosen.to(home)
            if reason := departure(own, rows_of(tokens, words), tokens, words):
                raise Ended("fail", reason, NOT_BATCH_INVARIANT)

    def _called(self, layer: Callable[[Any], Any], problem: Any) -> Any:
        guarded = Guarded(problem, self.device)
        with self._in_target():
            output = kept(layer(guarded.problem), guarded)
        require_intact(guarded)
        return output

    def _repeat(self, target: Target, layer: Layer, guarded: Guarded, first: Any) -> Verdict | None:
        with self._in_target():
            second = kept(layer(guarded.problem), guarded)
        require_intact(guarded)
        if _changed_elements(first, second) == 0:
            return None
        verdict = self._judged(target, second, measure=False)
        if verdict.status == "fail":
            return replace(verdict, reason=f"The first call was right, but not a repeat of it. {verdict.reason}")
        if target.deterministic and (changed := _changed_elements(*map(self.operation.unique_part, (first, second)))):
            reason = f"The target promises equal bits, but a repeat changed {changed} elements."
            raise Ended("fail", reason, "not repeatable")
        return None

    def _judged(self, target: Target, output: Any, name: str = "", problem: Any = None, **options: bool) -> Verdict:
        """As an answer to the case's problem, or to another that goes by `name`."""
        if fault := self.operation.malformed(output):
            return Verdict("fail", fault, "form", cause="form")
        key = name, target.precision
        if key not in self._judges:
            self._judges[key] = self.operation.expect(problem if name else self.problem, target.precision)
        return self._judges[key](output, **options)

    def _in_target(self, poisoned: bool = True) -> contextlib.AbstractContextManager[None]:
        return in_target(self.device, self.clock, poisoned)


def _changed_elements(first: Any, second: Any) -> int:
    """Outputs that are not even alike count as one."""
    ours, theirs = dict(named_tensors(first)), dict(named_tensors(second))
    our_kinds, their_kinds = ({name: (t.shape, t.dtype) for name, t in each.items()} for each in (ours, theirs))
    if our_kinds != their_kinds:
        return 1
    return sum(int(((a != theirs[name]) & ~(a.isnan() & theirs[name].isnan())).sum()) for name, a in ours.items())
