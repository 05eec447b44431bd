"""Hostile memory, and the confirmation of marginal alarms."""

import pytest
import torch
import triton
import triton.language as tl

from moecheck import Case, Verdict, reference
from moecheck.core.target import FunctionTarget
from moecheck.fuzz.hostile import PoisonedAllocations
from moecheck.fuzz.trial import run_case, try_case

CASE = Case(5, 48, 32, 4, 2, ranks=(4,))


def right(p):
    return reference.layer(p).to(p.x.dtype)


@triton.jit
def copy_kernel(source, destination, shift, N: tl.constexpr):
    lanes = tl.arange(0, N)
    tl.store(destination + lanes + shift, tl.load(source + lanes))


def test_fresh_memory_is_nan_and_no_valid_index(device):
    with PoisonedAllocations():
        floats, indices = torch.empty(9, device=device), torch.zeros(3, device=device).new_empty(4, dtype=torch.int32)
    assert floats.isnan().all()
    assert (indices > 2**24).all()


def test_a_row_left_unwritten_cannot_pass_on_an_earlier_answer(device, budget):
    def skips_a_row(p):
        out = torch.empty_like(p.x)
        out[:4] = right(p)[:4]
        return out

    result = run_case(CASE, FunctionTarget(skips_a_row), device, budget)
    assert result.reason.startswith("Token 4 of 5 is wrong")
    assert result.signature == "not finite"


def test_a_changed_input_is_named(device, budget):
    def scribbles(p):
        out = right(p)
        p.up.lora_b[0, 0, 0, 0] += 1
        return out

    assert "changed its input up.lora_b" in run_case(CASE, FunctionTarget(scribbles), device, budget).reason


@pytest.mark.parametrize("shift", [-1, 240])
def test_a_store_beside_an_input_is_seen(shift, device, budget):
    def strays(p):
        out = right(p)
        copy_kernel[(1,)](p.x, p.x, shift, N=1)
        return out

    result = run_case(CASE, FunctionTarget(strays), device, budget)
    assert (result.status, result.signature) == ("fail", "out of bounds")
    line = copy_kernel.fn.__code__.co_firstlineno + 3
    assert ("outside its input x" if device.type == "cuda" else f"test_examination.py:{line}") in result.reason


@pytest.mark.parametrize(
    ("sizes", "status"), [([1.2, 0, 0, 0], "inconclusive"), ([1.2, 0, 0, 1.1], "fail"), ([1.6], "fail")]
)
def test_a_marginal_alarm_is_confirmed_on_fresh_values(sizes, status):
    seeds = []

    class Scripted:
        def __init__(self, case):
            seeds.append(case.seed)

        def run(self, target):
            size = sizes[len(seeds) - 1]
            return Verdict("fail" if size > 1 else "pass", budget_used=size)

    assert try_case(CASE, FunctionTarget(right), Scripted).status == status
    assert len(set(seeds)) == len(sizes)
