"""Timing the LoRA alignment by itself, ours beside vLLM's."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from moecheck.core.alignment import AlignProblem
from moecheck.core.case import Case
from moecheck.inputs.building import build
from moecheck.optimized import align
from moecheck.oracle import judge_alignment
from moecheck.runs.speeds import Cell, Entry
from moecheck.system.stopwatch import time_layer

# vLLM takes at most 992 experts.
_EXPERTS, _SLOTS, _TOP_K, _BLOCK = (32, 128, 512, 992, 1024), (1, 6, 32), 4, 16


def measure_alignments(tokens: Sequence[int], device: torch.device, with_vllm: bool) -> Iterator[Cell]:
    for experts, slots, count in itertools.product(_EXPERTS, _SLOTS, tokens):
        case = Case(count, 1, 1, experts, _TOP_K, ranks=(1,) * slots)
        p = build(case, device)
        pairs = AlignProblem(p.topk_ids, p.token_slot, p.slot_enabled, experts, _BLOCK)
        entries = {"optimized-align": _timed(pairs, align, lambda result: result)}
        if with_vllm:
            entries["vllm-lora-align"] = _of_vllm(case, pairs)
        yield Cell(case, None, entries)


def _of_vllm(case: Case, pairs: AlignProblem) -> Entry:
    from moecheck.targets.vllm.aligning import MAX_EXPERTS, BySlot

    if case.experts > MAX_EXPERTS:
        return Entry("skip", f"it takes at most {MAX_EXPERTS} experts")
    theirs = BySlot(pairs)
    return _timed(pairs, lambda _: theirs.launch(), theirs.finish)


def _timed(pairs: AlignProblem, call: Callable[[AlignProblem], Any], finish: Callable[[Any], Any]) -> Entry:
    timing, in_graph, result = time_layer(call, pairs, pairs.topk_ids.device)
    if not (verdict := judge_alignment(pairs, finish(result))):
        return Entry(verdict.status, verdict.reason)
    return Entry("pass", "", timing.median, timing.spread, None, in_graph)
