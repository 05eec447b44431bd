from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, Precision, Supports, assert_correct, build, expect, judge, reference
from moecheck.core.formats.fp8 import FP8_FORMATS
from moecheck.fuzz.faults.correct import Eager, Fused
from moecheck.oracle import expectation as oracle_layer
from moecheck.oracle.statistics import FALSE_ALARM_RATE, group_limits
from moecheck.oracle.verdict import name_indices
from moecheck.runs.standard import STANDARD_CASES
from moecheck.targets.torch_loop import TorchLoop

CASE = Case(24, 128, 96, 4, 2, bias=True, ranks=(8, 4))


@pytest.fixture(scope="module")
def p(device):
    return build(CASE, device)


@pytest.fixture(scope="module")
def expectation(p):
    return expect(p)


@pytest.mark.parametrize("case", [case for case in STANDARD_CASES if not Supports().refusal(case)], ids=str)
def test_eager_torch_passes_and_the_budget_is_not_slack(case, device):
    p = build(case, device)
    out = TorchLoop(p)(p)
    assert_correct(out, p)
    verdict = judge(p, out, Precision(Eager.rounds))  # the default also allows for what torch may do, and seldom does
    if case.tokens and case.local_experts is None and case.dtype != "float32" and case.values != "faint":
        assert 0.4 < verdict.rms_z < 0.9


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.5])
def test_one_bad_element_names_its_token(value, p, expectation):
    out = TorchLoop(p)(p)
    out[13, 77] += value
    verdict = expectation.judge(out)
    assert (verdict.status, verdict.tokens) == ("fail", (13,))


def test_a_row_that_is_only_noisy_is_seen(p, expectation):
    out = expectation.truth.clone()
    out[5] += 3 * expectation.sigma[5] * torch.tensor([1, -1], device=out.device).repeat(64)
    verdict = expectation.judge(out.to(p.x.dtype))
    assert (verdict.status, verdict.tokens) == ("fail", (5,))
    assert verdict.max_z < 5


def test_a_token_whose_routing_weights_are_zero_is_judged():
    p = build(Case(6, 192, 256, 4, 1))
    p.topk_weights[4] = 0
    out = TorchLoop(p)(p)
    assert judge(p, out)
    out[4] = 0.05 * out[3]
    assert judge(p, out).tokens == (4,)


def test_a_loud_token_does_not_hide_a_quiet_one(p):
    x = p.x.clone()
    x[0] *= 6000
    loud = replace(p, x=x)
    out = TorchLoop(loud)(loud)
    assert judge(loud, out)
    out[9] *= 1.1
    assert judge(loud, out).tokens == (9,)


def test_a_target_is_held_to_its_contract(p):
    fused = Precision(rounds=())
    assert judge(p, reference.layer(p).to(p.x.dtype), fused)
    assert judge(p, TorchLoop(p)(p), fused).status == "fail"
    with pytest.raises(InputError, match="rounds must be a set of places"):
        Precision(rounds={"everywhere"})


@pytest.mark.parametrize("change", [lambda out: out.float(), lambda out: out[1:], lambda out: None, lambda out: (out,)])
def test_an_output_of_the_wrong_form_fails(change, p, expectation):
    assert expectation.judge(change(TorchLoop(p)(p))).test == "form"


def test_an_adapter_too_small_to_see_is_inconclusive(p):
    faint = replace(p, **{name: replace(q, lora_b=q.lora_b * 2**-16) for name, q in p.projections.items()})
    verdict = judge(faint, TorchLoop(faint)(faint))
    assert (verdict.status, bool(verdict)) == ("inconclusive", False)
    assert "without adapters" in verdict.reason


def test_underflow_and_overflow_are_inconclusive(device):
    p = build(Case(8, 64, 64, 4, 2, "float16"), device)
    tiny, huge = replace(p, x=p.x * 2**-14), replace(p, x=p.x.clone())
    assert "zeros would pass" in judge(tiny, torch.zeros_like(p.x)).reason
    huge.x[3] *= 6000
    out = TorchLoop(huge)(huge)
    assert "overflow or meet NaN on tokens 3;" in judge(huge, out).reason
    out[4] = 0
    assert judge(huge, out).tokens == (4,)


