"""Splits: each rank's part, and their sum."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, Precision, Split, Supports, build, expect, optimized, reference
from moecheck.core.target import FunctionTarget
from moecheck.harness.parallel.parts import owed_by
from moecheck.harness.parallel.processes import RankProcesses
from moecheck.harness.run_case import run_case
from moecheck.oracle.ranks import Ranks, expect_sum

CASE = Case(7, 64, 64, 5, 2, bias=True, ranks=(8, 3), shared_intermediate=64, negative_ids=True)


@pytest.mark.parametrize("weight_format", ["plain", "mxfp4", "fp8-channel"])
@pytest.mark.parametrize("split", [Split(3), Split(1, 2), Split(3, 2, (2, 0, 2, 2, 0), True)], ids=str)
def test_the_parts_add_up_to_the_layer(split, weight_format):
    whole = build(replace(CASE, weight_format=weight_format))
    total = sum(reference.layer(owed_by(whole, split, rank)) for rank in range(split.world))
    assert (total - reference.layer(whole)).abs().max() < 1e-12


def test_a_sum_that_loses_a_rank_fails():
    whole = build(CASE)
    parts = [expect(owed_by(whole, Split(2, 2), rank)) for rank in range(4)]
    outputs = [part.truth.bfloat16() for part in parts]
    assert expect_sum(whole, parts).judge(sum(outputs)).status == "pass"
    assert expect_sum(whole, parts).judge(sum(outputs[:3])).status == "fail"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_witnesses_kept_from_the_parts_give_the_sum_the_same_verdict(dtype):
    whole, split = build(replace(CASE, dtype=dtype)), Split(2, 2)
    parts = [expect(owed_by(whole, split, rank)) for rank in range(split.world)]
    outputs = [part.truth.to(whole.x.dtype) for part in parts]
    ranks = Ranks(whole, Precision())
    for part, output in zip(parts, outputs, strict=True):
        assert ranks.judge_part(part.problem, output) == part.judge(output, measure=False)
    kept, afresh = ranks.expect_sum(), expect_sum(whole, parts)
    assert kept.witnesses is not None
    for total in (sum(outputs), sum(outputs[1:])):
        assert kept.judge(total) == afresh.judge(total) == ranks.expect_sum().judge(total)


def test_the_wrong_rank_is_named(device, budget):
    def blind_to_expert_4(p):
        return reference.layer(replace(p, topk_weights=p.topk_weights * (p.topk_ids != 4))).to(p.x.dtype)

    result = run_case(Case(20, 64, 32, 5, 2, split=Split(2)), FunctionTarget(blind_to_expert_4), device, budget)
    assert result.reason.startswith("Rank 1 of 2 (experts 2-4): Tokens")


def test_a_collective_that_one_rank_skips_is_a_crash_and_no_hang(device, budget):
    def uneven(p):
        return p.tp_group.all_reduce(p.x) if p.tp_group.rank else torch.zeros_like(p.x)

    case = replace(CASE, split=Split(1, 2, sharded_adapters=True))
    result = run_case(case, FunctionTarget(uneven, Supports.everything()), device, budget)
    assert (result.status, result.signature) == ("crash", "unmatched collective")


def test_real_processes_with_all_reduce_and_all_to_all(device, budget):
    processes = RankProcesses("optimized", device)
    splits = [
        Split(2, 2, (), True, "all-reduce"),
        Split(2, 2, (1, 0, 0, 1, 1), True, "all-to-all"),
        Split(4, 1, (3, 3, 0, 1, 0), False, "all-to-all"),
    ]
    try:
        results = [
            run_case(replace(CASE, split=s), optimized.TARGET, device, budget, processes=processes) for s in splits
        ]
    finally:
        processes.stop()
    assert [(each.status, each.reason) for each in results] == [("pass", "")] * 3
    assert "project_kernel" in processes.kernels


def test_fully_sharded_adapters_on_a_slice_of_one(device, budget):
    case = Case(3, 64, 2, 1, 1, ranks=(4,), split=Split(tp=2, sharded_adapters=True))
    assert run_case(case, optimized.TARGET, device, budget).status == "pass"
