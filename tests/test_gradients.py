"""The verdict on gradients: its truth, what it catches, what it lets pass, and the ways to ask for it."""

import functools
import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from moecheck import (
    Case,
    InputError,
    Precision,
    Split,
    Supports,
    assert_gradients,
    build,
    judge_gradients,
    load_target,
    reference,
)
from moecheck.core.pins import Pins
from moecheck.core.target import FunctionTarget, PreparedTarget
from moecheck.fuzz.faults.gradients import CORRECT, FAULTS, measuring
from moecheck.fuzz.faults.gradients.trainer import Trainer
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import numbered_case
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.inputs.generate import backward_problem
from moecheck.oracle.gradients import expect_gradients, sampling
from moecheck.oracle.gradients.formula import Exact, gradients
from moecheck.plugin.suites import Suite
from moecheck.runs import exchange
from moecheck.runs.planning import plan, small_check_cases

SMALL = Case(7, 32, 32, 4, 2, bias=True, ranks=(4, 2), backward=True)
PLANTED = "moecheck.fuzz.faults.targets"


def problem(case, device="cpu"):
    return backward_problem(case, build(case, device))


def found_by(layer, b):
    own = b.with_leaves(lambda leaf: leaf.clone().requires_grad_())
    return own.differentiate(layer(own.layer))[1]


@pytest.mark.parametrize(
    "changes",
    [
        {"base_gradients": True, "disabled": (1,), "local_experts": (3, 0), "negative_ids": True},
        {"weight_on_input": True, "shared_intermediate": 16, "activation": "relu2_no_mul", "repeated_ids": True},
        {"weight_format": "mxfp4", "activation": "swiglu_oai"},
    ],
)
def test_the_oracles_formula_equals_autograd_through_the_reference(changes):
    b = problem(replace(SMALL, **changes))
    truth, own = reference.gradients(b), gradients(b, sampling.everything(b), Exact())
    assert own.keys() == truth.keys()
    for name, (numbers, values) in own.items():
        rows = truth[name].reshape(-1, values.shape[2])
        torch.testing.assert_close(torch.zeros_like(rows).index_copy(0, numbers, values[0]), rows)


MISSED = "gradients-truncated"  # docs/gradients.md says why
FOUND_LATE = ("disabled-slot-trains", "factor-gradient-transposed", "slope-ignores-the-clamp")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (fault.held_out or name in FOUND_LATE))
        for name, fault in FAULTS.items()
        if name != MISSED
    ],
)
def test_the_cases_of_check_catch_it(name, device):
    cases = sorted(small_check_cases(Trainer.supports, backward=True), key=functools.partial(order, name))
    results = (measuring.on_cases(name, (case,), str(device))[0] for case in cases)
    failure = next(result for result in results if result.is_failure)
    assert failure.status == "fail"
    assert "forward pass" not in failure.reason
    assert failure.signature in ("", *FAULTS[name].causes)


def order(name, case):
    """Plain cases with adapters come first, or for some faults those with many tokens an expert."""
    needs_many = FAULTS[name].kind in ("tiles", "small") and "expert" not in name and "large" not in name
    size = -case.tokens // case.experts if needs_many else case.tokens * case.hidden * case.intermediate
    return case.values != "unit" or not case.ranks or case.tokens < 6, size


@pytest.mark.parametrize("name", ["a-gradient-too-large", "router-gradient-too-large"])
def test_a_gradient_that_is_two_percent_too_large_is_caught_and_named(name, device):
    b, expectation = wide(device)
    assert expectation.judge(found_by(CORRECT["autograd-trainer"], b))
    verdict = expectation.judge(found_by(FAULTS[name].layer, b))
    assert (verdict.status, verdict.explanation) == ("fail", "It is the right one times 1.02.")


@functools.cache
def wide(device):
    b = problem(Case(64, 512, 512, 4, 2, ranks=(16,), assignment="single", backward=True), device)
    return b, expect_gradients(b)


def test_correct_trainers_raise_no_alarm(device):
    judged = [each for seed in range(3_000_000, 3_000_007) for each in measuring.on_correct_kernels(seed, str(device))]
    assert [each for each in judged if each.status == "fail"] == []
    assert sum(each.status == "pass" for each in judged) > 0.9 * len(judged)


