"""Quantized inputs: the rules, and an oracle that follows them."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, InputQuantization, Precision, build, expect, judge, reference
from moecheck.core.case_parts import Split
from moecheck.core.input_quantization import RULES
from moecheck.fuzz.faults.catalog import as_target
from moecheck.fuzz.faults.full_model import Full, FullStepwise
from moecheck.fuzz.faults.quantizers import ByReciprocals, InTheDtypeOfX, OnLocalRows, WithFloors
from moecheck.harness.run_case import run_case
from moecheck.inputs.generate import calibrated, later_call
from moecheck.targets.stock import LINEAR

every_rule = pytest.mark.parametrize("name", RULES)


def rows(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(64, 256, generator=generator) * torch.exp2(torch.randint(-4, 4, (64, 1), generator=generator))
    return values.index_fill(0, torch.tensor([3]), 0).to(dtype).float()


def with_larger(p, name, factor):
    q = p.projections[name]
    return replace(p, **{name: replace(q, lora_b=(q.lora_b.float() * factor).to(q.lora_b.dtype))})


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rule_gives_what_the_reference_does(name, dtype):
    rule = calibrated(name)[0]
    assert rule.name == name
    assert torch.equal(rule(rows(dtype)), reference.quantized(rule, rows(dtype)).float())


@pytest.mark.parametrize(
    ("rule", "given", "wanted"),
    [
        (InputQuantization(), [448, 17, 19, 0.001], [448, 16, 20, 2**-9]),
        (InputQuantization(2, scaling="ceil"), [449, 3.125, 448, 3.125], [448, 3, 448, 3]),
        (InputQuantization(codes="int8", truncates=True), [127, 1.9, -1.9], [127, 1, -1]),
        (InputQuantization(codes="int8", scaling="static", scale=0.5), [100, -100, 0.75], [63.5, -64, 1]),
        (InputQuantization(2, "fp4", "floor"), [7.5, 0.75, 5, 2.5], [6, 1, 4, 2]),
        (InputQuantization(2, "fp4", "even"), [7, 0.75, 6.9, 0.75], [8, 1, 6, 1]),
        (InputQuantization(2, "fp4", "e4m3", 0.5), [3.1, 1, 2000, 100], [3, 1, 1344, 112]),
    ],
)
def test_known_values(rule, given, wanted):
    assert reference.quantized(rule, torch.tensor([given])).tolist() == [wanted]


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("mxfp8", "rceil"),
        ("mxfp8-floor", "floor"),
        ("mxfp4", "even"),
        ("mxfp4-floor", "floor"),
        ("mxfp4-ceil", "rceil"),
    ],
)
def test_the_mx_rules_are_torchaos(name, mode):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    codes = torch.float8_e4m3fn if "fp8" in name else torch.float4_e2m1fn_x2
    theirs = mx.MXTensor.to_mx(rows(), codes, 32, mx.ScaleCalculationMode(mode)).dequantize(torch.float32)
    assert torch.equal(reference.quantized(RULES[name], rows()).float(), theirs)


def test_the_nvfp4_rule_is_torchaos():
    nvfp4 = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    theirs = nvfp4.NVFP4Tensor.to_nvfp4(rows(), per_tensor_scale=torch.tensor(2.0**-7)).dequantize(torch.float32)
    assert torch.equal(reference.quantized(InputQuantization.named("nvfp4", 2.0**-7), rows()).float(), theirs)


@every_rule
def test_no_arithmetic_of_a_rule_raises_an_alarm(name, device):
    narrow = RULES[name].size_step(1)
    for changes in ({"intermediate": narrow}, {"values": "constant"}, {"values": "faint", "local_experts": (2, 0)}):
        p = build(replace(Case(9, 160, 64, 3, 2, ranks=(4,), input_quantization=name), **changes), device)
        expectation = expect(p)
        outputs = {"stock": LINEAR(p)} | {
            each.__name__: each(p)(p) for each in (ByReciprocals, WithFloors, OnLocalRows)
        }
        assert {kernel for kernel, output in outputs.items() if not expectation.judge(output, diagnose=False)} == set()


@pytest.mark.parametrize("name", ["fp8-token", "int8-tensor", "nvfp4"])
@pytest.mark.parametrize("split", [Split(ep=2, tp=2), Split(tp=2, sharded_adapters=True)])
def test_each_rank_has_scales_of_its_own(name, split, device, budget):
    case = Case(9, 64, 64, 4, 2, ranks=(4,), input_quantization=name, split=split, padded_tokens=True)
    assert run_case(replace(case, shared_intermediate=32), as_target(FullStepwise), device, budget).status == "pass"


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({"weight_format": "fp8-block", "fp8_activations": True}, 1.03),
        ({"weight_format": "fp8-block", "input_quantization": "fp8-group"}, 1.03),
        ({"weight_format": "nvfp4", "input_quantization": "nvfp4"}, 1.10),
    ],
)
def test_an_adapters_term_that_is_a_little_too_large_is_caught(changes, factor, device):
    p = build(Case(64, 512, 512, 4, 2, ranks=(16,), **changes), device)
    expectation = expect(p)
    assert expectation.judge(ByReciprocals(p)(p), diagnose=False)
    for wrong in (with_larger(p, name, factor) for name in p.projections):
        assert expectation.judge(ByReciprocals(wrong)(wrong), diagnose=False).status == "fail"


@pytest.mark.parametrize(
    ("declared", "used", "words"),
    [
        ("fp8-group", "fp8-group-ue8m0", "quantized as fp8-group-ue8m0"),
        ("fp8-token", "fp8-group", "quantized as fp8-group"),
        ("int8-group", "int8-group-truncated", "quantized as int8-group-truncated."),
        ("mxfp4", "mxfp4-floor", "quantized as mxfp4-floor."),
        ("nvfp4", "none", "are not quantized"),
        ("none", "int8-token", "quantized as int8-token."),
    ],
)
def test_a_kernel_that_follows_another_rule_is_told_which(declared, used, words, device):
    p, other = (build(Case(12, 256, 256, 2, 1, input_quantization=name), device) for name in (declared, used))
    verdict = judge(p, Full(other)(other))
    assert (verdict.status, verdict.cause) == ("fail", "input quantization")
    assert words in verdict.explanation


@pytest.mark.parametrize(
    ("rule", "group_span", "is_caught"),
    [("fp8-group", 128, True), ("fp8-group", None, False), ("fp8-token", 128, False)],
)
def test_a_span_for_groups_narrows_the_budget_of_inputs_in_groups_alone(rule, group_span, is_caught):
    weight_format = "fp8-block" if rule == "fp8-group" else "fp8-channel"
    p = build(Case(2, 7168, 128, 1, 1, weight_format=weight_format, input_quantization=rule))
    expectation = expect(p, Precision(fp8_span=2**17, fp8_group_span=group_span))
    right = reference.layer(p).to(p.x.dtype)
    assert (expectation.judge(0.7 * right, diagnose=False).status == "fail") == is_caught
    assert expectation.judge(right, diagnose=False).status == ("pass" if is_caught else "inconclusive")


def test_a_kernel_that_scales_in_16_bits_must_say_so(device):
    p = build(Case(32, 256, 256, 2, 1, input_quantization="nvfp4"), device)
    assert judge(p, InTheDtypeOfX(p)(p)).looser_contract == "rounding at input_scaling"
    assert judge(p, InTheDtypeOfX(p)(p), InTheDtypeOfX.precision)


def test_a_contract_that_zeros_would_pass_is_never_advised(device):
    p = build(Case(7, 64, 32, 4, 2, input_quantization="fp8-static", values="cancelling"), device)
    one_expert = replace(p, topk_weights=p.topk_weights * (p.topk_ids == 0))
    output = reference.layer(one_expert).to(p.x.dtype)
    assert judge(p, output, InTheDtypeOfX.precision).status == "inconclusive"
    verdict = judge(p, output)
    assert (verdict.cause, verdict.looser_contract) == ("expert missing", "")


@pytest.mark.parametrize("weight", [0, 1e-7])
def test_a_tiny_routing_weight_leaves_the_scale_of_the_batch_known(weight, device):
    p = build(Case(7, 64, 32, 4, 2, "float16", input_quantization="fp8-tensor"), device)
    p.topk_weights[3, 0] = weight
    right = Full(p)(p)
    assert judge(p, right)
    assert judge(p, 1.05 * right).status == "fail"


def test_padding_rows_may_hold_anything_but_real_ones_may_not(device):
    p = build(Case(8, 64, 32, 2, 1, padded_tokens=True, input_quantization="fp8-tensor"), device)
    assert p.x.isnan().all(1).tolist() == p.padding.tolist() == [False] * 6 + [True] * 2
    output = LINEAR(p).masked_fill(p.padding[:, None], torch.inf)
    assert judge(p, output)
    assert judge(p, output.roll(-1, 0)).status == "fail"
    assert judge(p.select(slice(6, 8)), output[6:]).status == "inconclusive"
    with pytest.raises(InputError, match="Mark such tokens as padding"):
        judge(replace(p, padding=None), output)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scaling": "static"}, "a scale is given with static"),
        ({"scaling": "static", "scale": 0}, "above zero"),
        ({"scaling": "tensor", "group": 32}, "no group"),
        ({"codes": "int3"}, "codes must be one of"),
        ({"truncates": True}, "only INT8"),
    ],
)
def test_a_rule_that_means_nothing_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        InputQuantization(**settings)


def test_a_scale_that_another_ranks_loud_token_may_have_set_raises_no_alarm(device):
    case = Case(32, 128, 256, 4, 1, activation="swiglu_step", activation_parameters=(3,), bias=True, ranks=(130,))
    case = replace(case, weight_format="int4", group_size=128, input_quantization="int8-tensor", seed=32435)
    case = replace(case, values="loud_token", split=Split(2, 2, (0, 1, 0, 1), sharded_adapters=True))
    assert run_case(case, as_target(OnLocalRows), device).status == "inconclusive"


def test_two_codes_that_one_scale_flips_together_raise_no_alarm():
    """Two of token 43's values lie 0.2% from a boundary, and the kernel's largest value is that much too small."""
    case = Case(128, 32, 32, 1, 1, "float16", "mxfp8", "situ", ranks=(15,) * 8, seed=50715, calls=(64,))
    case = replace(case, activation_parameters=(2.5, 6.0), input_quantization="fnuz-token")
    p = later_call(case, build(case), 0)
    assert judge(p, FullStepwise(p)(p))


@pytest.mark.parametrize("activation", ["swiglu_step", "gelu_tanh_no_mul"])  # with the second, most values saturate
def test_a_scale_that_is_subnormal_in_float16_raises_no_alarm_if_that_is_declared(activation, device):
    case = Case(63, 32, 63, 1, 1, "float16", activation=activation, values="faint", input_quantization="fnuz-static")
    assert run_case(replace(case, seed=19514), as_target(InTheDtypeOfX), device).status == "pass"


@pytest.mark.parametrize("seed", [1, 4, 9])
def test_a_ranks_finer_scale_for_values_of_a_few_steps_raises_no_alarm(seed, device):
    case = Case(
        13, 288, 4, 17, 5, "float16", activation="gelu_tanh", bias=True, ranks=(2,), assignment="last", seed=seed
    )
    case = replace(case, routing="hot", input_quantization="int8-tensor", split=Split(2, 2, sharded_adapters=True))
    assert run_case(case, LINEAR, device).status == "pass"


def test_an_expert_whose_share_is_too_small_to_square_raises_no_alarm():
    """One of token 0's experts has a hidden value of 10⁻¹⁶³."""
    ranks = (3, 8, 8, 8, 1, 3, 1, 4, 8, 1, 1, 4, 3, 8, 1, 1, 2, 3, 8, 8, 1, 8, 2, 4, 1, 3, 1, 8, 8, 4, 4)
    case = Case(11, 63, 3, 8, 2, activation="swiglu_oai", ranks=ranks, values="loud_token", seed=24835)
    p = build(replace(case, activation_parameters=(1.25, 2.5, 0.5), input_quantization="fp8-group", padded_tokens=True))
    assert judge(p, LINEAR(p))


