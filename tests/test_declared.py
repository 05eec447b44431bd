"""The cases of `check` that follow from a target's declaration."""

import itertools
from dataclasses import replace

import pytest
import torch

from moecheck import Case, RouteProblem, Supports, reference
from moecheck.core.case import VALUES
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formulas import ALL_ACTIVATIONS
from moecheck.core.input_quantization import RULES
from moecheck.core.pins import Pins
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import numbered_case
from moecheck.harness.loading import as_target
from moecheck.harness.run_case import run_case
from moecheck.records.result import Result
from moecheck.runs.declared import declared_cases, declared_features, unjudged
from tests import ordinary_targets

SHARP = ("unit", "zeros")  # the second differs in one token, one routing weight and some zero points
FLAGS = {
    "bias": lambda case: case.bias,
    "adapters": lambda case: case.slots > 0,
    "expert map": lambda case: case.has_expert_map,
    "shared expert": lambda case: case.shared_intermediate > 0 and 0 in case.owned_experts,
    "negative ids": lambda case: case.negative_ids,
    "strided x": lambda case: case.strided_x,
    "weight on input": lambda case: case.weight_on_input,
    "int64": lambda case: case.indices == "int64",
}


def first_failure(target, keep, device):
    cases = filter(keep, declared_cases(target.supports, Pins()))
    return next(result for result in (run_case(case, target, device) for case in cases) if result.is_failure)


def test_each_feature_stands_alone_and_meets_every_companion():
    cases = declared_cases(Supports.everything(), Pins())
    assert len(cases) < 500
    assert {case.input_quantization for case in cases if case.ranks and case.values in SHARP} == {"none", *RULES}
    for name, has in FLAGS.items():
        with_it = list(filter(has, cases))
        assert any(sum(other(case) for other in FLAGS.values()) == 1 for case in with_it), name
        ordinary = [case for case in with_it if case.values in SHARP and case.tokens > 1]
        assert {case.activation for case in ordinary} == set(ALL_ACTIVATIONS), name
        assert {case.weight_format for case in ordinary} == set(WEIGHT_FORMATS), name
        assert {case.values for case in with_it} == set(VALUES) - {"exact"}, name
        assert any(case.tokens == 1 for case in with_it), name
        assert any(case.calls and case.relations for case in ordinary), name


def test_each_activation_meets_each_format():
    cases = declared_cases(Supports(weight_formats=tuple(WEIGHT_FORMATS), activations=ALL_ACTIVATIONS), Pins())
    pairs = {(case.activation, case.weight_format) for case in cases if case.values in SHARP}
    assert pairs == set(itertools.product(ALL_ACTIVATIONS, WEIGHT_FORMATS))


@pytest.mark.parametrize(
    ("supports", "pins"),
    [
        (Supports(dtypes=("float16",), hidden_multiple=128, max_experts=2, max_slots=0, bias=False), Pins()),
        (Supports(max_rank=2, strided_x=True), Pins(tokens=(1, 16), tp=2, fields={"intermediate": 64})),
        (Supports(stage="lora", negative_ids=True), Pins()),
    ],
)
def test_they_keep_to_limits_and_pins(supports, pins):
    cases = declared_cases(supports, pins)
    assert len(cases) > 10
    assert all(pins.hold_for(case) and not supports.refusal(case) for case in cases)


def test_a_feature_that_no_judged_case_had_is_named():
    features = declared_features(Supports(dtypes=("bfloat16",), weight_formats=("plain",), activations=("silu",)))
    case = Case(4, 32, 32, 2, 1, ranks=(4,))
    results = [Result(case, "pass"), Result(replace(case, bias=True), "inconclusive")]
    results.append(Result(replace(case, tokens=0, local_experts=(0,)), "pass"))
    assert unjudged(features, results, "cpu") == ["Declared, but never judged: expert_map, bias."]


@pytest.mark.parametrize(
    ("name", "keep", "causes"),
    [
        ("shared_expert_in_place", lambda case: case.shared_intermediate, {""}),
        ("first_experts_scale", lambda case: case.weight_format != "plain", {"weight decoding"}),
        ("chunks_share_their_weights", lambda case: case.tokens > 2**16, {"", "routing weight"}),
    ],
)
def test_they_catch_what_the_standard_cases_cannot(name, keep, causes, device):
    assert first_failure(as_target(getattr(ordinary_targets, name)), keep, device).signature in causes


def first_block_of_scales(p):
    return p.with_projections(lambda _, q: replace(q, scales=q.scales[:, :, :1].expand_as(q.scales)))


def zero_points_wrap_as_in_gptq(p):
    return p.with_projections(lambda _, q: q if q.zeros is None else replace(q, zeros=(q.zeros - 1) % 16 + 1))


def divides_by_each_tokens_amax(p):
    amax = p.x.abs().amax(1, keepdim=True).float()
    return replace(p, x=(p.x / amax * amax).to(p.x.dtype))


def without_pairs(is_lost):
    return lambda p: replace(p, topk_weights=p.topk_weights * ~is_lost(p))


def fills_whole_tiles(p):
    return torch.bincount(p.topk_ids.flatten())[p.topk_ids] % 64 == 0


@pytest.mark.parametrize(
    ("mistake", "supports"),
    [
        (first_block_of_scales, Supports(weight_formats=("fp8-block-ue8m0",))),
        (zero_points_wrap_as_in_gptq, Supports(weight_formats=("int4",), zero_points=True)),
        (divides_by_each_tokens_amax, Supports()),
        (without_pairs(fills_whole_tiles), Supports()),
        (without_pairs(lambda p: torch.arange(p.top_k) >= 8), Supports()),
        (without_pairs(lambda p: torch.tensor(512 < p.tokens <= 1024)), Supports()),
        (without_pairs(lambda p: torch.tensor(p.intermediate > 2048)), Supports()),
        (without_pairs(lambda p: torch.tensor(p.slots * p.local_experts > 1024)), Supports(max_slots=8, max_rank=2)),
    ],
)
def test_they_reach_several_blocks_zeros_and_the_sizes_of_served_models(mistake, supports):
    target = FunctionTarget(lambda p: reference.layer(mistake(p)).to(p.x.dtype), supports)
    assert first_failure(target, lambda case: case.tokens < 2**14, torch.device("cpu")).status == "fail"


def softmax_without_its_maximum(p: RouteProblem):
    scores = p.logits.float().exp()
    weights, ids = (scores / scores.sum(1, keepdim=True)).topk(p.router.top_k)
    return ids, weights / weights.sum(1, keepdim=True) if p.router.renormalize else weights


def logits_taken_as_contiguous(p: RouteProblem):
    ids, weights = reference.route(p.router, p.logits.as_strided(p.logits.shape, (p.logits.shape[1], 1)), p.bias)
    return ids, weights.float()


def test_a_router_gets_shifted_and_strided_logits():
    def is_softmax(case):
        return case.router.startswith("softmax") and case.values == "unit"

    cpu = torch.device("cpu")
    assert first_failure(FunctionTarget(softmax_without_its_maximum, stage="route"), is_softmax, cpu).case.logit_shift
    target = FunctionTarget(logits_taken_as_contiguous, Supports(strided_x=True), stage="route")
    assert first_failure(target, bool, cpu).case.strided_x


def test_campaigns_have_thin_cases_too():
    thin = [case for n in range(400) if (case := numbered_case(Space(), "small", 0, n)).tokens > 2**14]
    assert thin
    assert all(case.hidden * case.intermediate <= 32 * 32 for case in thin)
