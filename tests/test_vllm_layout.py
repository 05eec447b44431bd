import enum
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moecheck import Activation, Case, InputError, build, from_vllm, judge, reference


def fused(gate, up, dim, interleaved):
    if gate is None:
        return None
    return torch.stack([gate, up], dim + 1).flatten(dim, dim + 1) if interleaved else torch.cat([gate, up], dim)


@pytest.mark.parametrize(
    ("weight_format", "activation"),
    [("plain", "silu"), ("mxfp4", "swiglu_oai"), ("fp8-block", "silu"), ("fp8-channel", "gelu")],
)
def test_tensors_in_vllms_layout_give_the_same_layer(weight_format, activation):
    p = build(Case(9, 64, 128, 4, 2, "bfloat16", weight_format, activation, True, (4, 8), (1,), local_experts=(3, 1)))
    gate, up, down = p.projections.values()
    interleaved = activation == "swiglu_oai"
    made = from_vllm(
        *(p.x, fused(gate.weight, up.weight, 1, interleaved), down.weight, p.topk_weights, p.topk_ids.long()),
        activation="swigluoai" if interleaved else activation,
        w13_scale=fused(gate.scales, up.scales, 1, interleaved),
        w2_scale=down.scales,
        w13_bias=fused(gate.bias, up.bias, 1, interleaved),
        w2_bias=down.bias,
        w13_lora_a=(gate.lora_a, up.lora_a),
        w13_lora_b=fused(gate.lora_b, up.lora_b, 2, True) if interleaved else (gate.lora_b, up.lora_b),
        w2_lora_a=(down.lora_a,),
        w2_lora_b=down.lora_b,
        token_lora_mapping=p.token_slot,
        adapter_enabled=torch.tensor([1, 0, 0]),
        expert_map=p.expert_map,
    )
    assert torch.equal(reference.layer(made), reference.layer(p))


def test_a_tensor_of_another_layout_is_named():
    p = build(Case(3, 64, 32, 4, 2))
    w13 = torch.cat([p.gate.weight, p.up.weight], 1)
    with pytest.raises(InputError, match=r"down \(4, 64, 32\); got"):
        from_vllm(p.x, w13, p.down.weight.mT, p.topk_weights, p.topk_ids)


def test_a_kernel_that_works_in_place_does_not_change_the_problem():
    x, w13, w2, ids = torch.ones(2, 8), torch.ones(1, 8, 8), torch.ones(1, 8, 4), torch.zeros(2, 1, dtype=torch.int32)
    p = from_vllm(x, w13, w2, torch.ones(2, 1), ids)
    assert judge(p, x.zero_()).status == "fail"
    with pytest.raises(InputError, match="topk_weights comes first"):
        from_vllm(x, w13, w2, ids, torch.ones(2, 1))


def first(p, name):
    return fused(getattr(p.gate, name), getattr(p.up, name), 1, False)


def called(p, w13=None, w2=None, **options):
    weights = first(p, "weight") if w13 is None else w13, p.down.weight if w2 is None else w2
    return from_vllm(p.x, *weights, p.topk_weights, p.topk_ids, **options)


def same_layer(made, p):
    return torch.equal(reference.layer(made), reference.layer(p))


@pytest.mark.parametrize("weight_format", ["int4", "int8", "nvfp4", "mxfp8", "fnuz-block", "fnuz-channel"])
def test_the_tensors_tell_the_format(weight_format):
    p = build(Case(5, 256, 128, 3, 2, weight_format=weight_format))
    scales = {"w13_scale": first(p, "scales"), "w2_scale": p.down.scales}
    if weight_format == "nvfp4":
        scales["w13_global_scale"] = torch.stack([p.gate.global_scales, p.up.global_scales], 1)
        scales["w2_global_scale"] = p.down.global_scales
    made = called(p, **scales)
    assert made.up.storage.name == weight_format
    assert same_layer(made, p)


def test_zero_points_and_unsigned_codes_as_vllms_triton_kernel_reads_them():
    p = build(Case(5, 64, 64, 3, 2, weight_format="int4", zero_points=True))
    w13_zp, w2_zp = (zeros[:, ::2] + 16 * zeros[:, 1::2] for zeros in (first(p, "zeros"), p.down.zeros))
    assert same_layer(called(p, w13_scale=first(p, "scales"), w2_scale=p.down.scales, w13_zp=w13_zp, w2_zp=w2_zp), p)

    p = build(Case(5, 64, 64, 3, 2, weight_format="int8", zero_points=True))
    signed = first(p, "weight"), p.down.weight, first(p, "zeros"), p.down.zeros
    w13, w2, w13_zp, w2_zp = ((each.int() + 128).to(torch.uint8) for each in signed)
    made = called(p, w13, w2, w13_scale=first(p, "scales"), w2_scale=p.down.scales, w13_zp=w13_zp, w2_zp=w2_zp)
    assert same_layer(made, p)


