"""Hostile memory, and the confirmation of marginal alarms."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from moecheck import Case, Supports, Unsupported, Verdict, reference
from moecheck.core import chunks
from moecheck.core.target import FunctionTarget, PreparedTarget
from moecheck.core.tensors import named_tensors
from moecheck.harness.guards import Guarded, PoisonedAllocations
from moecheck.harness.run_case import run_case, try_case
from moecheck.inputs.generate import generate
from moecheck.oracle.sampled import sampled_tokens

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


def test_each_input_is_watched_whether_small_or_large(device):
    original = generate(Case(5, 256, 256, 4, 2, ranks=(4,), bias=True))
    for name, _ in named_tensors(original):
        guarded = Guarded(original, device)
        assert guarded.damage() is None
        dict(named_tensors(guarded.problem))[name].view(torch.uint8).flatten()[-1] ^= 1
        assert guarded.damage() == ("input changed", f"The target changed its input {name}.")


@pytest.mark.parametrize("shift", [-1, 240])
def test_a_store_beside_an_input_is_seen(shift, device, budget):
    def strays(p):
        out = right(p)
        copy_kernel[(1,)](p.x, p.x, shift, N=1)
        return out

    result = run_case(CASE, FunctionTarget(strays), device, budget)
    assert (result.status, result.signature) == ("fail", "out of bounds")
    line = copy_kernel.fn.__code__.co_firstlineno + 3
    assert ("outside its input x" if device.type == "cuda" else f"test_harness.py:{line}") in result.reason


@pytest.mark.parametrize(
    ("sizes", "status"), [([1.2, 0, 0, 0], "inconclusive"), ([1.2, 0, 0, 1.1], "fail"), ([1.6], "fail")]
)
def test_a_marginal_alarm_is_confirmed_on_fresh_values(sizes, status):
    seeds = []

    class Scripted:
        def __init__(self, case, operation):
            seeds.append(case.seed)

        def run(self, target):
            size = sizes[len(seeds) - 1]
            return Verdict("fail" if size > 1 else "pass", budget_used=size)

    assert try_case(CASE, FunctionTarget(right), Scripted).status == status
    assert len(set(seeds)) == len(sizes)


@pytest.mark.parametrize("shown", [lambda: None, lambda: (_ for _ in ()).throw(Unsupported("not here"))])
def test_a_failure_stands_whatever_becomes_of_its_intermediates(shown, device, budget):
    class Layer:
        def __init__(self, p): ...

        def __call__(self, p):
            return right(p.without_adapters())

        def intermediates(self, p):
            return shown()

    result = run_case(CASE, PreparedTarget(Layer), device, budget)
    assert (result.status, result.signature) == ("fail", "adapter missing")


@pytest.mark.parametrize(
    ("beyond", "status"), [(right, "pass"), (lambda p: int("too many"), "skip"), (lambda p: -right(p), "fail")]
)
def test_one_past_a_limit_is_refused_or_right(beyond, status, device, budget):
    target = FunctionTarget(beyond, Supports(max_experts=3))
    assert run_case(replace(CASE, past_limit=True), target, device, budget).status == status


def test_a_huge_case_is_judged_on_a_sample_and_says_so(device, budget, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_OUTPUTS", 2**10)

    def damaged(rows, value):
        return run_case(
            Case(5000, 32, 32, 2, 1),
            FunctionTarget(lambda p: right(p).index_fill(0, torch.tensor(rows, device=device), value)),
            device,
            budget,
        )

    assert damaged([0, 4999], 0).reason.startswith("Tokens 0, 4999 of the 5")
    assert "Token 2501 of the" in damaged([2501], torch.nan).reason
    result = run_case(Case(5000, 32, 32, 2, 1), FunctionTarget(right), device, budget)
    assert (result.status, result.reason) == (
        "pass",
        f"A sample of {result.sampled_tokens} of the 5,000 tokens was judged.",
    )


def test_the_sample_holds_both_sides_of_element_2_to_the_31():
    shape = SimpleNamespace(tokens=600_000, hidden=4096, intermediate=64, top_k=2, rank=0)
    assert {0, 2**18 - 1, 2**18, 2**19 - 1, 2**19, 599_999} <= set(sampled_tokens(shape))


@pytest.mark.gpu
def test_an_error_that_the_target_leaves_unchecked_is_its_own(device):
    def careless(p):
        output = right(p)
        torch.cuda.cudart().cudaHostUnregister(output.data_ptr())  # fails, and only returns its code
        return output

    result = run_case(CASE, FunctionTarget(careless), device)
    assert (result.status, result.signature) == ("crash", "AcceleratorError left unchecked")
    assert run_case(CASE, FunctionTarget(right), device).status == "pass"
