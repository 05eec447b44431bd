"""The CUDA experts: their layouts and compiling anywhere, and their results on a Hopper GPU."""

from dataclasses import replace

import pytest
import torch

from moecheck import Activation, Case, InputError, InputQuantization, Unsupported, build, judge, load_target, optimized
from moecheck.fuzz.search.space import Space
from moecheck.fuzz.search.steering import case_of_scale
from moecheck.optimized import MoELayer
from moecheck.optimized.hopper import fragments, requirements
from moecheck.optimized.hopper.combining import compile_combine
from moecheck.optimized.hopper.compiling import NARROW, WIDE, WIDE_FP8, Shape, Variant, compile_experts
from moecheck.optimized.hopper.planning import MAX_BINS, compile_plan
from moecheck.optimized.hopper.small_batch import SmallBatch, compile_small_batch
from moecheck.optimized.pairs_cuda import IndexTypes

CASE = Case(700, 288, 160, 5, 2, weight_format="mxfp4", activation="swiglu_oai", bias=True, ranks=(33, 5, 16))
PLAIN = replace(CASE, hidden=200, intermediate=72, weight_format="plain", activation="silu", bias=False)
FOUR_BITS = [replace(CASE, weight_format=name, zero_points=name == "int4") for name in ("nvfp4", "int4")]
FP8 = replace(CASE, hidden=400, intermediate=1168, weight_format="fp8-block", input_quantization="fp8-group")
UE8M0 = replace(FP8, dtype="float16", activation="relu2_no_mul", bias=False, input_quantization="fp8-group-ue8m0")
WEIGHTED = replace(FP8, input_quantization="none", fp8_activations=True, weight_on_input=True)
PRECISION = optimized.TARGET.precision
SHAPES = {"narrow": NARROW, "wide": WIDE, "wide in FP8": WIDE_FP8}
hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


@pytest.mark.parametrize(
    ("variant", "shape"),
    [
        (Variant(False, "mxfp4", True, "swiglu_oai"), "narrow"),
        (Variant(True, "plain", False, "relu2", weight_on_input=True), "narrow"),
        pytest.param(Variant(True, "mxfp4", True, "gelu"), "wide", marks=pytest.mark.slow),
        (Variant(True, "int4_zeros", True, "silu"), "narrow"),
        pytest.param(Variant(False, "nvfp4", True, "silu"), "wide", marks=pytest.mark.slow),
        (Variant(False, "plain", True, "gelu_tanh"), "wide"),
        (Variant(False, "fp8", True, "silu"), "narrow"),
        pytest.param(Variant(True, "fp8", False, "relu2"), "wide in FP8", marks=pytest.mark.slow),
    ],
)
def test_the_experts_compile(variant, shape):
    assert compile_experts(variant, SHAPES[shape]).startswith(b"\x7fELF")


@pytest.mark.parametrize("weights", fragments.STRIP_BYTES)
def test_the_kernels_for_small_batches_compile(weights):
    variant = Variant(weights in ("fp8", "nvfp4"), weights, weights != "int4", "silu", weights == "plain")
    assert compile_small_batch(variant, SmallBatch(), IndexTypes(torch.int64)).startswith(b"\x7fELF")


def test_the_plan_and_the_sum_compile():
    types = IndexTypes(torch.int64, torch.int32, torch.int64)
    assert compile_plan(types).startswith(b"\x7fELF")
    assert compile_combine(False, types).startswith(b"\x7fELF")


def test_a_step_of_fp8_has_its_codes_and_then_the_scale_of_each_side():
    p = build(FP8)
    packed, _ = fragments.pack_weights([p.gate, p.up], p.x.dtype)
    step = packed[3, 5, 2]  # rows 320 to 383 of each side, and inputs 256 to 383
    # Thread 6 is the third of the second quad: rows 2 and 3, and of each 32 inputs 8 to 11 and 24 to 27.
    wanted = [p.up.weight[3, 320 + row, 288 + at : 292 + at].view(torch.uint8) for at in (8, 24) for row in (2, 3)]
    assert torch.equal(step[:16384].view(4, 2, 128, 16)[1, 1, 6], torch.cat(wanted))
    assert step[16384:16392].view(torch.float32).tolist() == [p.gate.scales[3, 2, 2], p.up.scales[3, 2, 2]]


