"""Activations are values: the built-in ones, and any torch function of the user's."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

from moecheck import Activation, Case, InputError, Precision, Supports, Unsupported, build, judge, optimized, reference
from moecheck.core.activation_steps import run_steps
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.targets.stock import LINEAR
from tests.commands import results
from tests.own_activation import soft_capped

CASE = Case(24, 96, 64, 4, 2, bias=True, ranks=(8,))
TARGETS = Path(__file__).with_name("own_activation.py")


def gelu_by_hand(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


OWN = {
    "soft_capped": soft_capped,
    "gelu_by_hand": gelu_by_hand,
    "mish": lambda x: x * torch.tanh(functional.softplus(x)),
    "leaky": lambda gate, up: torch.where(gate > 0, gate, 0.1 * gate) * up.clamp(-1.5, 1.5),
    "by_exp": lambda gate, up: gate / (1 + torch.exp(-1.702 * gate)) * up,
    "module": torch.nn.GELU(),
    "built_in": torch.sigmoid,
    "identity": lambda x: x,
}


@pytest.mark.parametrize("name", ALL_ACTIVATIONS)
def test_the_traced_steps_compute_the_formula(name):
    f, (gate, up) = Activation(name), 4 * torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0)).double()
    traced = run_steps(f, gate, up, lambda step, values: step(values))
    torch.testing.assert_close(traced, f.gating(gate, up), rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", OWN)
def test_a_torch_function_passes_step_by_step_and_another_formula_fails(name, dtype, device):
    p = replace(build(replace(CASE, dtype=dtype), device), activation=OWN[name])
    assert judge(p, LINEAR(p)).status == "pass"
    verdict = judge(p, LINEAR(replace(p, activation="swiglu_oai")))
    assert (verdict.status, verdict.cause) == ("fail", "activation")


def test_a_function_of_one_tensor_serves_an_ungated_expert():
    p = build(replace(CASE, activation="relu2_no_mul"))
    own = replace(p, activation=lambda x: x.relu() ** 2)
    assert not own.activation.gated
    assert torch.equal(reference.layer(own), reference.layer(p))


def test_the_steps_of_ones_own_activation_are_held_to_the_contract():
    p = replace(build(replace(CASE, dtype="float32")), activation=gelu_by_hand)
    outer = replace(p, activation=lambda gate, up: gelu_by_hand(gate.bfloat16()).double() * up)
    stepwise = reference.layer(outer).float()
    assert judge(p, stepwise, Precision({"gate_up", "activation"}, "bfloat16")).status == "pass"
    assert judge(p, stepwise, Precision({"weighted"}, "float16")).status == "fail"


def test_tanh_gelu_and_exact_gelu_are_told_apart(device):
    exact, tanh = (build(replace(CASE, dtype="float32", activation=name), device) for name in ("gelu", "gelu_tanh"))
    assert judge(tanh, optimized.layer(tanh)).status == "pass"
    assert judge(tanh, LINEAR(replace(tanh, activation=gelu_by_hand))).status == "pass"
    assert "tanh approximation" in judge(exact, LINEAR(tanh)).reason
    assert "is gelu, not gelu_tanh" in judge(tanh, LINEAR(exact), Precision(rounds=())).reason


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.float().sigmoid().double(), "keep the dtype"),
        (lambda x: x.softmax(-1), "elementwise"),
        (lambda x: x - x.mean(), "shape at each step"),
        (lambda x: (x + 1).relu_(), "none in place"),
        (lambda x: x if x.sum() > 0 else -x, "use torch.where"),
    ],
)
def test_a_function_that_cannot_be_judged_is_refused_with_the_cause(function, message):
    p = replace(build(CASE), activation=function)
    with pytest.raises(InputError, match=message):
        judge(p, p.x)


def test_nothing_falls_through_to_another_formula():
    with pytest.raises(InputError, match="must be one of"):
        Activation("swish")
    with pytest.warns(UserWarning, match="silu has no limit"):
        Activation("silu", limit=1)
    with pytest.raises(InputError, match="load the target"):
        build(replace(CASE, activation="own:never_declared"))
    with pytest.raises(Unsupported, match="no own:soft_capped"):
        optimized.layer(replace(build(CASE), activation=soft_capped))


def test_an_activation_can_be_compiled_whole():
    f, x = Activation("swiglu_oai"), torch.linspace(-9, 9, 8)
    assert torch.equal(torch.compile(lambda x: f(x, x), backend="eager", fullgraph=True)(x), f(x, x))


@pytest.mark.slow
def test_a_target_that_declares_its_own_is_fuzzed_with_it(moecheck, tmp_path):
    options = ("--device", "cpu", "--no-steer", "--max-cases", 8, "--workers", 1, "--shrink-time", 5)
    assert moecheck("fuzz", "--target", f"{TARGETS}:right", *options, "--out", "right").returncode == 0
    assert {each["case"]["activation"] for each in results(tmp_path / "right")} == {"own:soft_capped"}
    wrong = moecheck("fuzz", "--target", f"{TARGETS}:uncapped", *options, "--out", "wrong")
    assert wrong.returncode == 1
    assert "silu, not own:soft_capped" in " ".join(wrong.stdout.split())


def test_two_functions_of_one_name_are_two_activations():
    def capped_at(cap):
        def capped(gate, up):
            return functional.silu(gate.clamp(max=cap)) * up

        return capped

    names = Supports(activations=[capped_at(0.5), capped_at(100)]).activations
    assert names == ("own:capped", "own:capped_2")
    assert Supports(activations=[capped_at(100)]).activations == names[1:]
    problems = [build(replace(CASE, activation=name)) for name in names]
    assert [judge(p, LINEAR(replace(p, activation=capped_at(100)))).status for p in problems] == ["fail", "pass"]


def test_a_function_that_needs_a_third_argument_is_refused():
    with pytest.raises(InputError, match="needs 3 arguments"):
        Activation.of(lambda gate, up, cap: gate.clamp(max=cap) * up)


@pytest.mark.parametrize("seed", [0, 2, 6])
@pytest.mark.parametrize("used", ["silu", "gelu"])
def test_a_loud_token_that_lost_its_clamp_does_not_hide_which_curve_was_used(used, seed):
    def clamped(gate, up):
        return functional.silu(gate.clamp(max=10)) * up.clamp(-10, 10)

    p = build(Case(24, 64, 64, 4, 2, values="loud_token", seed=seed))
    verdict = judge(replace(p, activation=clamped), LINEAR(replace(p, activation=used)))
    assert verdict.explanation == f"The activation is {used}, not own:clamped."