def test_a_diagnosis_names_the_gradient_the_experts_and_the_term():
    b = problem(replace(SMALL, local_experts=(3, 1), tokens=12, assignment="single"))
    reason = judge_gradients(b.layer, b.grad_output, found_by(FAULTS["hidden-lacks-the-adapter"].layer, b)).reason
    assert re.match(r"The gradient of gate.lora_b is wrong \(.*\) for experts 1, 3 in slot 0\.", reason)
    assert reason.endswith("It lacks the gradient that comes back through the adapter of down.")


def test_an_idle_slot_must_get_exactly_zero_or_nothing():
    b = problem(replace(SMALL, assignment="single"))
    found = found_by(Trainer, b)
    found["up.lora_b"][1, 2, 0, 0] = 1e-30
    verdict = judge_gradients(b.layer, b.grad_output, found)
    assert (verdict.cause, verdict.output) == ("unused gradient", "up.lora_b")
    idle = problem(replace(SMALL, assignment="base"))
    of_tokens = {name: each for name, each in found_by(Trainer, idle).items() if "lora" not in name}
    assert judge_gradients(idle.layer, idle.grad_output, of_tokens)


@pytest.mark.parametrize("beyond", [False, True])
def test_either_slope_is_right_at_a_clamps_edge(beyond):
    """Gate is its bias alone, which is the limit."""
    b = problem(Case(5, 32, 32, 1, 1, "float32", activation="swiglu_oai", bias=True, backward=True))
    gate = replace(b.layer.gate, weight=b.layer.gate.weight * 0, bias=torch.full_like(b.layer.gate.bias, 7))
    b = replace(b, layer=replace(b.layer, gate=gate), base_gradients=True)

    class Edge(Trainer):
        def activate_back(self, f, gate, up, d_hidden):
            d_gate, d_up = super().activate_back(f, gate, up, d_hidden)
            assert d_gate.any()
            return d_gate * (not beyond), d_up

    assert expect_gradients(b).judge(found_by(Edge, b)).status != "fail"


def test_one_wrong_expert_is_found_where_the_witnesses_take_a_sample(monkeypatch):
    monkeypatch.setitem(sampling.GRADIENT_ELEMENTS, "cpu", 2**11)
    b = problem(Case(80, 32, 32, 16, 2, ranks=(4,), assignment="single", backward=True))
    expectation, right = expect_gradients(b), found_by(Trainer, b)
    assert 0 < expectation.judge(right).sampled < 80
    for name, at in [("down.lora_a", (0, e)) for e in (2, 7, 11)] + [("x", (t,)) for t in (3, 41, 70)]:
        wrong = right | {name: right[name].clone()}
        wrong[name][at] *= 1.25
        assert expectation.judge(wrong, diagnose=False).output == name


def test_atomic_sums_pass_only_if_they_are_declared():
    b = problem(Case(600, 16, 16, 1, 1, ranks=(4,), assignment="single", backward=True))
    found = found_by(CORRECT["atomics-trainer"], b)
    assert judge_gradients(b.layer, b.grad_output, found).status == "fail"
    declared = Precision(backward={"gradient_sum"})
    assert judge_gradients(b.layer, b.grad_output, found, Precision.from_dict(declared.to_dict()))
    assert declared.looser_than(Precision()) == ["its backward pass rounds at gradient_sum too"]


def test_the_assertion_takes_a_function_of_ones_own_tensors():
    p, right = build(SMALL), load_target("stock-linear")
    assert_gradients(right, p, base_gradients=True)
    with pytest.raises(AssertionError, match="No gradient reached topk_weights"):
        assert_gradients(lambda p: right(replace(p, topk_weights=p.topk_weights.detach())), p)
    with pytest.raises(InputError, match="'lora_a' is none of the problem's"):
        judge_gradients(p, p.x, {"lora_a": p.x})
    assert not p.x.requires_grad


def hooked(change):
    def layer(p):
        output = load_target("stock-linear")(p)
        output.register_hook(change)
        return output

    return layer


def sets_its_gradient(p):
    own = p.x.detach().requires_grad_()
    own.register_hook(lambda gradient: setattr(p.x, "grad", gradient.clone()))
    return load_target("stock-linear")(replace(p, x=own))


