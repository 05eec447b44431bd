"""One bug is one finding, with the condition that sets it apart and no cause that is not true."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, Supports, build, reference
from moecheck.fuzz.faults import FAULTS
from moecheck.fuzz.findings import Findings
from moecheck.fuzz.investigating import findings_among
from moecheck.fuzz.wording import in_words
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.records.finding import Finding
from moecheck.records.result import Result
from tests import ordinary_targets
from tests.scripted import campaign, passes

CPU = torch.device("cpu")
ROOMY = Case(24, 160, 128, 4, 2, "float16")


def findings(target, cases):
    def run(case, detail="cause"):
        return run_case(case, target, CPU, detail=detail)

    return findings_among(map(run, cases), run, target.supports, 600)


def placed(function, case=ROOMY):
    return run_case(case, as_target(function), CPU, detail="place")


@pytest.mark.parametrize(
    ("fails", "words"),
    [
        (lambda c: c.slots and c.dtype == "float16", "with adapters, in float16"),
        (lambda c: c.tokens == 1, "with T ≤ 1"),
        (lambda c: c.intermediate % 64, "where I is no multiple of 64"),
        (lambda c: c.hidden % 64 or c.intermediate % 64, "where H or I is no multiple of 64"),
        (lambda c: c.weight_format.startswith("fp8-b"), "with fp8-block or fp8-block-ue8m0 weights"),
        (lambda c: c.rank > 64 and c.bias, "with biases, with adapters, with LoRA rank ≥ 65"),
        (lambda c: c.has_expert_map, "with an expert map"),
    ],
)
def test_a_finding_says_what_its_cases_have_in_common(fails, words, tmp_path):
    def outcome(case):
        return Result(case, "fail", budget_used=50) if fails(case) else passes(case)

    (finding,) = campaign(tmp_path, outcome, 100).account.findings.found
    assert finding.condition == f"fails only {words}"
    assert finding.cases == len(finding.members) > 1


def test_one_bug_with_several_ways_in_and_causes_that_do_not_hold_is_one_finding(tmp_path):
    def outcome(case):
        cause = f"term {case.seed % 3} scaled"
        return Result(case, "fail", signature=cause, budget_used=50) if case.tokens * case.top_k > 64 else passes(case)

    (finding,) = campaign(tmp_path, outcome, 100).account.findings.found
    assert finding.result.signature == ""


def test_alternatives_are_worded_by_what_they_share():
    wide = [{"slots": {"min": 1}, name: {"min": 65}} for name in ("hidden", "intermediate")]
    assert in_words(wide) == "fails only with adapters, and with H ≥ 65 or with I ≥ 65"
    assert in_words([{"tokens": {"min": n}, "top_k": {"min": 64 // n}} for n in (8, 16, 32)]) == (
        "fails only with T ≥ 8, with k ≥ 2"
    )
    assert in_words([{}, {"bias": True}]) == ""


def test_three_bugs_with_no_known_cause_are_three_findings_that_say_where_they_lie():
    changes = ({"ranks": (1,)}, {"bias": True}, {"hidden": 33}, {"ranks": (8,), "bias": True, "hidden": 47})
    cases = [replace(Case(3, 32, 32, 2, 1), **each) for each in changes]
    found = {each.condition: each.result for each in findings(as_target(ordinary_targets.three_bugs), cases)}
    assert {result.signature for result in found.values()} == {""}
    assert "when gate's adapter is zero" in found.pop("fails only with adapters").reason
    assert "when up's bias is zero" in found.pop("fails only with biases").reason
    assert "already there before the down projection" in found.pop("fails only where H is no multiple of 16").reason
    assert not found


def test_bugs_in_different_dtypes_are_two_findings_with_their_own_causes():
    def two_bugs(p):
        if p.x.dtype == torch.float32:
            p = replace(p, up=replace(p.up, weight=p.up.weight.abs()))
        return ordinary_targets.right(p) * (1.125 if p.x.dtype == torch.float16 else 1)

    cases = [Case(3, 32, 32, 2, 1, dtype) for dtype in ("float16", "float32")]
    found = {each.result.case.dtype: each.result.signature for each in findings(as_target(two_bugs), cases)}
    assert found == {"float16": "output scaled", "float32": ""}


def test_a_bug_that_is_only_ever_met_beside_another_is_found():
    def two_bugs(p):
        unclamped = replace(p.activation, limit=1e9) if p.activation.parameters else p.activation
        return ordinary_targets.right(replace(p, down=p.down.without_adapters(), activation=unclamped))

    cases = [Case(9, 32, 32, 4, 2, ranks=(8,))]
    cases += [replace(cases[0], activation="swiglu_oai", seed=seed) for seed in range(4)]
    assert {each.cause for each in findings(as_target(two_bugs), cases)} == {"down adapter missing", "activation"}


def test_a_bug_that_needs_large_values_is_one_finding_with_no_cause_or_place_that_is_luck():
    def drops_large_inputs(p):
        return ordinary_targets.right(replace(p, x=p.x * (p.x.abs() < 2.3)))

    changes = ({"values": "loud_token"}, {"activation": "swiglu_oai"}, {"ranks": (2,), "seed": 1}, {"hidden": 65})
    (finding,) = findings(as_target(drops_large_inputs), [replace(Case(24, 64, 32, 2, 1), **each) for each in changes])
    assert (finding.cases, finding.result.signature, finding.condition) == (4, "", "")
    assert "zero" not in finding.result.reason
    assert "comes from inputs" not in finding.result.reason


def test_a_shrunk_case_gets_the_cause_that_larger_ones_show():
    (finding,) = findings(FAULTS["up-adapter-twice"].target, [Case(1, 64, 32, 2, 1, ranks=(2,))])
    assert (finding.result.case.tokens, finding.result.signature) == (1, "up adapter scaled")
    assert "counted twice" in finding.result.reason


def test_a_number_fitted_to_one_token_names_no_cause():
    def up_takes_gates_a(p):
        return ordinary_targets.right(replace(p, up=replace(p.up, lora_a=p.gate.lora_a)))

    result = placed(up_takes_gates_a, Case(1, 32, 32, 1, 1, ranks=(1,)))
    assert (result.status, result.signature) == ("fail", "")
    assert "scaled" not in result.reason


def changing(name, change):
    def target(p):
        q = p.projections[name]
        return ordinary_targets.right(replace(p, **{name: replace(q, weight=change(q.weight.clone()))}))

    return target


def columns_negated(weight):
    weight[:, :, 96:112] *= -1
    return weight


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("up", lambda weight: weight.roll(1, 2), "already there in the up projection"),
        ("gate", lambda weight: weight.roll(1, 2), "already there in the gate projection"),
        ("down", lambda weight: weight.roll(1, 1), "in the down projection"),
        ("gate", columns_negated, "inputs 96-111 of the first matmul's K"),
        ("down", columns_negated, "inputs 96-111 of down's K"),
    ],
)
def test_an_unexplained_error_is_traced_to_its_projection_and_its_range_of_k(name, change, words):
    result = placed(changing(name, change))
    assert (result.status, result.signature) == ("fail", "")
    assert words in result.reason
    assert result.reason.count("comes from inputs") == (change is columns_negated)


def test_a_looser_contract_is_advised_for_rounding_and_never_for_a_formula():
    def bends_its_gate(p):
        bent = replace(p.gate, weight=p.gate.weight * 1.002)
        return reference.layer(replace(p, gate=bent, x=p.x + 0.002 * p.x.roll(1, 1))).to(p.x.dtype)

    def rounds_its_input(p):
        return reference.layer(replace(p, x=p.x.bfloat16().float())).to(p.x.dtype)

    case = replace(ROOMY, dtype="float32", activation="gelu")
    smooth, rounded = placed(bends_its_gate, case), placed(rounds_its_input, case)
    assert (smooth.status, smooth.signature, "declared" in smooth.reason) == ("fail", "", False)
    assert "It is not rounding" in smooth.reason
    assert (rounded.signature, "if the target declared" in rounded.reason) == ("lower precision", True)


def test_adapters_that_miss_a_weight_near_one_get_no_advice():
    def unweighted(p):
        scaled = {
            name: replace(q, lora_b=q.lora_b.double() * float(p.topk_weights) ** (1 if name == "down" else -1))
            for name, q in p.projections.items()
        }
        return reference.layer(replace(p, **scaled)).to(p.x.dtype)

    unweighted.supports = Supports(weight_on_input=True)
    case = Case(1, 192, 33, 1, 1, "float16", ranks=(2,), values="positive", weight_on_input=True, seed=63151)
    assert abs(float(build(case).topk_weights) - 1) < 0.1
    result = placed(unweighted, case)
    assert (result.status, result.signature in ("", "routing weight")) == ("fail", True)
    assert "declared" not in result.reason


def test_with_no_time_left_a_failure_joins_no_finding_whose_options_it_lacks():
    first, other = Case(1, 32, 32, 1, 1, weight_on_input=True), Case(4, 32, 32, 2, 1, activation="gelu")
    found = Findings()
    found.add(Finding(Result(first, "fail", signature="routing weight"), replace(first, tokens=9), investigated=True))
    for case in (other, replace(other, weight_on_input=True)):
        found.offer(Result(case, "fail"))
    found.settle_unshrunk()
    assert [each.cases for each in found.found] == [2, 1]
