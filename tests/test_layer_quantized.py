"""The layer's quantized weights and inputs, where the cases of `check` do not reach."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, InputError, InputQuantization, Projection, Unsupported, build, judge, optimized, reference
from moecheck.core.formats import WEIGHT_FORMATS
from moecheck.core.formats.nf4 import NF4_VALUES
from moecheck.core.input_quantization import RULES
from moecheck.inputs.generate import calibrated
from moecheck.optimized import MoELayer, ogs
from moecheck.optimized.encoding import encode
from moecheck.optimized.launching import on_device
from moecheck.optimized.stored import as_stored
from moecheck.optimized.tiling import Tile, Tiling
from moecheck.system.graphs import capture, waits_for_device

CASE = Case(5, 192, 64, 2, 2, bias=True, ranks=(4,))
PRECISION = optimized.TARGET.precision


def decoded(p, rule):
    with on_device(p.x.device):
        codes, scales, group = encode(p, p.x, rule, p.x.dtype)
    return codes.double() * scales.double().repeat_interleave(group, 1)[:, : p.hidden]


@pytest.mark.parametrize("name", RULES)
def test_inputs_get_the_codes_and_scales_of_the_reference(name, device):
    p, rule = build(Case(6, 1120, 1, 1, 1, "float16", values="heavy_tails"), device), calibrated(name)[0]
    p.x[1, :160] = 0
    p.x[2] *= 2.0**-13
    # With the largest code among each 16, a dynamic scale is 1, and many of the others lie midway between two codes.
    p.x[3] = (torch.arange(1120) % 49 - 24) / 4
    p.x[3, ::16] = rule.grid.largest
    p.x[4, ::16] = 7  # here rounding amax to FP4's precision carries into the next octave
    expected = reference.quantized(rule, p.x.cpu())
    torch.testing.assert_close(decoded(p, rule).cpu(), expected, rtol=2.0**-23, atol=0)
    p.x[5, 0] = torch.nan
    assert decoded(p, rule).isnan().any(1).tolist() == [False] * 5 + [True]


def test_padding_and_remote_pairs_have_no_say_in_a_scale_for_the_batch(device):
    case = replace(CASE, experts=4, local_experts=(0, 2), padded_tokens=True, input_quantization="int8-tensor")
    p = build(case, device)
    p.x[p.padding] = 1000
    stale = torch.full((p.topk_ids.numel(), p.intermediate), 1000.0, dtype=p.x.dtype, device=device)
    is_real = ((p.expert_map[p.topk_ids] >= 0) & ~p.padding[:, None]).flatten()
    stale[is_real] = 127
    with on_device(device):
        assert encode(p, stale, p.down.input_quantization, p.x.dtype).scales.unique().tolist() == [1]
    assert torch.equal(optimized.layer(p)[~p.padding], optimized.layer(replace(p.select(~p.padding), padding=None)))


def test_formats_and_groups_may_differ_between_projections_and_inputs(device):
    gate = build(replace(CASE, weight_format="int4", group_size=32, zero_points=True), device).gate
    up = build(replace(CASE, weight_format="int8", group_size=24, intermediate=192), device).up
    up = Projection(up.weight[:, :64], up.scales[:, :64].double(), weight_format="int8")
    p = replace(build(replace(CASE, weight_format="nvfp4"), device), gate=gate, up=up)
    p = p.with_input_quantization(InputQuantization(80, "int8"), InputQuantization(24, scaling="e4m3", scale=2.0**-14))
    assert judge(p, optimized.layer(p), PRECISION).status == "pass"


def test_a_group_may_take_several_steps_and_end_within_one(device):
    p = build(Case(20, 160, 80, 2, 2, weight_format="int4", group_size=80, zero_points=True, ranks=(4,)), device)
    tile = Tile(16, 64, 64, stages=1)
    assert judge(p, MoELayer(p)(p, Tiling(tile, tile, Tile(16, 16, 64), 16)), PRECISION).status == "pass"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_values_of_nf4_are_not_rounded(dtype, device):
    p = build(Case(1, 64, 64, 1, 1, dtype, "nf4", "silu_no_mul"), device)
    p.up.weight[:, :, 0], p.up.scales[:] = 0xEF, 1024
    p.x[:] = 0
    p.x[0, 0], p.x[0, 1] = 1, -NF4_VALUES[14]  # all cancels but what rounding took from that value
    exact = p.activation(None, p.x.double() @ p.up.dense(0).double().T)
    assert exact.abs().min() > 0.01
    torch.testing.assert_close(MoELayer(p).intermediates(p)["hidden"][0].double(), exact, rtol=2.0**-7, atol=0)


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_weights_are_used_where_they_lie_and_the_estimate_covers_the_rest(weight_format):
    case = Case(3, 256, 256, 16, 1, weight_format=weight_format, input_quantization="int8-group")
    p, added = build(case), 0
    given = {tensor.data_ptr() for tensor in p.named_tensors().values()}
    for q in p.projections.values():
        matrix = as_stored(q, p.x.dtype)
        assert matrix.weight.data_ptr() == q.weight.data_ptr()
        added += sum(each.nbytes for each in matrix if torch.is_tensor(each) and each.data_ptr() not in given)
    assert added <= optimized.TARGET.memory(case)


def test_a_call_may_change_a_given_scale_but_not_the_rule(device):
    p = build(replace(CASE, weight_format="fp8-tensor", input_quantization="fp8-static"), device)
    layer, other = MoELayer(p), InputQuantization.named("fp8-static", 0.003)
    rescaled = p.with_input_quantization(other, other)
    assert judge(rescaled, layer(rescaled), PRECISION).status == "pass"
    for changed in (p.with_input_quantization(*calibrated("int8-token")), replace(p, weight_on_input=True)):
        with pytest.raises(InputError, match="was prepared for"):
            layer(changed)


def test_the_second_back_end_refuses_what_it_would_ignore():
    with pytest.raises(Unsupported, match="does not quantize its inputs"):
        ogs.UnfusedLayer(build(replace(CASE, input_quantization="fp8-token")))
    with pytest.raises(Unsupported, match="plain or MXFP4 weights"):
        ogs.UnfusedLayer(replace(build(CASE), down=build(replace(CASE, weight_format="int4")).down))


@pytest.mark.gpu
def test_a_scale_for_the_batch_does_not_wait_for_the_device_and_a_graph_follows_it():
    p = build(replace(CASE, weight_format="int4", padded_tokens=True, input_quantization="fp8-tensor"), "cuda")
    layer = MoELayer(p)
    outputs = [layer(p)]
    assert not waits_for_device(lambda: layer(p))
    graph = capture(lambda: outputs.append(layer(p)))
    p.x.mul_(3)
    graph.replay()
    assert judge(p, outputs[-1], PRECISION).status == "pass"
