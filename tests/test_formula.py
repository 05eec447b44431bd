"""The oracle's one formula: it is the reference's, it is batched, and a few witnesses agree with all."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from moecheck import Case, Supports, build, expect, judge, reference
from moecheck.core.chunks import BATCH_ELEMENTS
from moecheck.fuzz.faults.correct import Eager, Fused
from moecheck.fuzz.faults.sampling import HOSTILE, ORDINARY, random_case
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import case_of_scale
from moecheck.oracle.witnesses import Witnesses


@pytest.mark.parametrize("batch", [1, BATCH_ELEMENTS["cpu"]], ids=["an expert at a time", "batched"])
def test_its_truth_is_the_references(batch, monkeypatch, device):
    monkeypatch.setitem(BATCH_ELEMENTS, device.type, batch)
    space = Space(Supports.everything())
    for seed in range(60):
        p = build(replace(case_of_scale(space, "tiny", seed), split=None), device)
        expectation = expect(p)
        gap = (expectation.truth - reference.layer(p)).abs()
        assert (gap <= 1e-5 * expectation.sigma).all(), seed


def test_no_kernel_is_blamed_where_the_reference_disagrees_with_the_truth(monkeypatch):
    p = build(Case(4, 32, 32, 2, 1))
    monkeypatch.setattr(reference, "layer", lambda p, layer=reference.layer: -layer(p))
    with pytest.raises(RuntimeError, match="departs from the reference"):
        judge(p, -Fused(p)(p))


def test_more_experts_and_slots_take_hardly_more_calls():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def calls(experts, slots):
        p = build(Case(32, 64, 64, experts, 2, ranks=(8,) * slots))
        output = Fused(p)(p)
        judge(p, output)
        with Counting() as counting:
            assert judge(p, output)
        return counting.calls

    assert calls(32, 4) <= 2 * calls(2, 1)


def test_each_weight_is_decoded_once_for_base_tokens(monkeypatch):
    p, decoded, weight = build(Case(32, 64, 64, 4, 2, weight_format="mxfp4")), [], reference.weight
    monkeypatch.setattr(reference, "weight", lambda q, e: decoded.extend(e.tolist()) or weight(q, e))
    assert judge(p, Fused(p)(p))
    assert sorted(decoded) == sorted([0, 1, 2, 3] * 3)


def test_all_witnesses_are_called_only_near_a_limit(monkeypatch):
    called, start = set(), Witnesses.__init__
    monkeypatch.setattr(Witnesses, "__init__", lambda self, *given: called.add(given[2]) or start(self, *given))
    p = build(Case(16, 128, 96, 4, 2, ranks=(8,)))
    assert judge(p, Fused(p)(p))
    assert called == {8}
    assert not judge(p, Fused(p)(p) * 1.02)
    assert called == {8, 64}


@pytest.mark.parametrize("family", [ORDINARY, *HOSTILE])
def test_a_few_witnesses_give_the_verdict_of_all_on_both_sides_of_the_limit(family):
    statuses = set()
    for seed in range(2):
        p = build(random_case(seed, family))
        expectation, right = expect(p), Eager(p)(p).double()
        noise = expectation.sigma * torch.randn(right.shape, generator=torch.Generator().manual_seed(seed))
        for change in (noise, right * torch.finfo(p.x.dtype).eps):
            for size in (0, 0.25, 0.5, 0.7, 1, 1.4, 2, 4, 64):
                output = (right + size * change).to(p.x.dtype)
                quick, full = (expectation.judge(output, False, all_witnesses=each) for each in (False, True))
                assert quick.status == full.status, (seed, size)
                statuses.add(full.status)
    assert {"pass", "fail"} <= statuses
