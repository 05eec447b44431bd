import hashlib
from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, build, reference
from moecheck.core.random_stream import Stream
from moecheck.runs.standard import STANDARD_CASES

RICH = Case(40, 96, 64, 9, 3, bias=True, ranks=(4, 12, 1), disabled=(1,), routing="skewed", values="outliers", seed=5)
STORED = {
    "2e1b3225510135bf": RICH,
    "374946c508f1752c": replace(
        RICH, weight_format="mxfp4", activation="swiglu_oai", dtype="float16", local_experts=(8, 2)
    ),
    "e7fb5cb743f7c770": Case(7, 33, 18, 3, 1, "float32", activation="swiglu_oai", ranks=(3,), tp_size=2, tp_rank=1),
}


def digest(p):
    sha = hashlib.sha256()
    p.map(
        lambda tensor: (
            sha.update(tensor.cpu().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()),
            tensor,
        )[1]
    )
    return sha.hexdigest()[:16]


@pytest.mark.parametrize(("stored", "case"), STORED.items())
def test_stored_cases_keep_their_bits(stored, case, device):
    assert digest(build(case, device)) == stored


@pytest.mark.gpu
@pytest.mark.parametrize("case", STANDARD_CASES, ids=str)
def test_cpu_and_gpu_build_the_same_bits(case):
    assert digest(build(case, "cuda")) == digest(build(case, "cpu"))


def test_a_smaller_case_keeps_the_values_of_a_larger():
    large, small = build(RICH), build(replace(RICH, tokens=5, hidden=64, intermediate=32, experts=4, ranks=(4, 9)))
    assert torch.equal(small.x, large.x[:5, :64])
    assert torch.equal(small.gate.weight, large.gate.weight[:4, :32, :64])
    assert torch.equal(small.up.lora_a, large.up.lora_a[:2, :4, :9, :64])


def test_one_expert_is_built_without_the_others():
    whole, part = build(RICH), build(replace(RICH, local_experts=(7,)))
    assert torch.equal(part.down.weight[0], whole.down.weight[7])
    assert torch.equal(part.down.lora_b[:, 0], whole.down.lora_b[:, 7])
    assert part.expert_map.tolist() == [-1] * 7 + [0, -1]


def test_values_are_uncorrelated_along_every_axis():
    values = Stream(0, "test", torch.device("cpu")).bell(256, 4096, std=1.0, dtype=torch.float32)
    assert abs(values.mean()) < 0.005
    assert abs(values.std() - 1) < 0.005
    # Marchenko–Pastur: for independent entries the singular values lie within 1 ± √(256/4096).
    singular = torch.linalg.svdvals(values) / 64
    assert 0.73 < singular.min() < singular.max() < 1.27


@pytest.mark.parametrize("weight_format", ["plain", "mxfp4"])
@pytest.mark.parametrize("activation", ["silu", "gelu", "swiglu_oai"])
@pytest.mark.parametrize("size", [32, 480, 1024])
def test_stages_are_near_unit_scale_and_each_adapter_counts(weight_format, activation, size):
    p = build(Case(24, size, size, 4, 2, "bfloat16", weight_format, activation, True, (2, 64)))
    gate, up = (reference.project(q, 0, p.x.double(), p.token_slot) for q in (p.gate, p.up))
    truth = reference.layer(p)
    assert all(0.25 < stage.std() < 4 for stage in (gate, up, p.activation(gate, up), truth))
    if activation == "swiglu_oai":
        assert min(gate.max(), up.max(), -up.min()) > p.activation.limit
    for name, q in p.projections.items():
        change = reference.layer(replace(p, **{name: q.without_adapters()})) - truth
        assert (change.norm(dim=1) / truth.norm(dim=1))[p.token_slot >= 0].median() > 0.1


def test_indices_keep_the_contract():
    p = build(replace(RICH, tokens=2000))
    assert (p.topk_ids.dtype, p.topk_weights.dtype, p.token_slot.dtype) == (torch.int32, torch.float32, torch.int32)
    assert (p.topk_ids.sort().values.diff() > 0).all()
    assert p.token_slot[:4].tolist() == [0, 1, 2, -1]
    assert p.slot_enabled.tolist() == [True, False, True]
    assert not p.gate.lora_a[0, :, 4:].any()
    assert not p.gate.lora_b[2, :, :, 1:].any()
    load = torch.bincount(p.topk_ids.flatten())
    assert 1.8 < load.max() / load.float().mean() < 4


def test_a_problem_names_the_tensor_that_does_not_fit():
    p = build(RICH)
    with pytest.raises(InputError, match=r"token_slot must be \[40\]"):
        replace(p, token_slot=p.token_slot[:3])
    with pytest.raises(InputError, match="lora_b must be"):
        replace(p.gate, lora_b=p.gate.lora_b.mT)
    with pytest.raises(InputError, match="topk_ids holds a value outside"):
        replace(p, topk_ids=p.topk_ids + 1).check_indices()