def test_fp8_scales_that_are_exponents():
    p = build(Case(5, 256, 128, 3, 2, weight_format="fp8-block-ue8m0"))
    w13_scale, w2_scale = ((each.log2() + 127).to(torch.uint8) for each in (first(p, "scales"), p.down.scales))
    assert same_layer(called(p, w13_scale=w13_scale, w2_scale=w2_scale), p)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (enum.Enum("MoEActivation", {"STEP": "swiglustep"}).STEP, {}, Activation("swiglu_step")),
        ("silu", {"swiglu_limit": 10, "swiglu_alpha": 1}, Activation("swiglu_clamped", limit=10)),
        ("swigluoai_uninterleave", {"swiglu_limit": 3}, Activation("swiglu_oai", alpha=1, limit=3, beta=0)),
        ("situ", {"activation_situ_beta": 2}, Activation("situ", gate_cap=2, up_cap=0)),
        ("gelu_pytorch_tanh", {}, Activation("gelu_tanh")),
    ],
)
def test_vllms_activations(name, options, expected):
    p = build(Case(5, 32, 16, 3, 1, weight_on_input=True))
    made = called(p, activation=name, apply_router_weight_on_input=True, **options)
    assert made.activation == expected
    assert same_layer(made, replace(p, activation=expected))


@pytest.mark.parametrize("activation", ["relu2_no_mul", lambda up: up.relu().square()])
def test_ungated_experts(activation):
    p = build(Case(5, 32, 17, 3, 2, activation="relu2_no_mul", ranks=(4,)))
    factors = {"w13_lora_a": p.up.lora_a, "w13_lora_b": p.up.lora_b, "w2_lora_a": p.down.lora_a}
    factors |= {"w2_lora_b": p.down.lora_b, "token_lora_mapping": p.token_slot}
    assert same_layer(called(p, p.up.weight, activation=activation, **factors), p)


def quant_config(**given):
    names = """w1_scale w2_scale w1_zp w2_zp w1_bias w2_bias a1_scale a2_scale g1_alphas g2_alphas gemm1_clamp_limit
    gemm1_alpha gemm1_beta quant_dtype weight_quant_dtype block_shape per_act_token_quant"""
    return SimpleNamespace(**dict.fromkeys(names.split()) | given)


def test_static_input_scales_as_arguments_or_in_a_quant_config():
    p = build(Case(5, 32, 16, 3, 2, weight_format="fp8-tensor", input_quantization="fp8-static"))
    w13_scale, w2_scale = first(p, "scales")[:, :, 0], p.down.scales.flatten()
    inputs = {"a1_scale": torch.full((3,), p.up.input_quantization.scale), "a2_scale": p.down.input_quantization.scale}
    config = quant_config(w1_scale=w13_scale, w2_scale=w2_scale, quant_dtype=torch.float8_e4m3fn, **inputs)
    assert same_layer(called(p, w13_scale=w13_scale, w2_scale=w2_scale, **inputs), p)
    assert same_layer(called(p, quant_config=config), p)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "gelu", "swiglu_limit": 7}, "gelu has no use for swiglu_limit"),
        ({"swiglu_limit": 7, "swiglu_alpha": 1.702}, "silu has no use for swiglu_alpha"),
        ({"activation": "situ"}, "needs activation_situ_beta"),
        ({"input_quantization": "nvfp4", "a1_scale": 1.0}, "takes both"),
        ({"input_quantization": "fp8-static", "a1_scale": torch.tensor([1.0, 2.0])}, "one number for all experts"),
        ({"w13_global_scale": torch.ones(3)}, "take no global_scales"),
        ({"global_num_experts": 6}, "make it 3"),
        ({"quant_config": quant_config(quant_dtype="nvfp4")}, "differs by back end"),
        ({"quant_config": quant_config(quant_dtype="fp8", block_shape=[128, 128])}, "fp8-group-ue8m0"),
        ({"quant_config": {}}, "must be a FusedMoEQuantConfig"),
    ],
)
def test_an_argument_that_cannot_be_applied_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        called(build(Case(5, 32, 16, 3, 2)), **options)


def test_a_block_of_scales_over_gate_and_up_is_refused():
    p = build(Case(5, 256, 96, 3, 2, weight_format="fp8-block"))
    with pytest.raises(InputError, match="covers rows of both"):
        called(p, w13_scale=first(p, "scales"), w2_scale=p.down.scales)
