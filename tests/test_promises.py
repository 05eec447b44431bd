"""Batch invariance and named tactics."""

import functools
import os
from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, Supports, Unsupported, reference
from moecheck.core.pins import Pins
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.faults import in_promises
from moecheck.fuzz.shrinking import shrink
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.harness.worker import Worker
from moecheck.records.result import Result
from moecheck.records.tally import Tally
from moecheck.runs.planning import plan

CPU = torch.device("cpu")
CASE = Case(6, 32, 32, 4, 2, "float32", ranks=(4,))
EXACT = {
    "layer": lambda p: reference.layer(p).float(),
    "block": lambda p: reference.block(p).float(),
    "masked": lambda p: reference.masked_experts(p).float(),
    "project": lambda p: reference.project_pairs(p).float(),
    "lora": lambda p: reference.adapter_terms(p).float(),
    "activate": lambda p: reference.activate(p.activation, p.gate, p.up).float(),
    "combine": lambda p: reference.combine_local(p).float(),
    "route": lambda p: [each.float() if each.is_floating_point() else each for each in reference.route(**vars(p))],
}


def one_bit_off(values):
    return (values.view(torch.int32) ^ 1).view(torch.float32)


def promising(function, stage="layer", supports=None):
    return FunctionTarget(function, supports or Supports.everything(), stage=stage, batch_invariant=True)


@functools.cache
def check_cases():
    return plan(Pins(), "cpu", supports=Supports(weight_formats=("plain",))).cases


@pytest.mark.parametrize(
    ("fault", "twin", "cause", "words"),
    [
        (in_promises.ONE_TACTIC_GIVES_NAN, in_promises.TILED, "not finite", "Tactic: tile-128."),
        (in_promises.ONE_TACTIC_LEAVES_OUTPUT_UNWRITTEN, in_promises.TILED, "not finite", "Tactic: tile-64."),
        (in_promises.BITS_DEPEND_ON_THE_BATCH, in_promises.INVARIANT, "not batch invariant", "other bits"),
    ],
)
def test_the_cases_of_check_catch_a_planted_fault_and_pass_its_twin(fault, twin, cause, words):
    cases = (case for case in check_cases() if case.dtype == "float32" or case.tokens == 300)
    results = (run_case(case, fault, CPU) for case in sorted(cases, key=lambda case: case.hidden))
    failure = next(result for result in results if result.is_failure)
    assert (failure.signature, words in failure.reason) == (cause, True), failure.reason
    assert run_case(failure.case, twin, CPU).status == "pass"
    assert run_case(failure.case, replace(fault, tactics={}, batch_invariant=False), CPU).status == "pass"


@pytest.mark.parametrize("stage", EXACT)
def test_one_bit_is_seen_in_any_stage(stage):
    def changes_when_large(p):
        out = EXACT[stage](p)
        *rest, last = out if stage == "route" else [out]
        last = one_bit_off(last) if last.shape[stage == "masked"] > 20 else last
        return [*rest, last] if rest else last

    case = CASE.at_stage(stage)
    assert run_case(case, promising(EXACT[stage], stage), CPU).status == "pass"
    result = run_case(case, promising(changes_when_large, stage), CPU)
    assert (result.signature, "in a batch of" in result.reason) == ("not batch invariant", True), result.reason


@pytest.mark.parametrize(
    ("is_off", "words"),
    [
        (lambda p: torch.tensor(p.tokens == 1), "token 0 has other bits alone"),
        (lambda p: torch.tensor(p.tokens == 3), "in a batch of 3 "),
        (lambda p: (torch.arange(p.tokens) == 2)[:, None], "token 3 has other bits beside other tokens"),
    ],
)
def test_each_kind_of_batch_is_tried(is_off, words):
    def layer(p):
        return torch.where(is_off(p), one_bit_off(out := EXACT["layer"](p)), out)

    assert words in run_case(CASE, promising(layer), CPU).reason


def test_batches_keep_to_the_targets_limits_and_what_is_unchecked_is_said():
    def layer(p):
        assert p.tokens <= 20
        return EXACT["layer"](p)

    target = promising(layer, supports=replace(Supports.everything(), excludes={"few": {"tokens": {"min": 21}}}))
    assert run_case(replace(CASE, strided_x=True, padded_tokens=True), target, CPU).status == "pass"
    result = run_case(replace(CASE, input_quantization="fp8-tensor"), target, CPU)
    assert any("Batch invariance was not checked" in remark for remark in result.remarks)
    with pytest.raises(InputError, match="the align stage has none"):
        promising(reference.align, "align")


def test_a_broken_promise_shrinks():
    def run(case):
        return run_case(case, in_promises.BITS_DEPEND_ON_THE_BATCH, CPU, detail="status")

    small = shrink(run(CASE), run, 60).case
    assert (small.tokens, small.experts, small.slots) == (1, 1, 0)


def with_tactics(p, tactic="own"):
    if tactic == "never" or (tactic == "decode" and p.tokens > 1):
        raise Unsupported("not this batch")
    if tactic == "dies":
        os._exit(3)
    return EXACT["layer"](p)


def dying(p, tactic="own"):
    return with_tactics(p, tactic)


with_tactics.tactics = {name: {"tactic": name} for name in ("prefill", "decode", "never")}
dying.tactics = {name: {"tactic": name} for name in ("prefill", "dies")}


def test_the_account_says_which_tactics_were_judged():
    tally = Tally()
    for tokens in (1, 6):
        tally.add(Result.from_dict(run_case(replace(CASE, tokens=tokens), as_target(with_tactics), CPU).to_dict()))
    assert tally.counts == {"pass": 2}
    assert tally.notes()[-2:] == [
        "Tactics judged, beside the target's own choice: prefill ×2, decode ×1.",
        "Tactics that no case judged: never.",
    ]


def test_a_tactic_that_ends_the_process_is_named():
    with Worker(f"{__file__}:dying", "cpu", 60) as worker:
        result = worker.run(CASE)
    assert (result.status, result.reason.endswith("Tactic: dies.")) == ("crash", True), result.reason


@pytest.mark.parametrize(
    ("function", "tactics", "words"),
    [
        (with_tactics, ["small"], "must map names to keyword arguments"),
        (with_tactics, {"small": {"tile": 16}}, "with the tactic 'small'"),
        (lambda p, tile: None, {"small": {"tile": 16}}, "with a problem alone"),
    ],
)
def test_malformed_tactics_are_refused(function, tactics, words):
    with pytest.raises(InputError, match=words):
        FunctionTarget(function, tactics=tactics)
