"""What stock libraries do is within the default contract, and outside one that leaves it out."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, Precision, build, expect, judge
from moecheck.core.precision import USUAL_PLACES
from moecheck.fuzz.faults.correct import SerialSplitK, TanhSigmoid
from moecheck.inputs.generate import later_call
from moecheck.oracle import statistics
from moecheck.runs import real_kernels
from moecheck.targets import stock
from moecheck.targets.torch_loop import TorchLoop

SPLIT_BY_CUBLAS = [
    Case(2, 256, 33, 1, 1, bias=True, values="cancelling", seed=56299),
    Case(17, 512, 65, 1, 1, "float16", values="cancelling", seed=21159),
]


def without(*places):
    return Precision(set(USUAL_PLACES) - set(places))


@pytest.mark.parametrize("case", SPLIT_BY_CUBLAS, ids=str)
def test_split_k_in_16_bits_passes_unless_the_contract_leaves_it_out(case, device):
    p = build(case, device)
    assert judge(p, TorchLoop(p)(p)).status == "pass"
    assert judge(p, SerialSplitK(p)(p)).status == "pass"
    assert judge(p, SerialSplitK(p)(p), without("split_k")).status == "fail"


def test_equal_rows_of_a_weight_share_their_split_k_error(device):
    case = Case(65, 128, 192, 33, 2, ranks=(1, 16), values="constant", seed=33725, negative_ids=True, calls=(0, 32))
    p = later_call(case, build(case, device), 1).select(slice(24, 32))
    assert judge(p, stock.SPLIT_K(p)).status == "pass"
    assert judge(p, stock.SPLIT_K(p), without("split_k")).status == "fail"


@pytest.mark.gpu
def test_cublas_passes_on_a_long_sum_among_subnormals(device):
    p = build(Case(97, 7168, 2049, 1, 1, "float16", bias=True, values="faint", seed=58883), device)
    assert judge(p, TorchLoop(p)(p)).status == "pass"


@pytest.mark.parametrize(("tokens", "bias", "seed"), [(1, True, 52478), (9, True, 0), (64, False, 1)])
def test_a_sigmoid_from_tanh_passes_where_it_cancels(tokens, bias, seed, device):
    class ExactTanh(TanhSigmoid):
        def sigmoid(self, argument):
            return (1 + torch.tanh(argument / 2)) / 2

    case = Case(tokens, 32, 1, 3, 1, "float32", activation="swiglu_oai", bias=bias, values="heavy_tails", seed=seed)
    p = build(case, device)
    assert judge(p, TanhSigmoid(p)(p)).status == "pass"
    assert judge(p, ExactTanh(p)(p), without("approximate_tanh")).status == "pass"
    assert judge(p, ExactTanh(p)(p), without("approximate_tanh", "tanh_sigmoid")).status == "fail"


def test_the_hardwares_tanh_fails_a_contract_that_leaves_it_out(device):
    p = build(Case(8, 64, 64, 2, 1, "float32"), device)
    assert judge(p, TanhSigmoid(p)(p)).status == "pass"
    assert judge(p, TanhSigmoid(p)(p), without("approximate_tanh")).status == "fail"


def test_tokens_whose_errors_all_underflow_leave_the_limits_finite(device):
    case = Case(256, 32, 1, 17, 1, "float16", activation="swiglu_oai", routing="skewed", values="heavy_tails")
    p = build(replace(case, seed=37494), device)
    for precision in (Precision(), without("approximate_tanh", "tanh_sigmoid")):
        assert judge(p, TorchLoop(p)(p), precision).status == "pass"


def test_a_limit_that_is_not_finite_neither_fails_nor_passes(monkeypatch):
    p = build(Case(4, 32, 32, 2, 1))
    monkeypatch.setattr(statistics, "group_limits", lambda grams, _: torch.full(grams.shape[:1], torch.nan))
    monkeypatch.setattr(statistics, "least_group_limits", lambda means, *_: means * torch.nan)
    expectation = expect(p)
    assert expectation.judge(TorchLoop(p)(p)).status == "inconclusive"
    assert expectation.judge(torch.zeros_like(p.x)).status == "fail"


def test_stock_kernels_pass_campaign_cases(device, budget):
    jobs = [job for job in real_kernels.jobs(range(1000001, 1000007), device.type) if "stock-linear" in job.kernels]
    outcomes = [each for job in jobs for each in real_kernels.on_real_kernels(job, str(device), budget.limit)]
    assert len(outcomes) >= 18
    assert [(each.kernel, each.result.reason) for each in outcomes if each.result.is_failure] == []
