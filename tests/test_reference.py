from dataclasses import replace

import pytest
import torch

from moecheck import AlignProblem, Case, build, reference
from moecheck.core.formats.mxfp4 import decode_mxfp4

CASE = Case(12, 64, 128, 6, 3, weight_format="mxfp4", activation="swiglu_oai", bias=True, ranks=(3, 8))


@pytest.mark.parametrize("decode", [reference.dequantize, decode_mxfp4])
def test_the_ends_of_the_mxfp4_scale(decode):
    values = decode(torch.full((2, 16), 0xA2, dtype=torch.uint8), torch.tensor([[0], [255]], dtype=torch.uint8))
    assert values[0, :2].tolist() == [2.0**-127, -(2.0**-127)]
    assert values[1].isnan().all()


def test_expert_and_tensor_parallel_parts_add_up(device):
    parts = [
        replace(CASE, local_experts=local, tp_size=2, tp_rank=rank)
        for local in ((5, 0), (), (1, 2, 4, 3))
        for rank in (0, 1)
    ]
    total = sum(reference.layer(build(part, device)) for part in parts)
    assert torch.allclose(total.cpu(), reference.layer(build(CASE)), 0, 1e-12)


def test_a_disabled_slot_gets_the_base_model():
    p = build(replace(CASE, disabled=(0,)))
    changed = ((reference.layer(p) - reference.layer(p.without_adapters())).abs() > 1e-12).any(1)
    assert torch.equal(changed, p.token_slot == 1)


def test_alignment_of_a_worked_example():
    ids = torch.tensor([[2, 0], [2, 1], [2, -1]])
    base = reference.align(AlignProblem(ids, None, None, 3, 2, expert_map=torch.tensor([1, -1, 0])))
    assert [part.tolist() for part in base] == [[0, 2, 4, 6, 1, 6, 6, 6], [0, 0, 1, -1], [6]]
    by_slot = reference.align(AlignProblem(ids, torch.tensor([1, 0, 1]), torch.tensor([False, True]), 3, 2))
    assert [part.tolist() for part in by_slot] == [
        [[6] * 8, [1, 6, 0, 4, 6, 6, 6, 6]],
        [[-1] * 4, [0, 2, -1, -1]],
        [0, 4],
    ]


def test_the_variants_against_the_formula_written_out():
    case = Case(
        5,
        8,
        6,
        3,
        2,
        "float32",
        activation="relu2_no_mul",
        weight_on_input=True,
        shared_intermediate=4,
        negative_ids=True,
    )
    p = build(case)

    def expert(layer, e, v):
        return layer.down.dense(e).double() @ (layer.up.dense(e).double() @ v).clamp(min=0) ** 2

    for t, x in enumerate(p.x.double()):
        routed = [expert(p, e, w.double() * x) for e, w in zip(p.topk_ids[t], p.topk_weights[t], strict=True) if e >= 0]
        assert (reference.layer(p)[t] - sum(routed, expert(p.shared, 0, x))).abs().max() < 1e-12
    assert (p.topk_ids[2] == -1).all()