def test_a_thread_finds_its_weights_where_the_tensor_cores_want_them():
    gate, up = torch.arange(2 * 70 * 32).view(2, 1, 70, 32)
    units = fragments.as_units([gate, up]).view(2, 2, 2, 128, 8)  # strip, unit, side, thread, value
    # Thread 6 is the third of the second quad: rows 2 and 3, and of each 16 inputs 4, 5, 12 and 13.
    wanted = [up[0, 64 + row, 16 + at + n] for at in (4, 12) for row in (2, 3) for n in (0, 1)]
    assert units[1, 1, 1, 6].tolist() == wanted
    assert not units[1, :, :, 12:].any()  # rows 70 and on are padding


@pytest.mark.parametrize("case", [CASE, PLAIN, FP8], ids=["mxfp4", "plain", "fp8"])
def test_the_memory_estimate_knows_the_packed_size(case):
    p = build(case)
    held = 0
    for sides in ([p.gate, p.up], [p.down]):
        weights, _ = fragments.pack_weights(sides, p.x.dtype)
        held += weights.nbytes + 1024 * len(weights) * weights.shape[1]
    assert held == fragments.packed_bytes(5, p.hidden, p.intermediate, True, p.up.format, 0, 0)


@pytest.mark.parametrize("weight_format", ["plain", "fp8-block", "nvfp4", "int4"])
@pytest.mark.parametrize("sizes", [{"experts": 512}, {"shared_intermediate": 8192}], ids=str)
def test_the_estimate_covers_what_the_cuda_kernels_hold(weight_format, sizes, monkeypatch):
    monkeypatch.setattr(requirements, "_runs_on", lambda device: True)
    case = replace(Case(4, 32, 32, 2, 2, weight_format=weight_format, fp8_activations="fp8" in weight_format), **sizes)
    layer = MoELayer(build(case), kernels="cuda")
    layers = [each for each in (layer, layer._shared) if each]
    held = sum(matmul._weights.nbytes for each in layers for matmul in each._backend._matmuls)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert held < load_target("optimized-cuda").memory(case)


def test_a_choice_of_kernels_that_cannot_be_met_is_refused(device):
    p = build(replace(PLAIN, tokens=3, hidden=20), device)
    assert MoELayer(p).kernels == "triton"
    with pytest.raises(Unsupported, match="the CUDA experts need"):
        MoELayer(p, kernels="cuda")
    with pytest.raises(InputError, match="auto, cuda or triton"):
        MoELayer(p, kernels="fast")
    with pytest.raises(InputError, match="does not suit the triton kernels"):
        MoELayer(p)(p, NARROW)


@pytest.mark.parametrize(
    ("changes", "kernels"),
    [
        ({}, "cuda"),
        ({"activation": "swiglu_oai", "activation_parameters": (1.25, 3.0, 1.0)}, "cuda"),
        ({"repeated_ids": True, "padded_tokens": True}, "cuda"),
        ({"activation": "swiglu_oai", "activation_parameters": (1.702, 7.0, 0.5)}, "triton"),
        ({"activation": "swiglu_clamped"}, "triton"),
        ({"activation": "swiglu_step"}, "triton"),
        ({"activation": "situ"}, "triton"),
        ({"input_quantization": "fp8-token"}, "triton"),
        ({"weight_format": "nvfp4"}, "cuda"),
        ({"weight_format": "int4"}, "triton"),
        ({"weight_format": "fp8-block", "input_quantization": "fp8-group-ue8m0"}, "cuda"),
        ({"weight_format": "fp8-block", "fp8_activations": True}, "cuda"),
        ({"weight_format": "fp8-block"}, "triton"),
        ({"weight_format": "fp8-block", "input_quantization": "fp8-static"}, "triton"),
        ({"weight_format": "fp8-channel", "input_quantization": "fp8-token"}, "triton"),
    ],
)
def test_on_hopper_what_the_cuda_kernels_lack_goes_to_triton(changes, kernels, monkeypatch):
    monkeypatch.setattr(requirements, "_runs_on", lambda device: True)
    assert MoELayer(build(Case(3, 32, 32, 2, 2, **changes))).kernels == kernels


