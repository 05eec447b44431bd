from dataclasses import replace

import pytest
import torch

from moecheck import AlignProblem, Case, InputError, Unsupported, judge_alignment, optimized, reference
from moecheck.inputs.generate import inputs
from moecheck.optimized import AlignOptions

KERNELS = ["triton", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("shared", "global"))]
# tokens, experts, top_k, slots, block size
SHAPES = [
    (0, 4, 2, 2, 16),
    (1, 1, 1, 1, 1),
    (37, 8, 3, 6, 16),
    (300, 5, 4, 2, 7),
    (40, 1024, 4, 3, 16),
    (70, 33, 2, 32, 8),
]
LARGE = [pytest.param(shape, marks=pytest.mark.gpu) for shape in ((8192, 128, 8, 6, 64), (700, 4096, 6, 1, 16))]


def problem(shape, device, ids=torch.int32, slots=torch.int32, mapped=False):
    T, E, k, L, block = shape
    generator = torch.Generator().manual_seed(T)
    topk_ids = inputs(Case(T, 1, 1, E, k, routing="skewed"), torch.device("cpu"))[1].to(ids)
    expert_map = None
    if mapped:
        topk_ids[::5, 0] = -1
        expert_map = (torch.randperm(E, generator=generator) - E // 3).clamp(min=-1).to(device, slots)
    token_slot = torch.randint(-1, L, (T,), generator=generator, dtype=slots)
    enabled = torch.arange(L) != 1
    return AlignProblem(topk_ids.to(device), token_slot.to(device), enabled.to(device), E, block, expert_map)


def without_slots(p, block_size=None):
    return replace(p, token_slot=None, slot_enabled=None, block_size=block_size or p.block_size)


def assert_both_right(p, options):
    base, by_slot = optimized.align_both(p, 32, options)
    assert (verdict := judge_alignment(without_slots(p, 32), base)), verdict
    assert (verdict := judge_alignment(p, by_slot)), verdict


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("shape", SHAPES + LARGE, ids=str)
def test_alignment_is_exact(shape, mapped, kernel, device):
    p = problem(shape, device, mapped=mapped)
    assert_both_right(p, AlignOptions(kernel, two_streams=mapped))


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("ids", [torch.int32, torch.int64])
@pytest.mark.parametrize("slots", [torch.int32, torch.int64])
def test_either_integer_width_and_each_list_alone(ids, slots, kernel, device):
    p = problem(SHAPES[2], device, ids, slots, mapped=True)
    for each in (p, without_slots(p)):
        assert judge_alignment(each, optimized.align(each, AlignOptions(kernel)))


@pytest.mark.gpu
def test_the_most_experts_with_the_most_slots_fall_back_to_global_memory():
    p = problem((500, optimized.MAX_EXPERTS, 4, 32, 16), "cuda")
    assert_both_right(p, AlignOptions())
    with pytest.raises(Unsupported, match="shared-memory alignment holds"):
        optimized.align_both(p, 16, AlignOptions("shared"))


@pytest.mark.parametrize("kernel", KERNELS)
def test_indices_outside_their_tables_are_left_out(kernel, device):
    p = problem(SHAPES[2], device, torch.int64, torch.int64)
    wild = replace(p, topk_ids=p.topk_ids.clone(), token_slot=p.token_slot.clone())
    wild.topk_ids[0], wild.token_slot[1] = 2**32 + 1, 2**32
    p.topk_ids[0], p.token_slot[1] = -1, -1
    assert judge_alignment(p, optimized.align(wild, AlignOptions(kernel)))


def test_limits(device):
    p = problem(SHAPES[2], device)
    with pytest.raises(Unsupported, match="at most 4096 experts; got 4097"):
        optimized.align(replace(p, experts=4097))
    with pytest.raises(InputError, match="topk_ids must be"):
        optimized.align(replace(p, topk_ids=p.topk_ids.short()))


def first_sentinel(p, ids):
    return int(torch.where(ids == p.pairs)[0][0])


DAMAGE = {
    "listed 2 times": lambda p, ids, blocks, count: ids.__setitem__(first_sentinel(p, ids), ids[0]),
    "listed 0 times": lambda p, ids, blocks, count: ids.__setitem__(0, p.pairs),
    "in a block of expert": lambda p, ids, blocks, count: blocks.__setitem__(0, blocks[0] + 1),
    "the groups need": lambda p, ids, blocks, count: count.sub_(p.block_size),
    "neither a pair nor the sentinel": lambda p, ids, blocks, count: ids.__setitem__(first_sentinel(p, ids), -1),
    "is not the sentinel": lambda p, ids, blocks, count: ids.__setitem__(-1, 0),
    "other than -1": lambda p, ids, blocks, count: blocks.__setitem__(-1, 0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_check_sees_each_kind_of_damage(message):
    p = problem(SHAPES[2], "cpu", mapped=True)
    result = reference.align(p)
    assert judge_alignment(p, result)
    DAMAGE[message](p, *(part[2] for part in result))
    verdict = judge_alignment(p, result)
    assert (verdict.status, verdict.reason[:7]) == ("fail", "slot 2:")
    assert message in verdict.reason


def test_the_check_sees_an_ignored_slot_flag_and_frees_the_order():
    p = problem(SHAPES[2], "cpu")
    assert not judge_alignment(p, reference.align(replace(p, slot_enabled=torch.ones_like(p.slot_enabled))))
    ids, blocks, count = reference.align(without_slots(p))
    assert judge_alignment(without_slots(p), (ids.view(-1, p.block_size).flip(1).flatten(), blocks, count))