def reads_its_gradient(misread):
    class Misread(torch.autograd.Function):
        @staticmethod
        def forward(_, output):
            return output.clone()

        @staticmethod
        def backward(_, gradient):
            return misread(gradient)

    return lambda p: Misread.apply(load_target("stock-linear")(p))


def assumes_dense_rows(gradient):
    return gradient.as_strided(gradient.shape, (gradient.shape[1], 1)) if gradient.stride(1) == 1 else gradient


def trains_only_with_x(p):
    with torch.set_grad_enabled(p.x.requires_grad):
        return load_target("stock-linear")(p)


def skips_untrained_adapters(p):
    used = p.with_projections(lambda _, q: q if q.lora_b.any() else replace(q, lora_b=q.lora_b.detach()))
    return load_target("stock-linear")(used)


class PacksOnce:
    def __init__(self, p):
        self.packed = p.with_projections(lambda _, q: replace(q, lora_b=q.lora_b.clone())).projections

    def set_adapters(self, p):
        pass

    def __call__(self, p):
        return load_target("stock-linear")(p.with_projections(lambda name, _: self.packed[name]))


@pytest.mark.parametrize(
    ("target", "cause", "words"),
    [
        (reads_its_gradient(assumes_dense_rows), "gradient strides", "further apart than H"),
        (reads_its_gradient(lambda g: g * all(g.stride())), "gradient strides", "strides of zero"),
        (trains_only_with_x, "frozen inputs", "frozen. No gradient reached down.lora_b"),
        (PreparedTarget(PacksOnce), "stale state", "as an optimizer does"),
        (skips_untrained_adapters, "no gradient", "with B at zero"),
    ],
)
def test_what_only_a_training_loop_shows_is_caught(target, cause, words, device):
    assert run_case(SMALL, as_target(target), device).status == "pass"
    result = run_case(replace(SMALL, calls=(7,)), as_target(target), device)
    assert (result.status, result.signature) == ("fail", cause)
    with pytest.raises(AssertionError, match=words):
        assert_gradients(target, build(SMALL, device))


def test_a_models_layer_goes_through_a_training_loop_on_few_tokens():
    cases = plan(Pins.of(backward=True, tokens=8192), "cpu", "olmoe").cases
    assert [(case.tokens, case.calls) for case in cases] == [(8192, ()), (9, (9,))]


def test_the_grad_of_one_a_for_gate_and_up_counts_once():
    b = problem(replace(SMALL, shared_a=True))
    found = found_by(Trainer, b)
    p = replace(b.layer, up=replace(b.layer.up, lora_a=b.layer.gate.lora_a), shared_a=False)
    whole = found["gate.lora_a"].float() + found["up.lora_a"]
    assert judge_gradients(p, b.grad_output, found)
    assert judge_gradients(p, b.grad_output, found | {"gate.lora_a": whole, "up.lora_a": whole})
    assert judge_gradients(p, b.grad_output, found | {"up.lora_a": found["gate.lora_a"]}).status == "fail"


def test_an_adapter_on_down_alone_is_not_taken_for_an_untrained_one():
    def emptied(name, q):
        return q if name == "down" else replace(q, lora_a=q.lora_a * 0, lora_b=q.lora_b * 0)

    assert_gradients(load_target("stock-linear"), build(SMALL).with_projections(emptied))


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (hooked(torch.Tensor.zero_), "changed its input grad_output"),
        (lambda p: load_target("stock-linear")(p) + 100, "The forward pass is wrong"),
        (sets_its_gradient, "One pass is right, but not the sum of two"),
    ],
)
def test_the_assertion_sees_all_that_check_does(layer, words):
    with pytest.raises(AssertionError, match=words):
        assert_gradients(layer, build(SMALL))


def test_a_b_of_zeros_shows_nothing_of_a():
    b = problem(SMALL)
    b = replace(b, layer=b.layer.with_projections(lambda _, q: replace(q, lora_b=q.lora_b * 0)))
    assert str(judge_gradients(b.layer, b.grad_output, found_by(Trainer, b))).startswith("inconclusive: B is zero")


def test_the_callers_autocast_loosens_nothing_and_wider_gradients_are_taken():
    b = problem(replace(SMALL, dtype="float16"))
    right = {name: each.float() for name, each in found_by(Trainer, b).items()}
    with torch.autocast("cpu", torch.bfloat16):
        assert judge_gradients(b.layer, b.grad_output, right)
        verdict = judge_gradients(b.layer, b.grad_output, {name: each * 1.004 for name, each in right.items()})
    assert verdict.status == "fail"