def test_the_cuda_target_declares_what_those_kernels_take(monkeypatch):
    monkeypatch.setattr(requirements, "_runs_on", lambda device: True)
    target = load_target("optimized-cuda")
    cases = [case_of_scale(Space(target.supports), "tiny", seed) for seed in range(40)]
    for case in (each for each in cases if not each.past_limit and not each.split):
        assert target.prepare(build(case)).kernels == "cuda"
    assert {case.storage.family for case in cases} == {"plain", "fp8", "mxfp4", "nvfp4", "int4"}
    with pytest.raises(Unsupported, match="INT4 scales in the dtype of x"):
        target.prepare(build(replace(CASE, weight_format="int4", group_size=16)))


def test_the_cuda_kernels_refuse_a_later_call_with_what_they_lack(monkeypatch):
    monkeypatch.setattr(requirements, "_runs_on", lambda device: True)
    p = build(Case(3, 32, 32, 2, 2, activation="swiglu_oai"))
    layer = MoELayer(p, kernels="cuda")
    with pytest.raises(Unsupported, match="a beta of 1"):
        layer(replace(p, activation=Activation("swiglu_oai", beta=0)))
    with pytest.raises(InputError, match="was prepared for"):
        layer(p.with_input_quantization(None, InputQuantization()))


@hopper
@pytest.mark.parametrize("case", [CASE, PLAIN, *FOUR_BITS, FP8, UE8M0, WEIGHTED], ids=str)
def test_every_shape_and_block_width_gives_the_same_bits(case):
    p = build(case, "cuda")
    layer = MoELayer(p, kernels="cuda")
    whole = layer(p)
    assert judge(p, whole, load_target("optimized-cuda").precision if case.weight_format == "int4" else PRECISION)
    for tokens in (1, *range(13, 400, 19), 512, 513):
        for shape in (NARROW, WIDE_FP8 if p.up.format == "fp8" else WIDE):
            assert torch.equal(layer(p.select(slice(tokens)), shape), whole[:tokens]), (tokens, shape)


@hopper
@pytest.mark.parametrize(
    "case",
    [
        *(CASE, PLAIN, *FOUR_BITS, FP8, UE8M0, WEIGHTED),
        replace(CASE, hidden=1184, intermediate=1056, shared_a=True),
        replace(PLAIN, dtype="float16", weight_on_input=True, repeated_ids=True, negative_ids=True),
    ],
    ids=str,
)
def test_a_small_batch_is_right_and_gives_the_same_bits_every_time(case):
    p = build(replace(case, tokens=128), "cuda")
    layer, precision = MoELayer(p, kernels="cuda", batch_invariant=False), load_target("optimized-cuda").precision
    shape = SmallBatch()
    for part in (p, p.without_adapters()):
        whole = layer(part, shape)  # the most pairs that it takes, and many more to an expert than one pass holds
        assert judge(part, whole, precision)
        for tokens in (1, 3, 16):
            assert torch.equal(layer(part.select(slice(tokens)), shape), whole[:tokens])


@hopper
def test_a_stage_of_fp8_is_not_refilled_before_its_scales_are_read():
    """With two thread blocks on an SM, one's stores hold up the other's loads from shared memory."""
    p = build(Case(8192, 2048, 768, 128, 8, weight_format="fp8-block", input_quantization="fp8-group"), "cuda")
    layer, crowded = MoELayer(p, kernels="cuda"), Shape(1, 64, 16, 2, read_once=False, team_registers=200, band=8)
    wanted = layer(p)
    assert all(torch.equal(layer(p, crowded), wanted) for _ in range(50))


@hopper
def test_an_output_need_not_be_aligned():
    p = build(PLAIN, "cuda")
    layer, out = MoELayer(p), p.x.new_empty(p.x.numel() + 1)[1:].view_as(p.x)
    assert layer(p, out=out) is out
    assert torch.equal(out, layer(p))


@hopper
@pytest.mark.parametrize("case", [CASE, PLAIN, FOUR_BITS[0], FP8], ids=["mxfp4", "plain", "nvfp4", "fp8"])
def test_the_triton_kernels_are_right_where_cuda_would_be_chosen(case):
    p = build(case, "cuda")
    assert judge(p, MoELayer(p, kernels="triton")(p), PRECISION)


@hopper
@pytest.mark.parametrize("count", [MAX_BINS // 32, MAX_BINS // 32 + 1])
def test_both_sides_of_the_most_bins(count):
    p = build(Case(300, 32, 32, count, 4, ranks=(4,) * 31), "cuda")
    layer = MoELayer(p)
    assert layer.kernels == ("cuda" if 32 * count <= MAX_BINS else "triton")
    assert judge(p, layer(p), PRECISION)
