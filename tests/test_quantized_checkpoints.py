"""Checkpoints that compressed-tensors writes, and those of ModelOpt, GPTQ and AWQ as their formats are defined."""

import json

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt_nvfp4 import ModelOptNvfp4Converter
from safetensors.torch import load_file, save_file

from benchmarks.quantized_layer import CALIBRATED, differing, read, write
from moecheck import InputError, Supports, build
from moecheck.core.pins import Pins
from moecheck.runs.planning import plan

E, H, I = 3, 256, 128
SHAPES = {"gate": (I, H), "up": (I, H), "down": (H, I)}
CONFIG = {"model_type": "qwen3_moe", "hidden_act": "silu", "num_experts_per_tok": 2}


def compressed(scheme, folder):
    torch.manual_seed(0)
    weights = {name: (torch.randn(E, *shape) / 16 + 0.02).bfloat16() for name, shape in SHAPES.items()}
    return weights, write(weights, scheme, CONFIG, 0, folder)


def saved(folder, parts, quantization):
    """`parts(out, inputs)` gives the tensors of one expert's projection, and the weight that they stand for."""
    torch.manual_seed(0)
    tensors, weights = {}, {}
    for name, shape in SHAPES.items():
        stored, values = zip(*(parts(*shape) for _ in range(E)), strict=True)
        weights[name] = torch.stack(values)
        for e, each in enumerate(stored):
            tensors |= {f"model.layers.0.mlp.experts.{e}.{name}_proj.{key}": each[key].contiguous() for key in each}
    rewrite(folder, tensors, quantization)
    return weights


def rewrite(folder, tensors, quantization):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": quantization}))


def planned(folder, supports=None, **pins):
    return plan(Pins.of(tokens=4, **pins), "cpu", str(folder), supports=supports)


@pytest.mark.parametrize(
    ("scheme", "weight_format", "rule"),
    [
        ("W4A16", "int4", "none"),
        ("W4A16_ASYM", "int4", "none"),
        ("W4AFP8", "int4", "fp8-token"),
        ("W8A16", "int8", "none"),
        ("W8A8", "int8", "int8-token"),
        ("FP8", "fp8-tensor", "fp8-static"),
        ("FP8_DYNAMIC", "fp8-channel", "fp8-token"),
        ("FP8_BLOCK", "fp8-block", "fp8-group"),
        ("NVFP4A16", "nvfp4", "none"),
        ("NVFP4", "nvfp4", "nvfp4"),
        ("MXFP4", "mxfp4", "mxfp4"),
        ("MXFP8", "mxfp8", "mxfp8"),
    ],
)
def test_compressed_tensors_is_read_to_its_own_values(scheme, weight_format, rule, tmp_path):
    plain, theirs = compressed(scheme, tmp_path)
    assert differing(read(str(tmp_path), 0), theirs) == 0
    assert 0 < (theirs["down"].float() - plain["down"]).norm() < 0.2 * plain["down"].norm()
    found = planned(tmp_path)
    assert (found.cases[0].weight_format, found.cases[0].input_quantization) == (weight_format, "none")
    assert [f"--input-quantization {rule} " in note for note in found.notes].count(True) == (rule != "none")
    assert found.input_rule == rule


@pytest.mark.parametrize(("scheme", "rule", "largest"), [("NVFP4", "nvfp4", 448 * 6), ("FP8", "fp8-static", 448)])
def test_a_static_rule_takes_the_largest_of_the_checkpoints_scales(scheme, rule, largest, tmp_path):
    compressed(scheme, tmp_path)
    (case,) = planned(tmp_path, input_quantization=rule, local_experts=(0,)).cases
    scales = {name: q.input_quantization.scale * largest / 1.02 for name, q in build(case).projections.items()}
    assert scales == pytest.approx(CALIBRATED)
    supports = Supports(weight_formats=(case.weight_format,), input_quantizations=("fp8-token", rule))
    assert planned(tmp_path, supports).cases[0].input_quantization == rule
    assert "no scales for int8-static" in planned(tmp_path, input_quantization="int8-static").notes[-1]


