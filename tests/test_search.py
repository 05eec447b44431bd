"""The space of cases, and its strategies."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moecheck import Case, InputError, Supports, build
from moecheck.core.pins import Pins
from moecheck.fuzz.search.features import features
from moecheck.fuzz.search.space import SCALES, Space
from moecheck.fuzz.search.steering import numbered_case, survey
from moecheck.fuzz.search.thresholds import dispatch_tokens
from moecheck.fuzz.strategies import cases
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.optimized.hopper.compiling import WIDE, WIDE_FP8, choose_shape
from moecheck.optimized.hopper.planning import CLUSTER_PAIRS
from moecheck.optimized.hopper.small_batch import MAX_PAIRS
from moecheck.optimized.tiling import gpu_tiling

EVERYTHING = Supports.everything()
NARROW = Supports(("float16",), ("mxfp4",), ("gelu",), False, False, 128, 48, max_experts=6, max_slots=2, max_rank=12)


@settings(max_examples=60)
@given(data=st.data(), memory=st.sampled_from([2**27, 2**30, 2**36]))
@pytest.mark.parametrize("supports", [Supports(), NARROW, EVERYTHING], ids=["plain", "narrow", "everything"])
def test_every_case_is_supported_and_fits(supports, data, memory):
    case = data.draw(cases(supports, memory, SCALES))
    assert supports.refusal(case) is None
    assert (supports.refusal(replace(case, past_limit=False)) is not None) == case.past_limit
    assert max(peak_bytes(case, "cpu"), peak_bytes(case, "cuda")) <= memory
    assert Case.from_json(case.to_json()) == case


@settings(max_examples=40)
@given(case=cases(EVERYTHING, tokens=(3, 700), hidden=50, slots=3, rank=6, ep=3, tp=2))
def test_pins_hold(case):
    assert (case.tokens in (3, 700), case.hidden, case.ranks, case.split.ep, case.tp) == (True, 50, (6, 6, 6), 3, 2)


def test_impossible_pins_are_refused_with_the_reason():
    with pytest.raises(InputError, match="bfloat16 is not supported"):
        cases(NARROW, dtype="bfloat16")
    with pytest.raises(InputError, match="'colour' is no field"):
        cases(colour=1)


def test_the_space_holds_the_places_where_bugs_live():
    space = Space(replace(EVERYTHING, max_experts=1024), Pins(), 2**36, ("cuda",), processes=4)
    drawn = [*survey(space, "small", 700), *survey(space, "large", 100)]
    seen = {feature for case in drawn for feature in features(case).items()}
    assert seen >= {
        *(("tokens", "0"), ("top_k", "other"), ("rank", "1"), ("rank", "129 or more"), ("adapters", "mixed ranks")),
        *(("placement", how) for how in ("contiguous", "round-robin", "uneven", "arbitrary", "an empty rank")),
        *(
            ("tp", "sharded adapters"),
            ("transport", "all-to-all"),
            ("size", "a weight past 2³¹ elements"),
            ("limit", "one past"),
        ),
        *(("values", "heavy_tails"), ("values", "exact"), ("calls", "a sequence"), ("shared_expert", "yes")),
        *(("pairs an expert", band) for band in ("2 to 16", "17 to 144", "145 or more")),
    }
    assert {1, 1024, 1025} <= {case.experts for case in drawn}
    assert any((case.hidden, case.intermediate, case.experts) == (7168, 2048, 256) for case in drawn)


@pytest.mark.parametrize(("experts", "top_k", "slots"), [(8, 2, 3), (32, 4, 6), (7, 3, 1)])
def test_the_space_has_both_sides_of_each_threshold_of_our_layer(experts, top_k, slots):
    def path(tokens):
        load = tokens * top_k / experts
        tiling = gpu_tiling(torch.bfloat16, "mxfp4", load, slots, 64)
        has_two_blocks = load > WIDE.widest, load > WIDE_FP8.widest
        return tiling, choose_shape(load), has_two_blocks, tokens * top_k > MAX_PAIRS, tokens * top_k > CLUSTER_PAIRS

    edges = {tokens + step for tokens in range(1, 2000) if path(tokens) != path(tokens + 1) for step in (0, 1)}
    assert len(edges) >= 12
    assert edges <= set(dispatch_tokens(Case(1, 8, 8, experts, top_k, ranks=(64,) * slots)))


def test_unsteered_cases_come_in_families_that_share_their_kernels():
    family = [numbered_case(Space(), "small", 5, index) for index in range(4, 8)]
    assert len(set(family)) == 4
    assert len({(case.dtype, case.weight_format, case.activation, case.bias) for case in family}) == 1


@pytest.mark.parametrize(
    ("pins", "processes", "wanted"),
    [
        ({"hidden": 2880, "intermediate": 2880, "experts": 32}, 0, lambda case: case.slots and case.tokens > 8),
        ({"ep": 1}, 0, lambda case: case.relations),
        ({"tp": 16}, 0, lambda case: case.split.world == 32),
        ({"ep": 2}, 4, lambda case: case.split.transport == "all-to-all"),
    ],
)
def test_a_pin_leaves_the_rest_to_vary(pins, processes, wanted):
    assert any(map(wanted, survey(Space(EVERYTHING, Pins.of(**pins), 2**35, processes=processes), "small", 60)))


@pytest.mark.parametrize("space", [Space(NARROW, Pins(rank=64)), Space(pins=Pins(ep=4), processes=2)])
def test_options_that_would_test_nothing_are_refused(space):
    with pytest.raises(InputError, match=r"no \w+ "):
        next(survey(space, "small"))


def drawn(supports, pins=None, count=40):
    return [numbered_case(Space(supports, pins or Pins()), "small", 0, number) for number in range(count)]


def test_a_kernel_for_listed_widths_gets_several_of_them_and_no_others():
    supports = Supports(widths=(96, 40, 224), weight_formats=("plain",))
    widths = {width for case in drawn(supports) for width in (case.hidden, case.intermediate // case.tp)}
    assert widths == {40, 96, 224}
    assert "widths" in supports.refusal(Case(1, 64, 96, 2, 1))


def test_an_alignment_with_one_block_size_that_needs_slots_gets_cases():
    others = {"smaller": {"block_size": {"max": 63}}, "larger": {"block_size": {"min": 65}}}
    supports = Supports(stage="align", excludes={"no slots": {"slots": 0}, **others})
    assert {(case.block_size, case.slots > 0) for case in drawn(supports)} == {(64, True)}


def test_a_kernel_with_one_global_scale_gets_nvfp4_cases_that_have_one():
    supports = Supports(weight_formats=("plain", "nvfp4"), excludes={"one scale": {"unequal_global_scales": True}})
    cases = drawn(supports)
    assert {(case.weight_format, case.equal_global_scales) for case in cases} == {("plain", False), ("nvfp4", True)}
    case = next(case for case in cases if case.equal_global_scales and case.owned_experts)
    equal, unequal = build(case), build(replace(case, equal_global_scales=False))
    assert torch.equal(equal.gate.global_scales, equal.up.global_scales)
    assert not torch.equal(unequal.gate.global_scales, unequal.up.global_scales)