@pytest.mark.parametrize("seed", [0, 15])
def test_a_dynamic_scale_of_a_few_steps_of_float16_is_inconclusive_if_that_is_declared(seed, device):
    case = Case(17, 512, 32, 33, 2, "float16", values="faint", input_quantization="fp8-token", repeated_ids=True)
    assert run_case(replace(case, seed=seed), as_target(InTheDtypeOfX), device).status == "inconclusive"
    assert run_case(replace(case, seed=seed), LINEAR, device).status == "pass"


def test_a_flip_of_x_that_flips_hidden_values_raises_no_alarm():
    """Token 62 has a weighted input of 2.5019 steps, which float16 makes a tie."""
    case = Case(
        63, 96, 32, 1, 1, "float16", values="faint", routing="skewed", seed=37072, input_quantization="mxfp4-floor"
    )
    p = build(replace(case, weight_on_input=True, negative_ids=True))
    assert judge(p, LINEAR(p), LINEAR.precision)


@pytest.mark.parametrize(
    ("case", "token"),
    [
        (
            Case(12000, 16, 17, 3, 1, "bfloat16", "fp8-block", "silu_no_mul", input_quantization="fp8-group-ue8m0"),
            10505,
        ),
        (Case(12000, 32, 32, 3, 1, "bfloat16", "mxfp4", input_quantization="mxfp4"), 10188),
    ],
    ids=str,
)
def test_a_flip_of_a_weighted_x_that_no_witness_has_raises_no_alarm(case, token):
    p = build(replace(case, bias=True, seed=53271, weight_on_input=True)).select(slice(token, token + 1))
    assert judge(p, LINEAR(p), LINEAR.precision)
