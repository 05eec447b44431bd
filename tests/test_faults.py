"""The quick form of `moecheck faults`: every planted fault is caught, and no correct kernel is."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, Precision, build, judge
from moecheck.core.target import PreparedTarget
from moecheck.fuzz.faults import FAULTS, measuring
from moecheck.fuzz.faults.full_model import FullStepwise
from moecheck.fuzz.faults.in_triton import TritonLayer
from moecheck.fuzz.faults.model import Model
from moecheck.fuzz.faults.sampling import HOSTILE, ORDINARY
from moecheck.fuzz.faults.tallies import Detection
from moecheck.harness.run_case import run_case
from moecheck.inputs.generate import later_call
from moecheck.runs.planning import small_check_cases
from moecheck.runs.standard import STANDARD_CASES

SMALL_FIRST = sorted(STANDARD_CASES, key=lambda case: (case.tokens + case.experts) * case.hidden * case.intermediate)


@pytest.mark.parametrize("name", FAULTS)
def test_the_cases_of_check_catch_it_and_name_no_wrong_cause(name, device):
    fault = FAULTS[name]
    if not measuring.runs_on(fault, device.type):
        pytest.skip(f"needs: {fault.needs}")
    cases = dict.fromkeys((*SMALL_FIRST, *small_check_cases(fault.layer.supports)))
    results = (measuring.on_cases(name, (case,), str(device))[0] for case in cases)
    found = Detection.of(fault, [next(result for result in results if result.is_failure)])
    assert not found.wrong


@pytest.mark.parametrize("twin", [FullStepwise, TritonLayer])
def test_the_kernels_that_faults_are_planted_in_are_right(twin, device, budget):
    target = PreparedTarget(twin, twin.supports, deterministic=True)
    cases = [case for case in SMALL_FIRST if not twin.supports.refusal(case)]
    if twin is TritonLayer and device.type == "cpu":  # the interpreter takes a minute over the rest
        cases = cases[:14]
    results = [run_case(case, target, device, budget) for case in cases]
    assert [str(each.case) + each.reason for each in results if each.status != "pass"] == []


@pytest.mark.parametrize("first", range(2_000_000, 2_000_090, 45))
def test_no_correct_kernel_is_rejected(first, device):
    judged = [each for seed in range(first, first + 45) for each in measuring.on_correct_kernels(seed, str(device))]
    assert {each.family for each in judged} == {ORDINARY, *HOSTILE}
    assert [each for each in judged if each.status == "fail"] == []
    assert all(each.status == "pass" for each in judged if each.family == ORDINARY)


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize(
    ("name", "words"), [("adapter-one-percent-large", "scaled by 1.01"), ("truncating-cast", "casts that truncate")]
)
def test_a_bias_far_below_the_noise_is_caught_in_bfloat16(name, words, seed, device):
    p = build(Case(64, 512, 512, 4, 2, ranks=(16,), assignment="single", seed=seed), device)
    verdict = judge(p, FAULTS[name].layer(p)(p))
    assert verdict.status == "fail"
    assert words in verdict.reason


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("down-adapter-dropped", {}, "base tokens are right. The error equals the missing down adapter term"),
        ("down-adapter-dropped", {}, "first stage that departs is down; hidden is right"),
        ("up-adapter-twice", {}, "up adapter term counted twice"),
        ("disabled-slot-applied", {"disabled": (1,)}, "those of adapter slot 1; base tokens are right. They got the"),
        ("output-left-sorted-by-slot", {}, "right answers of other tokens"),
        ("adapter-through-bfloat16", {"dtype": "float16"}, "intermediates in bfloat16"),
        ("up-uses-gates-a", {}, "first stage that departs is up"),
        ("stale-token-map", {"relations": True}, "something old is kept"),
        ("mask-by-multiplying", {"relations": True}, "in which token 12 is NaN"),
    ],
)
def test_the_diagnosis_reads_as_a_sentence(name, changes, words, device):
    (result,) = measuring.on_cases(name, (replace(Case(24, 96, 64, 4, 2, ranks=(8, 8)), **changes),), str(device))
    assert words in result.reason


@pytest.mark.parametrize("seed", [1_001_980, 1_004_113, 1_014_010, 1_014_430, 1_010_633])
def test_constants_near_a_power_of_two_and_a_noisy_gate_near_its_bend_raise_no_alarm(seed, device):
    assert [each for each in measuring.on_correct_kernels(seed, str(device)) if each.status == "fail"] == []


def test_a_kernel_that_rounds_once_more_than_half_the_witnesses_raises_no_alarm(device):
    class Lean(Model):
        rounds = frozenset({"hidden", "down"})

    p = build(Case(1024, 16, 15, 1, 1, "float16", activation="gelu", values="positive"), device)
    assert judge(p, Lean(p)(p), Precision(Lean.rounds)).status == "pass"


class OneByOne(Model):
    """A float32 kernel on a GPU's ordinary cores: the adapter's products are added onto the finished base."""

    def matmul(self, v, w, total=0):
        for n in range(v.shape[1]):
            total = (v[:, n, None].double() * w[:, :, n] + total).float()
        return total

    def project(self, name, v, batch):
        base, (a, b) = self.base(name, v, batch), self.factors(name, batch)
        return torch.where(batch.slot[:, None] >= 0, self.matmul(self.shrink(v, a), b, base), base)


def test_equal_products_that_round_one_way_for_some_tokens_and_the_other_for_others_raise_no_alarm(device):
    case = Case(63, 128, 1, 64, 2, "float32", activation="gelu", bias=True, ranks=(256,), assignment="last")
    case = replace(case, routing="skewed", values="constant", seed=33960, calls=(17, 127, 127), shared_a=True)
    p = later_call(case, build(case, device), 2)
    assert judge(p, OneByOne(p)(p)).status == "pass"
    more = replace(p, down=replace(p.down, lora_b=p.down.lora_b * 1.01))
    assert judge(p, OneByOne(more)(more)).status == "fail"


@pytest.mark.parametrize("values", ["faint", "constant"])
@pytest.mark.parametrize("ranks", [(), (256,)])
def test_products_added_one_by_one_onto_a_large_accumulator_raise_no_alarm(values, ranks, device):
    class OneAccumulator(Model):
        def project(self, name, v, batch):
            total, factors = self.bias(name, batch), [(v, self.weights[name][batch.expert])]
            if ranks:
                a, b = self.factors(name, batch)
                factors.append((self.shrink(v, a), b))
            for rows, w in factors:
                for n in range(rows.shape[1]):
                    total = (total.double() + rows[:, n, None].double() * w[:, :, n]).float()
            return total

    p = build(
        Case(
            97,
            64,
            256 if not ranks else 32,
            1,
            1,
            "float32",
            bias=True,
            ranks=ranks,
            assignment="single",
            values=values,
        ),
        device,
    )
    assert judge(p, OneAccumulator(p)(p)).status == "pass"


@pytest.mark.parametrize(
    ("name", "case", "causes"),
    [
        ("bias-outside-routing-weight", Case(17, 64, 32, 4, 2, bias=True, values="zeros"), {"routing weight"}),
        ("weights-of-a-token-reversed", Case(17, 64, 32, 4, 2, values="zeros"), {"", "routing weight"}),
        (
            "hidden-takes-scale-of-x",
            Case(7, 64, 32, 4, 2, input_quantization="nvfp4", values="cancelling"),
            {"input quantization"},
        ),
        (
            "scales-not-powers-of-two",
            Case(7, 64, 32, 4, 2, input_quantization="fp8-group-ue8m0", values="constant"),
            {""},
        ),
    ],
)
def test_zero_weights_and_flipped_codes_give_no_false_cause(name, case, causes):
    (result,) = measuring.on_cases(name, (case,), "cpu")
    assert result.status == "fail"
    assert result.signature in causes
