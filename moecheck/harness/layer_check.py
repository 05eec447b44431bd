"""Putting one target through one problem: its calls, in hostile memory, and the oracle's word on each."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import Layer, Target
from moecheck.harness.advising import nudged
from moecheck.harness.calling import Clock, Ended, in_target, kept, one_call, require_intact
from moecheck.harness.digest import digest
from moecheck.harness.further_calls import Call, further_calls, sequence_calls
from moecheck.harness.guards import Guarded
from moecheck.harness.locating import with_place
from moecheck.oracle import Expectation, Verdict
from moecheck.oracle.sampled import SampledExpectation, expect_any_size
from moecheck.records.result import Detail
from moecheck.system.graphs import capture, waits_for_device


class LayerCheck:
    """One case's problem, with the truths worked out for it so far. Many targets can be put through one."""

    def __init__(self, case: Case, problem: Problem, device: torch.device, clock: Clock, detail: Detail) -> None:
        """The target runs on `device`, and the oracle where `problem` lies."""
        self.case, self.problem, self._device, self._clock = case, problem, device, clock
        self._detail = detail
        self._expectations: dict[tuple[str, Precision], Expectation | SampledExpectation] = {}
        self._digest: str | None = None  # of the outputs of the target being examined

    def run(self, target: Target) -> Verdict:
        guarded = Guarded(self.problem, self._device)
        with self._in_target():
            layer = target.prepare(guarded.problem)
            output = kept(layer(guarded.problem), guarded)
        require_intact(guarded)
        verdict = self._expectation(target).judge(output, diagnose=self._detail != "status")
        self._digest = digest(output)
        if verdict.status == "fail" and self._detail == "status":
            return verdict
        if verdict.status == "fail":
            if self._detail == "place":
                verdict = with_place(verdict, target, self.problem, self._device, self._clock)
            return self._with_stage(verdict, target, layer, guarded.problem)
        other = None
        if self.case.relations or self._device.type == "cuda":  # on a GPU a repeat costs nothing, and may show a race
            other = self._repeat(target, layer, guarded, output)
        if other is None:
            other = self._call_again(target, layer, guarded.problem, output)
        return replace(verdict if other is None else other, digest=self._digest)

    def nudged(self) -> "LayerCheck":
        return LayerCheck(self.case, nudged(self.problem), self._device, self._clock, "cause")

    def _repeat(self, target: Target, layer: Layer, guarded: Guarded, first: Tensor) -> Verdict | None:
        with self._in_target():
            second = kept(layer(guarded.problem), guarded)
        require_intact(guarded)
        if isinstance(second, Tensor) and second.dtype == first.dtype and torch.equal(first, second):
            return None
        verdict = self._expectation(target).judge(second, measure=False)
        if verdict.status == "fail":
            return replace(verdict, reason=f"The first call was right, but not a repeat of it. {verdict.reason}")
        if target.deterministic and (changed := int(((first != second) & ~(first.isnan() & second.isnan())).sum())):
            reason = f"The target promises equal bits, but a repeat changed {changed} elements."
            raise Ended("fail", reason, "not repeatable")
        return None

    def _call_again(self, target: Target, layer: Layer, given: Problem, first: Tensor) -> Verdict | None:
        """The first failure among the further calls; else the first that is inconclusive."""
        replay, unsure = None, None
        if self.case.relations and target.supports.cuda_graphs and given.x.is_cuda and first.numel():
            with self._in_target(poisoned=False):
                if waits_for_device(lambda: layer(given)):
                    reason = "The target promises CUDA graphs, but a call waits for the device."
                    raise Ended("fail", reason, "waits for device")
                replay = _graph_of(layer, given)
        related = further_calls(self.problem, first) if self.case.relations else ()
        for call in itertools.chain(sequence_calls(self.case, self.problem), related):
            guarded = Guarded(call.given, self._device)
            with self._in_target():
                if call.new_adapters:
                    layer.set_adapters(guarded.problem)
                outputs = {"one": kept(layer(guarded.problem), guarded)}
                if replay and call.new_adapters:
                    outputs["a graph's replay"] = kept(replay(guarded.problem), guarded)
            require_intact(guarded)
            self._digest = digest(outputs["one"], self._digest)
            for what, output in outputs.items():
                if (verdict := self._judge(target, call, output)).status == "fail":
                    return self._blame(target, call, verdict, what)
                if unsure is None and not verdict:
                    unsure = verdict
        return unsure

    def _judge(self, target: Target, call: Call, output: Any) -> Verdict:
        well_formed = isinstance(output, Tensor) and output.shape == call.given.x.shape
        return self._expectation(target, call).judge(call.restore(output) if well_formed else output, measure=False)

    def _blame(self, target: Target, call: Call, verdict: Verdict, what: str) -> Verdict:
        reason = f"The first call was right, but not {what} {call.name}. {verdict.reason}"
        verdict = replace(verdict, reason=reason, cause=call.cause or verdict.cause, looser_contract="")
        with contextlib.suppress(Ended):  # the failure stands, whatever becomes of its diagnosis
            if self._judge(target, call, one_call(target, call.given, self._device, self._clock)).status != "fail":
                stale = "A newly prepared layer gets it right: something old is kept."
                explanation = f"{verdict.explanation} {stale}" if reason.endswith(verdict.explanation) else stale
                return replace(
                    verdict, reason=f"{reason} {stale}", cause="stale state", explanation=explanation.strip()
                )
        return verdict

    def _with_stage(self, verdict: Verdict, target: Target, layer: Layer, given: Problem) -> Verdict:
        expectation = self._expectation(target)
        if not verdict.tokens or not hasattr(layer, "intermediates") or not isinstance(expectation, Expectation):
            return verdict
        try:
            with self._in_target():
                shown = layer.intermediates(given)
        except Ended as ended:
            return replace(verdict, reason=f"{verdict.reason} Its intermediates could not be had: {ended.reason}")
        if isinstance(shown, Mapping) and all(isinstance(each, Tensor) for each in shown.values()):
            shown = {name: each.to(self.problem.x.device) for name, each in shown.items()}
            stage = expectation.first_departure(shown, verdict.tokens)
        else:
            stage = "Its intermediates must be a dict of tensors."
        return replace(verdict, reason=f"{verdict.reason} {stage}".strip())

    def _expectation(self, target: Target, call: Call | None = None) -> Expectation | SampledExpectation:
        name, p = (call.truth or call.name, call.judged_as) if call and call.judged_as else ("", self.problem)
        if (name, target.precision) not in self._expectations:
            self._expectations[name, target.precision] = expect_any_size(p, target.precision)
        return self._expectations[name, target.precision]

    def _in_target(self, poisoned: bool = True) -> contextlib.AbstractContextManager[None]:
        return in_target(self._device, self._clock, poisoned)


def _graph_of(layer: Layer, p: Problem) -> Callable[[Problem], Tensor]:
    """Capture a call. The result replays it on another problem's tokens, copied to where the graph reads them."""
    names = ("x", "topk_ids", "topk_weights", "token_slot", "slot_enabled")
    static = replace(p, **{name: getattr(p, name).clone() for name in names})
    outputs = [layer(static)]
    graph = capture(lambda: outputs.append(layer(static)))

    def replay(other: Problem) -> Tensor:
        for name in names:
            getattr(static, name).copy_(getattr(other, name))
        graph.replay()
        return outputs[-1]

    return replay
