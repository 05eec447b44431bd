"""What must hold for every weight format. A new one is tested here without a change."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, InputQuantization, Projection, build, from_vllm, judge, optimized, reference
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.layouts import joined_projection
from moecheck.core.parallel import expert_shard, tensor_shard
from moecheck.core.precision import USUAL_PLACES, Precision
from moecheck.fuzz.faults.correct import Fused
from moecheck.targets.stock import LINEAR

every_format = pytest.mark.parametrize("name", WEIGHT_FORMATS)


def case(name, **changes):
    return replace(Case(12, 256, 256, 3, 2, weight_format=name, bias=True, ranks=(4,)), **changes)


@every_format
def test_it_decodes_as_the_reference_does_to_about_unit_gain(name):
    p = build(case(name))
    for e in range(3):
        assert torch.allclose(p.up.dense(e).double(), reference.weight(p.up, e), rtol=2**-23, atol=0)
    assert torch.equal(reference.weight(p.up, torch.tensor([2, 0]))[0], reference.weight(p.up, 2))
    assert 0.5 < p.up.dense(slice(None)).square().mean().sqrt() * 256**0.5 < 2


@every_format
def test_it_knows_its_name_and_size(name):
    p = build(case(name, bias=False, ranks=()))
    stored = sum(tensor.nbytes for key, tensor in p.named_tensors().items() if key.endswith((".weight", "scales")))
    assert p.down.storage.name == name
    assert case(name).weight_bytes == pytest.approx(stored, rel=0.02)


@every_format
def test_its_shards_add_up_to_the_layer(name):
    p = build(case(name))
    parts = [tensor_shard(expert_shard(p, local), rank, 2) for local in ([2, 0], [1]) for rank in range(2)]
    assert {part.down.format for part in parts} == {p.down.format}
    torch.testing.assert_close(sum(map(reference.layer, parts)), reference.layer(p), rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", [name for name, each in WEIGHT_FORMATS.items() if each.is_quantized])
def test_its_first_misreading_that_changes_anything_is_diagnosed(name):
    p = build(case(name))
    number, sentence = next(
        (number, sentence)
        for number, (sentence, q) in enumerate(p.up.storage.misreadings(p.up))
        if not torch.equal(q.dense(1), p.up.dense(1))
    )
    misread = p.with_projections(lambda _, q: list(q.storage.misreadings(q))[number][1])
    verdict = judge(p, reference.layer(misread).bfloat16())
    assert (verdict.status, verdict.cause, verdict.explanation) == ("fail", "weight decoding", sentence)


def test_int8_is_code_times_the_scale_of_its_group():
    codes, scales = torch.tensor([[[1, -2, 127, -128]]], dtype=torch.int8), torch.tensor([[[0.5, 2.0]]])
    q = Projection(codes, scales, weight_format="int8")
    assert q.dense(0).tolist() == reference.weight(q, 0).tolist() == [[0.5, -1.0, 254.0, -256.0]]


@pytest.mark.parametrize("values", ["unit", "exact"])
def test_the_layer_takes_int8(values, device):
    p = build(Case(40, 80, 48, 3, 2, weight_format="int8", group_size=-1, values=values), device)
    assert judge(p, optimized.layer(p)).status == "pass"


def test_from_vllm_takes_the_name_of_a_format():
    p = build(case("int8", ranks=(), bias=False, group_size=-1))
    w13 = joined_projection(p, interleaved=False)
    scales = {"w13_scale": w13.scales[:, :, 0], "w2_scale": p.down.scales[:, :, 0]}
    theirs = from_vllm(p.x, w13.weight, p.down.weight, p.topk_weights, p.topk_ids, **scales, weight_format="int8")
    assert torch.equal(reference.layer(theirs), reference.layer(p))


@pytest.mark.parametrize(
    ("dtypes", "name", "message"),
    [
        ((torch.int8, torch.float32), None, "Give their weight_format"),
        ((torch.uint8, torch.float16), None, "Give their weight_format"),
        ((torch.uint8, torch.uint8), "int3", "weight_format must be one of"),
        ((torch.uint8, torch.uint8), "int8", "INT8 needs an int8 weight"),
        ((torch.float32, torch.float32), "plain", "plain weights take no scales"),
    ],
)
def test_a_format_is_never_guessed(dtypes, name, message):
    with pytest.raises(InputError, match=message):
        Projection(torch.ones(1, 2, 16, dtype=dtypes[0]), torch.ones(1, 2, 1, dtype=dtypes[1]), weight_format=name)


def test_inputs_may_be_quantized_by_another_rule_than_the_weights():
    p = build(Case(8, 256, 64, 2, 1, weight_format="fp8-channel", fp8_activations=True))
    output, plain = Fused(p)(p), replace(p, fp8_activations=False)
    assert judge(plain, output).status == "fail"
    assert judge(plain.with_input_quantization(InputQuantization(), InputQuantization()), output).status == "pass"


def test_a_kernel_may_decode_int8_to_16_bits_unless_it_says_otherwise():
    p = build(Case(31, 64, 1, 3, 3, weight_format="int8", group_size=-1, ranks=(63,), seed=5492, negative_ids=True))
    assert judge(p, LINEAR(p)).status == "pass"
    assert judge(p, LINEAR(p), Precision(set(USUAL_PLACES) - {"decoded"})).status == "fail"


def test_cases_and_the_command_line_need_no_torch():
    code = "import sys, moecheck.cli.check, moecheck.cli.fuzz; moecheck.Case(1, 32, 32, 1, 1, weight_format='int8').id"
    assert subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"]).returncode == 0
