"""vLLM's experts with no GPU: its Triton kernels in the interpreter, and our packing for its CUDA ones."""

import importlib
import importlib.util
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moecheck import Case, InputQuantization, Unsupported, build, judge, load_target, reference
from moecheck.harness.run_case import run_case
from moecheck.records.ledger import SHIPPED, Ledger
from moecheck.targets.vllm import library, source_tree
from moecheck.targets.vllm.checkpoint_weights import as_checkpoint
from moecheck.targets.vllm.marlin_weights import with_one_global_scale
from tests import marlin_stand_in

needs_source = pytest.mark.skipif(
    not importlib.util.find_spec("vllm") or torch.cuda.is_available(), reason="needs vLLM's source, and no GPU"
)
CPU, BASE = torch.device("cpu"), Case(3, 128, 64, 2, 2)
BLOCKS = replace(BASE, hidden=256, weight_format="fp8-block")
BY_ROW = replace(BASE, weight_format="int8", group_size=-1)


def not_passed(target, cases):
    results = [run_case(case, target, CPU) for case in cases]
    return [f"{each.case}: {each.reason}" for each in results if each.status != "pass"]


@needs_source
def test_triton_experts_take_each_format_rule_and_activation():
    cases = [
        replace(BASE, weight_format="fp8-channel", input_quantization="fp8-token", ranks=(8,), assignment="single"),
        replace(BASE, weight_format="fp8-tensor", input_quantization="fp8-static", activation="situ"),
        replace(BASE, weight_format="fp8-tensor", input_quantization="fp8-tensor", activation="swiglu_clamped"),
        replace(BLOCKS, input_quantization="fp8-group"),
        replace(BLOCKS, input_quantization="fp8-group-ue8m0"),
        replace(BY_ROW, input_quantization="int8-token", activation="swiglu_step", activation_parameters=(1.5,)),
        replace(BY_ROW, input_quantization="int8-static", dtype="float16", bias=True),
        replace(BY_ROW, activation="swiglu_oai", activation_parameters=(1.25, 2.5, 0.5), repeated_ids=True),
        replace(BASE, weight_format="int4", zero_points=True, activation="swiglu_oai"),
        replace(BASE, weight_format="int8", group_size=64, zero_points=True),
    ]
    assert not_passed(load_target("vllm-triton"), cases) == []
    assert not [name for name in sys.modules if name.startswith("vllm")]


@needs_source
def test_a_real_kernel_that_follows_another_rule_is_told_which():
    target, p = load_target("vllm-triton"), build(replace(BLOCKS, tokens=8, input_quantization="fp8-group"))
    rule = InputQuantization.named("fp8-group-ue8m0")
    other = p.with_input_quantization(rule, rule)
    verdict = judge(p, target.prepare(other)(other), target.precision)
    assert not verdict
    assert "fp8-group-ue8m0" in str(verdict)


@needs_source
def test_the_ledgers_quantized_examples_still_fail():
    entries = [each for each in Ledger.named(SHIPPED, "vllm-triton").entries if each.case]
    entries = [each for each in entries if each.case.weight_format != "plain"]
    assert len(entries) == 3
    for each in entries:
        result = run_case(each.case, load_target("vllm-triton"), CPU)
        assert result.status in ("fail", "crash")
        assert each.excuses(result)


@pytest.fixture
def marlin(monkeypatch):
    """The real target, on vLLM's own packing and `MarlinExperts`, with torch in place of the two CUDA operations."""
    monkeypatch.setattr(library, "start", lambda: None)
    tree = source_tree.Experts()
    monkeypatch.setattr(source_tree, "experts", lambda: tree)
    with tree.importable():
        vars(sys.modules["vllm._custom_ops"]).update(
            gptq_marlin_repack=marlin_stand_in.repack,
            gptq_marlin_moe_repack=marlin_stand_in.repack,
            moe_wna16_marlin_gemm=marlin_stand_in.gemm,
        )
        sys.modules[f"vllm.{library.MOE}"].RoutedExperts = object
        for name, members in {
            "distributed.utils": {"verify_group_size_divides_partition": None},
            "model_executor.layers.linear": {"LinearBase": object},
            f"{library.MOE}.routed_experts": {"RoutedExperts": object},
        }.items():
            sys.modules[f"vllm.{name}"] = SimpleNamespace(**members)
        importlib.import_module(f"vllm.{library.MOE}.experts.marlin_moe").get_marlin_workspace = lambda _: None
    yield importlib.import_module("moecheck.targets.vllm.marlin").TARGET
    del sys.modules["moecheck.targets.vllm.marlin"]


@needs_source
def test_marlin_is_given_each_format_in_vllms_layout(marlin):
    cases = [
        replace(BASE, weight_format="int4", zero_points=True, bias=True, activation="swiglu_oai"),
        replace(BASE, weight_format="int4", group_size=64, dtype="float16"),
        replace(BASE, weight_format="int4", group_size=-1, zero_points=True, hidden=40),
        replace(BY_ROW, activation="relu2_no_mul"),
        replace(BASE, weight_format="nvfp4", hidden=48, equal_global_scales=True),
        replace(BASE, weight_format="nvfp4", dtype="float16", activation="relu2_no_mul"),
        replace(BASE, weight_format="mxfp8", bias=True, activation="swiglu_clamped"),
        replace(BASE, weight_format="mxfp4", bias=True, activation="swiglu_oai"),
    ]
    assert not_passed(marlin, cases) == []


def test_merging_global_scales_keeps_the_answer():
    p = build(replace(BASE, weight_format="nvfp4"))
    merged = with_one_global_scale(p)
    assert not torch.equal(p.gate.global_scales, p.up.global_scales)
    assert torch.equal(merged.gate.global_scales, merged.up.global_scales)
    torch.testing.assert_close(reference.layer(merged), reference.layer(p), rtol=1e-5, atol=1e-6)


def test_global_scales_are_not_merged_where_that_would_change_the_answer():
    for changes in ({"ranks": (4,)}, {"activation": "swiglu_clamped"}):
        with pytest.raises(Unsupported, match="one global scale"):
            with_one_global_scale(build(replace(BASE, weight_format="nvfp4", **changes)))


@pytest.mark.parametrize(("weight_format", "bits"), [("int4", 4), ("int8", 8)])
def test_humming_is_given_integers_as_compressed_tensors_packs_them(weight_format, bits):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    p = build(replace(BASE, weight_format=weight_format, zero_points=True))
    config, tensors = as_checkpoint(p)
    scales = tensors["w13_weight_scale"][1].float()
    codes = unpack_from_int32(tensors["w13_weight_packed"][1], bits, (128, 128)).float()
    zeros = unpack_from_int32(tensors["w13_weight_zero_point"][1], bits, scales.shape, packed_dim=0)
    values = (codes.unflatten(1, (-1, config["group_size"])) - zeros[..., None]) * scales[..., None]
    assert torch.equal(values.flatten(1), torch.cat([p.gate.dense(1), p.up.dense(1)]))
