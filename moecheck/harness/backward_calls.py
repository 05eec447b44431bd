"""Forward and backward passes of one layer in guarded memory, and the verdicts on their outputs and gradients."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor

from moecheck.core.backward import BackwardProblem
from moecheck.core.precision import Precision
from moecheck.core.target import FunctionTarget, Layer, Target
from moecheck.harness.calling import Clock, Ended, in_target, kept, require_intact
from moecheck.harness.digest import digest, joined
from moecheck.harness.further_passes import further_passes
from moecheck.harness.guards import Guarded
from moecheck.oracle import Verdict
from moecheck.oracle.gradients import expect_gradients
from moecheck.oracle.sampled import expect_any_size
from moecheck.records.result import Detail

_OVERWRITTEN = "It is right if no other call comes before its backward pass: something that it saved is overwritten."
_NOT_ADDED = "A backward pass must add to each `grad`, and must not hand over a buffer that it uses again."


class _Outcome(NamedTuple):
    output: Any
    gradients: dict[str, Tensor | None]

    @property
    def digest(self) -> str | None:
        return digest([self.output, *self.gradients.values()])


@dataclass
class BackwardCalls:
    """Calls with the same weights and adapters, and the truths worked out for them so far."""

    calls: list[BackwardProblem]
    device: torch.device
    clock: Clock = contextlib.nullcontext
    detail: Detail = "cause"
    _expected: dict[tuple[BackwardProblem, Precision], tuple[Any, Any]] = field(default_factory=dict, init=False)

    @property
    def _is_a_loop(self) -> bool:
        """With several calls, the further passes of a training loop follow."""
        return len(self.calls) > 1

    def run(self, target: Target) -> Verdict:
        layer, guards = self._prepared(target, self.calls)
        outcomes, verdicts = self._passes(layer, guards), []
        for number, (b, outcome) in enumerate(zip(self.calls, outcomes, strict=True)):
            verdicts.append(self._judged(target, b, outcome))
            if verdicts[-1].status == "fail":
                failure = verdicts[-1]
                if self._is_a_loop:
                    failure = replace(failure, reason=f"In call {number + 1} of {len(self.calls)}: {failure.reason}")
                    failure = self._blamed(failure, target, b, "stale state", _OVERWRITTEN)
                return replace(failure, digest=outcome.digest)
        if self.device.type == "cuda" or target.deterministic or self._is_a_loop:
            if (later := self._repeated(target, layer, guards[0], outcomes[0])) is not None:
                return later
        if self._is_a_loop and (later := self._further(target, layer, guards[0], outcomes[0])) is not None:
            return later
        return replace(nearest(verdicts), digest=joined(each.digest for each in outcomes))

    def _repeated(
        self, target: Target, layer: Layer, guarded: Guarded[BackwardProblem], first: _Outcome
    ) -> Verdict | None:
        b, (again,) = self.calls[0], self._passes(layer, [guarded])
        if again.digest != first.digest:
            if (other := self._judged(target, b, again)).status == "fail":
                return replace(other, reason=f"The first call was right, but not a repeat of it. {other.reason}")
            if target.deterministic:
                raise Ended("fail", "The target promises equal bits, but a repeat changed some.", "not repeatable")
        if not self._is_a_loop:
            return None
        # A pass on the negated gradient takes as much away again. Such a sum cancels, and so is not rounded.
        with _giving(guarded, replace(guarded.problem, grad_output=-guarded.problem.grad_output)):
            (total,) = self._passes(layer, [guarded], clears=False)
        taken = {
            name: None if before is None or (after := total.gradients[name]) is None else before - after
            for name, before in again.gradients.items()
        }
        if (other := self._judged(target, b, _Outcome(total.output, taken))).status != "fail":
            return None
        reason = f"One pass is right, but not the sum of two. {other.reason.removesuffix(other.explanation).strip()}"
        return replace(other, reason=f"{reason} {_NOT_ADDED}", cause="not accumulated", explanation=_NOT_ADDED)

    def _further(
        self, target: Target, layer: Layer, guarded: Guarded[BackwardProblem], first: _Outcome
    ) -> Verdict | None:
        for each in further_passes(self.calls[0], guarded):
            if each.new_adapters:
                with self._in_target():
                    layer.set_adapters(each.given.layer)
            with _giving(guarded, each.given):
                (outcome,) = self._passes(layer, [guarded])
            outcome.gradients.update({name: first.gradients[name] for name in each.frozen})
            if each.judged_as is self.calls[0] and outcome.digest == first.digest:
                continue
            if (other := self._judged(target, each.judged_as, outcome)).status == "fail":
                failure = replace(other, reason=f"The first pass was right, but not one {each.name}. {other.reason}")
                return self._blamed(failure, target, each.judged_as, each.cause, each.explanation)
        return None

    def _prepared(self, target: Target, calls: list[BackwardProblem]) -> tuple[Layer, list[Guarded[BackwardProblem]]]:
        """All calls get the first's weights and adapters, since the layer may hold on to those."""
        guards = [Guarded(each, self.device) for each in calls]
        first = guards[0].problem.layer
        for guarded in guards:
            layer = guarded.problem.layer.with_projections(lambda name, _: first.projections[name])
            guarded.problem = replace(guarded.problem, layer=layer)
            for leaf in guarded.problem.leaves.values():
                leaf.requires_grad_()
        with self._in_target():
            return target.prepare(first), guards

    def _passes(self, layer: Layer, guards: list[Guarded[BackwardProblem]], clears: bool = True) -> list[_Outcome]:
        """All forward passes and then the backward ones from the last, as in a model of several layers."""
        # What a layer packed as it was prepared is a part of every call's graph.
        retains, outcomes = not isinstance(layer, FunctionTarget), []
        with self._in_target():
            outputs = [(output := layer(each.problem.layer), kept(output, each)) for each in guards]
            for guarded, (output, copy) in zip(guards[::-1], outputs[::-1], strict=True):
                if clears:
                    guarded.problem.clear_gradients()
                gradients = guarded.problem.pulled_back(output, retains)
                outcomes.append(_Outcome(copy, {name: kept(each, guarded) for name, each in gradients.items()}))
        for guarded in guards:
            require_intact(guarded)
        return outcomes[::-1]

    @contextlib.contextmanager
    def _in_target(self) -> Iterator[None]:
        """With donated buffers, a compiled kernel would refuse a graph that is retained."""
        with (
            in_target(self.device, self.clock),
            torch.enable_grad(),
            torch._functorch.config.patch(donated_buffer=False),
        ):
            yield

    def _judged(self, target: Target, b: BackwardProblem, outcome: _Outcome) -> Verdict:
        key, diagnose = (b, target.precision), self.detail != "status"
        expected = self._expected if b in self.calls else {}  # the truth of a further pass serves once
        if key not in expected:
            expected[key] = expect_any_size(b.layer, target.precision), expect_gradients(b, target.precision)
        of_output, of_gradients = expected[key]
        forward = of_output.judge(outcome.output, diagnose=diagnose, all_witnesses=self.detail == "figures")
        if forward.status == "fail":
            return replace(forward, reason=f"The forward pass is wrong. {forward.reason}")
        backward = of_gradients.judge(outcome.gradients, diagnose)
        if backward.status == "fail":
            return backward
        return replace(nearest([forward, backward]), accuracy=forward.accuracy, profile=forward.profile)

    def _blamed(self, failure: Verdict, target: Target, b: BackwardProblem, cause: str, explanation: str) -> Verdict:
        """With that cause, if a new layer gets `b` right in a pass of its own."""
        failure = replace(failure, looser_contract="")
        with contextlib.suppress(Ended):  # the failure stands, whatever becomes of its diagnosis
            if self._judged(target, b, self._passes(*self._prepared(target, [b]))[0]).status != "fail":
                reason = f"{failure.reason.removesuffix(failure.explanation).strip()} {explanation}"
                return replace(failure, reason=reason, cause=cause, explanation=explanation)
        return failure


@contextlib.contextmanager
def _giving(guarded: Guarded[BackwardProblem], problem: BackwardProblem) -> Iterator[None]:
    before, guarded.problem = guarded.problem, problem
    try:
        yield
    finally:
        guarded.problem = before


def nearest(verdicts: list[Verdict]) -> Verdict:
    """One that fails, or else one that is inconclusive, or else the one that came nearest to failing."""
    return max(verdicts, key=lambda each: (each.status == "fail", not each, each.budget_used or 0))
