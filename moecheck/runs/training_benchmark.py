"""Timing forward plus backward side by side, each only after the oracle has passed the very step that was timed."""

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.precision import Precision
from moecheck.core.target import Target
from moecheck.harness.calling import out_of_memory
from moecheck.inputs.building import build
from moecheck.inputs.generate import backward_problem
from moecheck.oracle.gradients import expect_gradients
from moecheck.oracle.sampled import expect_any_size
from moecheck.runs.benchmark import bound, requested_bytes
from moecheck.runs.speeds import Cell, Entry
from moecheck.runs.timing import Ceilings
from moecheck.system.device import is_healthy
from moecheck.system.stopwatch import time_call


def measure_training(
    case: Case, tokens: Sequence[int], targets: dict[str, Target], device: torch.device, ceilings: Ceilings
) -> Iterator[Cell]:
    """Eagerly, as trainers run. The floor is twice the forward pass's, since the way back reads each weight again."""
    whole = build(replace(case, tokens=max(tokens)), device)
    for count in sorted(tokens):
        sized = replace(case, tokens=count)
        b, entries = backward_problem(sized, whole.select(slice(count))), {}
        expectations = functools.cache(functools.partial(_expectations, b))
        for name, target in targets.items():
            entries[name] = _attempt(target, sized, b, expectations)
            if not is_healthy(device):
                raise InputError(f"{name} left the device unusable on {sized}. {entries[name].reason}")
        yield Cell(sized, 2 * ceilings.floor(b.layer), entries)


def _expectations(b: BackwardProblem, precision: Precision) -> tuple[Any, Any]:
    return expect_any_size(b.layer, precision), expect_gradients(b, precision)


def _attempt(target: Target, case: Case, b: BackwardProblem, expectations: Callable[[Precision], Any]) -> Entry:
    try:
        if refusal := target.supports.refusal(case):
            raise Unsupported(refusal)
        given = replace(b, grad_output=-b.grad_output).with_leaves(lambda leaf: leaf.clone().requires_grad_())
        layer = target.prepare(given.layer)
        made_from = layer.own_parameters() if hasattr(layer, "own_parameters") and case.slots else {}
        _, call, finish = bound(layer, given.layer)
        leaves = [*given.leaves.values(), *made_from]

        def clear_gradients() -> None:
            for leaf in leaves:
                leaf.grad = None

        def step() -> Tensor:
            clear_gradients()
            output = finish(call())
            output.backward(given.grad_output)
            return output.detach()

        step()
        timing = time_call(step)
        clear_gradients()
        given.grad_output.neg_()  # so that no earlier step's gradients can pass for the last one's
        gc.collect()
        before = requested_bytes("current")
        torch.cuda.reset_peak_memory_stats()
        output = step()
        torch.cuda.synchronize()
        peak = requested_bytes("peak") - before
        for leaf in (leaf for leaf in made_from if leaf.grad is not None):  # into the problem's layout, off the clock
            made_from[leaf].backward(leaf.grad, retain_graph=True)
        gradients = {name: leaf.grad for name, leaf in given.leaves.items()}
    except Unsupported as error:
        return Entry("skip", str(error))
    except Exception as error:
        lack = out_of_memory(error)
        return Entry("oom", lack) if lack else Entry("crash", f"{type(error).__name__}: {error}")
    of_output, of_gradients = expectations(target.precision)
    if not (verdict := of_output.judge(output, measure=False) and of_gradients.judge(gradients)):
        return Entry(verdict.status, verdict.reason)
    return Entry("pass", "", timing.median, timing.spread, peak, in_graph=False)
