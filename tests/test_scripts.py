"""The formula that a bug report's script carries."""

from dataclasses import replace

import pytest
import torch

from moecheck import Case, build, reference
from moecheck.runs.plain_formula import formula, is_right
from moecheck.runs.scripts import _for_the_formula

BASE = Case(5, 32, 32, 3, 2, ranks=(4, 2), disabled=(1,))


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": "swiglu_oai", "bias": True, "local_experts": (2, 0)},
        {"activation": "relu2_no_mul", "weight_format": "int4", "weight_on_input": True, "negative_ids": True},
    ],
)
def test_it_equals_the_reference(changes):
    p = build(replace(BASE, **changes))
    torch.testing.assert_close(formula(_for_the_formula(p), p.activation.gating, p.weight_on_input), reference.layer(p))


def test_nan_is_wrong():
    expected, allowed = torch.ones(2, 3).double(), torch.ones(2)
    assert is_right(expected + 0.5, expected, allowed)
    assert not is_right(expected * torch.nan, expected, allowed)
