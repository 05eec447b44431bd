"""Timing targets side by side, each only after the oracle has passed the very call that was timed."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.errors import InputError, Unsupported
from moecheck.core.precision import Precision
from moecheck.core.problem import Problem
from moecheck.core.target import Layer, Target
from moecheck.harness.calling import out_of_memory
from moecheck.inputs.building import build
from moecheck.oracle import Expectation, expect
from moecheck.runs.speeds import Cell, Entry
from moecheck.runs.tile_tables import tables_for
from moecheck.runs.timing import Ceilings
from moecheck.system.device import is_healthy
from moecheck.system.stopwatch import host_microseconds, time_layer

_PER_CALL = ("x", "topk_ids", "topk_weights", "token_slot")


def measure(
    case: Case, tokens: Sequence[int], targets: dict[str, Target], device: torch.device, ceilings: Ceilings
) -> Iterator[Cell]:
    """The layer of `case` at each batch size, smallest first. Each target packs it once, and is then freed."""
    whole = build(replace(case, tokens=max(tokens)), device)
    cells = [Cell(replace(case, tokens=T), ceilings.floor(whole.select(slice(T))), {}) for T in sorted(tokens)]
    expectations: list[dict[Precision, Expectation]] = [{} for _ in cells]
    for name, target in targets.items():
        contender = _Contender(target, whole)
        with tables_for(name):
            for cell, known in zip(cells, expectations, strict=True):
                cell.entries[name] = contender.attempt(cell.case, whole.select(slice(cell.case.tokens)), known)
                if not is_healthy(device):
                    raise InputError(f"{name} left the device unusable on {cell.case}. {cell.entries[name].reason}")
        del contender
        gc.collect()
    yield from cells


class _Contender:
    def __init__(self, target: Target, whole: Problem) -> None:
        self._target, self._whole = target, whole
        self._layer: Layer | None = None
        self._kept = 0  # bytes that its calls have allocated and not given back: a workspace that it keeps
        self._has_failed = False  # a diagnosis costs many verdicts, so only the first failure gets one

    def attempt(self, case: Case, p: Problem, expectations: dict[Precision, Expectation]) -> Entry:
        precision = self._target.precision
        try:
            if refusal := self._target.supports.refusal(case):
                raise Unsupported(refusal)
            if self._layer is None:
                self._whole = self._whole.map(torch.clone)
                self._layer = self._target.prepare(self._whole)
            given = replace(self._whole, **{name: getattr(p, name).clone() for name in _PER_CALL})
            x, call, finish = bound(self._layer, given)
            if getattr(self._layer, "binds_its_workspace", False):
                self._kept = 0
            workspace, host = self._workspace(call), host_microseconds(call)
            timing, in_graph, output = time_layer(lambda _: call(), x, p.x.device)
            output = finish(output)
            torch.cuda.synchronize()
        except Unsupported as error:
            return Entry("skip", str(error))
        except Exception as error:
            lack = out_of_memory(error)
            return Entry("oom", lack) if lack else Entry("crash", f"{type(error).__name__}: {error}")
        if precision not in expectations:
            expectations[precision] = expect(p, precision)
        verdict = expectations[precision].judge(output, diagnose=not self._has_failed, measure=False)
        if not verdict:
            self._has_failed |= verdict.status == "fail"
            return Entry(verdict.status, verdict.reason or "The output is wrong, as it was for a smaller batch.")
        return Entry("pass", "", timing.median, timing.spread, workspace, in_graph, host)

    def _workspace(self, call: Callable[[], Any]) -> int | None:
        """The most that a call holds beside its inputs and weights, its output included."""
        gc.collect()  # or what an earlier layer left might be freed during the call, and count against it
        before = requested_bytes("current")
        call()
        self._kept += requested_bytes("current") - before
        before = requested_bytes("current")
        torch.cuda.reset_peak_memory_stats()
        call()
        if getattr(self._layer, "shares_its_workspace", False):
            return None
        return max(0, self._kept) + requested_bytes("peak") - before


def requested_bytes(when: str) -> int:
    """Without the allocator's rounding up, which depends on what ran before."""
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{when}"])


def bound(layer: Layer, p: Problem) -> tuple[Tensor, Callable[[], Any], Callable[[Any], Any]]:
    """A layer may keep off the clock what an engine would not do in each call, such as padding `x`."""
    if hasattr(layer, "bound"):
        return layer.bound(p)
    return p.x, lambda: layer(p), lambda output: output