def test_a_target_with_no_backward_pass_fails_and_a_wrong_forward_pass_is_named(device):
    right = load_target("stock-linear")
    assert run_case(SMALL, FunctionTarget(lambda p: right(p).detach()), device).signature == "no gradient"
    assert run_case(SMALL, FunctionTarget(lambda p: 2 * right(p)), device).reason.startswith("The forward pass is")


def test_a_failing_rank_is_named(device):
    result = run_case(replace(SMALL, split=Split(ep=2)), FAULTS["remote-weight-gradients-unwritten"].target, device)
    assert result.reason.startswith("Rank 0 of 2 (experts 0-1): The gradient of topk_weights is not finite")


@pytest.mark.parametrize("changes", [{"relations": True}, {"input_quantization": "fp8-token"}, {"values": "exact"}])
def test_what_has_no_backward_pass_is_refused(changes):
    with pytest.raises(InputError, match="backward"):
        Case(4, 32, 32, 2, 1, backward=True, **changes)


def test_every_case_of_a_backward_run_has_a_backward_pass():
    supports, pins = load_target("stock-linear").supports, Pins.of(base_gradients=True)
    drawn = [numbered_case(Space(supports, pins), "small", 0, number) for number in range(20)]
    in_a_suite = Suite("", pins, 0, None, 1).cases(("standard", 1), supports)
    assert all(case.base_gradients for case in (*plan(pins, "cpu", supports=supports).cases, *drawn, *in_a_suite))
    with pytest.raises(InputError, match="the route stage does not have"):
        plan(Pins.of(backward=True), "cpu", supports=load_target("optimized-route").supports)


def test_a_trainer_gets_cases_with_one_adapter_and_no_skips():
    supports, pins = replace(Supports.everything(), one_adapter=True), Pins.of(backward=True)
    drawn = [numbered_case(Space(supports, pins), "small", 0, number) for number in range(20)]
    on_a_model = plan(pins, "cpu", "olmoe", supports=supports).cases
    standard = plan(pins, "cpu", supports=replace(supports, weight_formats=("plain",))).cases
    cases = [*drawn, *on_a_model, *(case for case in standard if case.weight_format == "plain")]
    assert {(case.slots, case.assignment, case.disabled) for case in cases} == {(1, "single", ())}
    assert "one adapter" in supports.refusal(SMALL)


def test_gradients_from_a_file_are_judged(tmp_path):
    exchange.export(SMALL, tmp_path / "case.safetensors")
    b, path = problem(SMALL), tmp_path / "out.safetensors"
    assert torch.equal(load_file(tmp_path / "case.safetensors")["grad_output"], b.grad_output)
    judge = functools.partial(exchange.judge_file, SMALL, path, Precision(), torch.device("cpu"))
    output = {"output": Trainer(b.layer)(b.layer)}
    for name, status in (("trainer", "pass"), ("x-lacks-the-adapters", "fail")):
        found = found_by(CORRECT.get(name) or FAULTS[name].layer, b)
        save_file(output | {f"grad.{key}": each for key, each in found.items()}, path)
        assert judge().status == status
    save_file(output, path)
    with pytest.raises(InputError, match=r"it lacks grad\.down\.lora_a"):
        judge()


def test_a_campaign_finds_shrinks_and_reports_a_wrong_gradient(moecheck, tmp_path):
    arguments = ("--backward", "--slots", 2, "--tokens", 9, "--max-cases", 4, "--workers", 1, "--out", "run")
    done = moecheck("fuzz", "--target", f"{PLANTED}:x-lacks-the-adapters", *arguments, "--shrink-time", 60)
    assert done.returncode == 1, done.stderr
    (finding,) = (json.loads(path.read_text()) for path in (tmp_path / "run/failures").iterdir())
    assert (finding["signature"], finding["case"]["tokens"]) == ("adapter path missing", 1)
    assert finding["case"]["backward"]
    assert moecheck("report", "run", "--no-planted", "--out", "report").returncode == 0
    assert "The gradient of x is wrong" in (tmp_path / "report/report.md").read_text()