def test_tokens_outside_the_witnesses_sample_are_judged_too(p, monkeypatch):
    for limits in (oracle_layer.WITNESS_ELEMENTS, oracle_layer.BUDGET_ELEMENTS):
        monkeypatch.setitem(limits, p.x.device.type, 2048)
    expectation, out = expect(p), TorchLoop(p)(p)
    assert 11 not in expectation.sample
    assert expectation.judge(out)
    out[11] *= 1.1
    assert expectation.judge(out).tokens == (11,)


def test_indices_are_named_in_runs():
    assert name_indices([0, 1, 2, 5, 7, 8]) == "0-2, 5, 7-8"
    assert name_indices(range(0, 100, 2), most=2) == "0, 2, …"


def test_assert_correct_raises_for_all_but_a_pass(p):
    out = TorchLoop(p)(p)
    assert_correct(out, p)
    with pytest.raises(AssertionError, match="missing adapter term"):
        assert_correct(TorchLoop(p.without_adapters())(p), p)
    silent = replace(p, **{name: replace(q, lora_b=q.lora_b * 2**-16) for name, q in p.projections.items()})
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_correct(TorchLoop(silent)(silent), silent)


def test_a_kernel_that_merges_adapters_must_declare_it(device):
    p = build(Case(48, 256, 256, 2, 1, ranks=(8,), assignment="single"), device)
    merged = replace(
        p.without_adapters(),
        **{
            name: replace(
                q.without_adapters(), weight=(q.weight + q.lora_b[0].float() @ q.lora_a[0].float()).to(p.x.dtype)
            )
            for name, q in p.projections.items()
        },
    )
    out = reference.layer(merged).to(p.x.dtype)
    assert judge(p, out, Precision(rounds={"merged_weight"}))
    assert judge(p, out, Precision(rounds=())).status == "fail"


@pytest.mark.parametrize("eigenvalues", [[1.0] * 400, [30.0] + [1.0] * 100, [5.0] * 8], ids=["flat", "spike", "few"])
def test_group_limits_lie_just_above_the_true_quantile(eigenvalues):
    spectrum, generator = torch.tensor(eigenvalues, dtype=torch.float64), torch.Generator().manual_seed(0)
    z = torch.randn(200, 64, len(spectrum), generator=generator, dtype=torch.float64) * spectrum.sqrt()
    limits = group_limits(z @ z.mT, 1)

    def tail(x):  # the saddle-point approximation, on the true spectrum
        s = torch.linspace(0.01, 0.999, 500, dtype=torch.float64)[:, None] / (2 * spectrum.max())
        exponent, at = (-(1 - 2 * s * spectrum).log().sum(1, keepdim=True) / 2 - s * x).min(0)
        curvature = (2 * (spectrum / (1 - 2 * s[at] * spectrum)).square()).sum(1)
        return exponent.exp() / (s[at, 0] * (2 * torch.pi * curvature).sqrt())

    assert tail(limits).median() < FALSE_ALARM_RATE / 7 < tail(0.7 * limits).median()


@pytest.mark.parametrize("weight_format", FP8_FORMATS)
def test_a_probe_sees_one_wrong_fp8_weight_that_statistics_cannot(weight_format, device):
    verdicts = {}
    for values in ("unit", "exact"):
        p = build(Case(160, 160, 144, 1, 1, weight_format=weight_format, fp8_activations=True, values=values), device)
        assert judge(p, Fused(p)(p))
        weight = p.down.weight.float()
        weight[0, 7, -1] *= 1.25
        broken = replace(p, down=replace(p.down, weight=weight.to(p.down.weight.dtype)))
        verdicts[values] = judge(p, Fused(broken)(broken))
    assert (verdicts["unit"].status, verdicts["exact"].status) == ("pass", "fail")
    assert "only in column 7" in verdicts["exact"].reason


def test_no_cause_is_fitted_to_an_error_that_is_alike_in_all_columns(device):
    p = build(Case(4, 32, 32, 2, 1, activation="swiglu_oai", values="constant"), device)
    verdict = judge(p, (1.3 * reference.layer(p)).bfloat16())
    assert (verdict.status, verdict.cause) == ("fail", "")
