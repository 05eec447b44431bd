"""What the whole layer gets beyond any operation: further calls, CUDA graphs, and a search for where an error lies."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from moecheck.core.problem import Problem
from moecheck.core.target import Layer, Target
from moecheck.harness.calling import Ended, kept, one_call, require_intact
from moecheck.harness.digest import digest
from moecheck.harness.further_calls import Call, further_calls, sequence_calls
from moecheck.harness.guards import Guarded
from moecheck.harness.locating import with_place
from moecheck.harness.operation_check import STALE, OperationCheck
from moecheck.oracle import Verdict
from moecheck.oracle.diagnosis.location import first_departure
from moecheck.system.graphs import capture, waits_for_device


class LayerCheck(OperationCheck):
    def _wants_a_repeat(self, target: Target) -> bool:
        """A whole layer takes the interpreter too long to repeat every case."""
        return self.device.type == "cuda" or self.case.relations

    def _explained(self, failure: Verdict, target: Target, layer: Layer, given: Problem) -> Verdict:
        if self.detail == "status":
            return failure
        if self.detail == "place":
            failure = with_place(failure, target, self.problem, self.device, self.clock)
        if not failure.tokens or not hasattr(layer, "intermediates") or failure.sampled:
            return failure
        stage = self._first_departure(target, layer, given, failure)
        return replace(failure, reason=f"{failure.reason} {stage}".strip())

    def _after_further_calls(self, verdict: Verdict, target: Target, layer: Layer, given: Any, first: Any) -> Verdict:
        """The first failure among them; else the first that is inconclusive; else `verdict`."""
        bits = verdict.digest
        replay, unsure = None, None
        if self.case.relations and target.supports.cuda_graphs and given.x.is_cuda and first.numel():
            with self._in_target(poisoned=False):
                if waits_for_device(lambda: layer(given)):
                    reason = "The target promises CUDA graphs, but a call waits for the device."
                    raise Ended("fail", reason, "waits for device")
                replay = _graph_of(layer, given)
        related = further_calls(self.problem, first, target.supports.one_adapter) if self.case.relations else ()
        for call in itertools.chain(sequence_calls(self.case, self.problem), related):
            guarded = Guarded(call.given, self.device)
            with self._in_target():
                if call.new_adapters:
                    layer.set_adapters(guarded.problem)
                outputs = {"one": kept(layer(guarded.problem), guarded)}
                if replay and call.new_adapters:
                    outputs["a graph's replay"] = kept(replay(guarded.problem), guarded)
            require_intact(guarded)
            bits = digest(outputs["one"], bits)
            for what, output in outputs.items():
                if (other := self._judged_call(target, call, output)).status == "fail":
                    return replace(self._blame(target, call, other, what), digest=bits)
                if unsure is None and not other:
                    unsure = other
        return replace(verdict if unsure is None else unsure, digest=bits)

    def _judged_call(self, target: Target, call: Call, output: Any) -> Verdict:
        if isinstance(output, Tensor) and output.shape == call.given.x.shape:
            output = call.restore(output)
        name = "" if call.judged_as is None else call.truth or call.name
        return self._judged(target, output, name, call.judged_as, measure=False)

    def _blame(self, target: Target, call: Call, verdict: Verdict, what: str) -> Verdict:
        reason = f"The first call was right, but not {what} {call.name}. {verdict.reason}"
        verdict = replace(verdict, reason=reason, cause=call.cause or verdict.cause, looser_contract="")
        with contextlib.suppress(Ended):  # the failure stands, whatever becomes of its diagnosis
            if self._judged_call(target, call, one_call(target, call.given, self.device, self.clock)).status != "fail":
                explanation = STALE if verdict.sampled else f"{verdict.explanation} {STALE}"
                return replace(
                    verdict, reason=f"{reason} {STALE}", cause="stale state", explanation=explanation.strip()
                )
        return verdict

    def _first_departure(self, target: Target, layer: Any, given: Problem, failure: Verdict) -> str:
        try:
            with self._in_target():
                shown = layer.intermediates(given)
        except Ended as ended:
            return f"Its intermediates could not be had: {ended.reason}"
        if not isinstance(shown, Mapping) or not all(isinstance(each, Tensor) for each in shown.values()):
            return "Its intermediates must be a dict of tensors."
        shown = {name: each.to(self.problem.x.device) for name, each in shown.items()}
        return first_departure(self.problem, target.precision, shown, failure.tokens)


def _graph_of(layer: Layer, p: Problem) -> Callable[[Problem], Tensor]:
    """Capture a call. The result replays it on another problem's tokens, copied to where the graph reads them."""
    names = (*p.token_fields, "slot_enabled")
    static = replace(p, **{name: getattr(p, name).clone() for name in names})
    outputs = [layer(static)]
    graph = capture(lambda: outputs.append(layer(static)))

    def replay(other: Problem) -> Tensor:
        for name in names:
            getattr(static, name).copy_(getattr(other, name))
        graph.replay()
        return outputs[-1]

    return replay
