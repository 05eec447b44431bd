from dataclasses import replace

import pytest
import torch

from moecheck import Case, Unsupported, build, reference
from moecheck.core.layouts import joined, joined_projection, padded, unpadded

KINDS = [
    {"weight_format": "int4", "group_size": 64, "zero_points": True},
    {"weight_format": "int4", "group_size": -1},
    {"weight_format": "int8", "group_size": -1, "zero_points": True},
    *({"weight_format": name} for name in ("nvfp4", "mxfp8", "nf4", "fp8-tensor", "fnuz-tensor", "fp8-channel")),
]
ALL = slice(None)


@pytest.mark.parametrize("kind", [*KINDS, {"weight_format": "fp8-block"}], ids=str)
def test_padding_adds_zeros_to_every_weight(kind):
    p = build(Case(3, 192, 64, 2, 1, shared_intermediate=128, **kind))
    wide = padded(p, 100, 200)
    assert (wide.hidden % 100, wide.intermediate % 200) == (0, 0)
    for before, after in zip(p.projections.values(), wide.projections.values(), strict=True):
        (_, out, inputs), (_, more_out, more_inputs) = before.shape, after.shape
        expected = torch.nn.functional.pad(before.dense(ALL), (0, more_inputs - inputs, 0, more_out - out))
        assert torch.equal(after.dense(ALL), expected)
    assert torch.allclose(unpadded(reference.layer(wide), p), reference.layer(p), 0, 1e-12)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_joined_projection_holds_the_weights_of_gate_and_up(kind, interleaved):
    p = build(Case(1, 128, 128, 2, 1, **kind))
    p = replace(p, up=replace(p.up, global_scales=p.gate.global_scales))
    expected = joined(p.gate.dense(ALL), p.up.dense(ALL), 1, interleaved)
    assert torch.equal(joined_projection(p, interleaved).dense(ALL), expected)


@pytest.mark.parametrize(
    ("weight_format", "message"), [("nvfp4", "different global scales"), ("fp8-block", "both gate and up")]
)
def test_what_one_set_of_scales_cannot_hold_is_not_joined(weight_format, message):
    with pytest.raises(Unsupported, match=message):
        joined_projection(build(Case(1, 256, 96, 2, 1, weight_format=weight_format)), interleaved=False)