def test_modelopts_nvfp4_is_what_compressed_tensors_converts_it_to(tmp_path):
    def parts(out, inputs):
        stored = {"weight": torch.randint(256, (out, inputs // 2), dtype=torch.uint8)}
        stored["weight_scale"] = (448 * torch.rand(out, inputs // 16)).to(torch.float8_e4m3fn)
        return stored | {"weight_scale_2": torch.rand(()), "input_scale": torch.rand(())}, torch.empty(0)

    def as_read():
        p = build(planned(tmp_path, input_quantization="nvfp4").cases[0])
        return [(q.dense(slice(None)), q.input_quantization.scale) for q in p.projections.values()]

    saved(tmp_path, parts, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    before, converter = as_read(), ModelOptNvfp4Converter(targets=["re:.*_proj$"])
    converted = converter.process(load_file(tmp_path / "model.safetensors"))
    assert not any(name.endswith("weight_scale_2") for name in converted)
    rewrite(tmp_path, converted, converter.update_config(None).model_dump(mode="json"))
    torch.testing.assert_close(before, as_read(), rtol=1e-6, atol=0)


def words(codes, bits, order=None):
    """Each row's integers in int32, lowest bits first."""
    each_word = codes.long().unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (each_word << torch.arange(0, 32, bits)).sum(2).to(torch.int32)


def integers(method, bits=4, symmetric=False, less=0, shuffled=False):
    def parts(out, inputs):
        codes, scales = torch.randint(2**bits, (inputs, out)), torch.rand(inputs // 64, out).half()
        zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(1, 2**bits, scales.shape)
        group = (torch.randperm if shuffled else torch.arange)(inputs, dtype=torch.int32) // 64
        if method == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            stored = {"qweight": words(codes, 4, order), "qzeros": words(zeros, 4, order)}
        else:
            stored = {"qweight": words(codes.T, bits).T, "qzeros": words(zeros - less, bits), "g_idx": group}
        return stored | {"scales": scales}, ((codes - zeros[group]) * scales[group].float()).T

    return parts


@pytest.mark.parametrize(
    ("parts", "settings"),
    [
        (integers("gptq", symmetric=True, less=1), {"sym": True}),
        (integers("gptq", less=1), {"sym": False}),
        (integers("gptq", bits=8, less=1), {"sym": False}),
        (integers("gptq"), {"sym": False, "checkpoint_format": "gptq_v2"}),
    ],
)
def test_gptq(parts, settings, tmp_path):
    weights = saved(tmp_path, parts, {"quant_method": "gptq", "group_size": 64, **settings})
    assert differing(read(str(tmp_path), 0), weights) == 0
    (case,) = planned(tmp_path).cases
    assert (case.group_size, case.zero_points) == (64, not settings["sym"])


def test_awq_and_what_compressed_tensors_converts_it_to(tmp_path):
    weights = saved(tmp_path, integers("awq"), {"quant_method": "awq", "version": "GEMM", "group_size": 64})
    assert differing(read(str(tmp_path), 0), weights) == 0
    converter = AutoAWQConverter(group_size=64)
    converted = converter.process(load_file(tmp_path / "model.safetensors"))
    rewrite(tmp_path, converted, converter.update_config(None).model_dump(mode="json"))
    assert differing(read(str(tmp_path), 0), weights) == 0


def fp8_with_exponents(out, inputs):
    codes = torch.randn(out, inputs).to(torch.float8_e4m3fn)
    exponents = torch.randint(118, 123, (out // 128, inputs // 128), dtype=torch.uint8)
    scales = torch.kron(2.0 ** (exponents.int() - 127), torch.ones(128, 128))
    return {"weight": codes, "weight_scale_inv": exponents}, codes.float() * scales


def test_scales_of_uint8_are_exponents(tmp_path):
    weights = saved(tmp_path, fp8_with_exponents, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert differing(read(str(tmp_path), 0), weights) == 0
    assert planned(tmp_path).input_rule == "fp8-group-ue8m0"


@pytest.mark.parametrize(
    ("parts", "quantization", "message"),
    [
        (integers("gptq", less=1, shuffled=True), {"quant_method": "gptq", "sym": False}, "act-order"),
        (integers("gptq", symmetric=True), {"quant_method": "gptq", "sym": True}, "says sym, but"),
        (integers("awq"), {"quant_method": "awq", "version": "gemv"}, "only gemm can be read"),
        (integers("awq"), {"quant_method": "awq", "group_size": 128}, "groups of 128"),
        (integers("awq"), {"quant_method": "quark"}, "quant_method 'quark'"),
        (integers("awq"), None, "must be gptq or awq"),
        (fp8_with_exponents, {"quant_method": "fp8", "weight_block_size": [64, 64]}, "blocks of 128×128"),
    ],
)
def test_a_packing_that_cannot_be_read_is_named(parts, quantization, message, tmp_path):
    saved(tmp_path, parts, quantization)
    with pytest.raises(InputError, match=message):
        planned(tmp_path)


def test_asymmetric_weights_that_have_lost_their_zero_points_are_refused(tmp_path):
    compressed("W4A16_ASYM", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if "zero_point" not in name}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="no weight_zero_point"):
        planned(tmp_path)
