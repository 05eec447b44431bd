"""Putting one target through one problem: its calls, in hostile memory, and the oracle's word on each."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.graphs import capture, waits_for_device
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import Layer, Target
from moecheck.fuzz.hostile import Guarded, PoisonedAllocations
from moecheck.fuzz.relations import Call, further_calls
from moecheck.oracle import Expectation, Verdict, expect

Clock = Callable[[], contextlib.AbstractContextManager[None]]


class TargetRaised(Exception):
    """Tells the target's exceptions, which are findings, from our own, which are not."""


class Examination:
    """One problem, with the truths worked out for it so far. Many targets can be put through one."""

    def __init__(self, problem: Problem, relations: bool = False, clock: Clock = contextlib.nullcontext) -> None:
        self.problem, self._relations, self._clock = problem, relations, clock
        self._expectations: dict[tuple[str, Precision], Expectation] = {}

    def run(self, target: Target) -> Verdict:
        guarded = Guarded(self.problem)
        with self._in_target():
            layer = target.prepare(guarded.problem)
            output = _kept(layer(guarded.problem))
        if damage := guarded.damage():
            return _failure(*damage)
        verdict = self._expectation(target).judge(output)
        if verdict.status == "fail":
            return self._with_stage(verdict, target, layer, guarded.problem)
        failure = None
        if self._relations or output.is_cuda:  # on a GPU a repeat costs nothing, and may show a race
            failure = self._repeat(target, layer, guarded, output)
        if self._relations and failure is None:
            failure = self._relate(target, layer, guarded.problem, output)
        return verdict if failure is None else failure

    def _repeat(self, target: Target, layer: Layer, guarded: Guarded, first: Tensor) -> Verdict | None:
        with self._in_target():
            second = layer(guarded.problem)
        if damage := guarded.damage():
            return _failure(*damage)
        verdict = self._expectation(target).judge(second)
        if verdict.status == "fail":
            return replace(verdict, reason=f"The first call was right, but not a repeat of it. {verdict.reason}")
        if target.deterministic and not torch.equal(first.nan_to_num(), second.nan_to_num()):
            changed = int((first.nan_to_num() != second.nan_to_num()).sum())
            return _failure(
                "not repeatable", f"The target promises equal bits, but a repeat changed {changed} elements."
            )
        return None

    def _relate(self, target: Target, layer: Layer, given: Problem, first: Tensor) -> Verdict | None:
        replay = None
        if target.supports.cuda_graphs and first.is_cuda and first.numel():
            with self._in_target(poisoned=False):
                if waits_for_device(lambda: layer(given)):
                    return _failure(
                        "waits for device", "The target promises CUDA graphs, but a call waits for the device."
                    )
                replay = _graph_of(layer, given)
        for call in further_calls(self.problem, first):
            guarded = Guarded(call.given)
            with self._in_target():
                layer.set_adapters(guarded.problem)
                outputs = {"one": _kept(layer(guarded.problem))}
                if replay:
                    outputs["a graph's replay"] = replay(guarded.problem)
            if damage := guarded.damage():
                return _failure(*damage)
            for what, output in outputs.items():
                if (verdict := self._judge(target, call, output)).status == "fail":
                    return self._blame(target, call, verdict, what)
        return None

    def _judge(self, target: Target, call: Call, output: Any) -> Verdict:
        well_formed = isinstance(output, Tensor) and output.shape == self.problem.x.shape
        return self._expectation(target, call).judge(call.restore(output) if well_formed else output)

    def _blame(self, target: Target, call: Call, verdict: Verdict, what: str) -> Verdict:
        given = Guarded(call.given).problem
        with self._in_target():
            fresh = target.prepare(given)(given)
        reason, cause = (
            f"The first call was right, but not {what} {call.name}. {verdict.reason}",
            call.cause or verdict.cause,
        )
        if self._judge(target, call, fresh).status != "fail":
            reason, cause = f"{reason} A newly prepared layer gets it right: something old is kept.", "stale state"
        return replace(verdict, reason=reason, cause=cause)

    def _with_stage(self, verdict: Verdict, target: Target, layer: Layer, given: Problem) -> Verdict:
        if not verdict.tokens or not hasattr(layer, "intermediates"):
            return verdict
        with self._in_target():
            shown = layer.intermediates(given)
        stage = self._expectation(target).first_departure(shown, verdict.tokens)
        return replace(verdict, reason=f"{verdict.reason} {stage}".strip())

    def _expectation(self, target: Target, call: Call | None = None) -> Expectation:
        name, p = (call.name, call.judged_as) if call and call.judged_as else ("", self.problem)
        if (name, target.precision) not in self._expectations:
            self._expectations[name, target.precision] = expect(p, target.precision)
        return self._expectations[name, target.precision]

    @contextlib.contextmanager
    def _in_target(self, poisoned: bool = True) -> Iterator[None]:
        try:
            with self._clock(), PoisonedAllocations() if poisoned else contextlib.nullcontext():
                yield
                if self.problem.x.is_cuda:
                    torch.cuda.synchronize(self.problem.x.device)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            raise TargetRaised(error) from error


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
        return outputs[-1].clone()

    return replay


def _kept(output: Any) -> Any:
    """A target may return a buffer that its next call overwrites."""
    return output.detach().clone() if isinstance(output, Tensor) else output


def _failure(cause: str, reason: str) -> Verdict:
    return Verdict("fail", reason, cause, cause=cause)
