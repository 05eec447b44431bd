"""The optimized layer against the reference, under its own precision contract."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moecheck import PRESETS, Case, optimized
from moecheck.core.case import ACTIVATIONS, DTYPES, WEIGHT_FORMATS
from moecheck.core.memory import format_bytes
from moecheck.fuzz.sizes import peak_bytes
from moecheck.fuzz.trial import run_case
from moecheck.runs.standard import STANDARD_CASES

FULL_SIZE = [
    pytest.param(PRESETS[name].case(tokens, ranks=ranks), marks=pytest.mark.gpu, id=f"{name}-{tokens}")
    for name, tokens, ranks in (
        ("gpt-oss-20b", 16, (64,) * 6),
        ("gpt-oss-20b", 1024, (64,) * 6),
        ("gpt-oss-120b", 1024, (64,) * 6),
        ("qwen3-30b-a3b", 128, (64,) * 6),
        ("olmoe-1b-7b", 200, (64, 8)),
        ("mixtral-8x7b", 300, (64, 8)),
        ("deepseek-v3", 4, (64,)),  # each weight tensor is past 2³¹ elements
        ("kimi-k2", 4, (64,)),
    )
]
SIZES = st.sampled_from([1, 2, 15, 16, 17, 63, 65, 127, 128, 129, 257])


def check(case, device, budget):
    if (needed := peak_bytes(case, device.type)) > budget.limit:
        pytest.skip(f"needs {format_bytes(needed)} of a budget of {format_bytes(budget.limit)}")
    result = run_case(case, optimized.TARGET, device, budget)
    assert result.status == "pass", f"{result.reason}\n{case.to_json()}"


@pytest.mark.parametrize("case", STANDARD_CASES, ids=str)
def test_standard_case(case, device, budget):
    check(case, device, budget)


@pytest.mark.parametrize(
    "case", [pytest.param(PRESETS["granite-3.1-1b-a400m"].case(1, ranks=(8,)), id="granite"), *FULL_SIZE]
)
def test_model_at_full_size(case, device, budget):
    check(case, device, budget)


@st.composite
def cases(draw):
    weight_format = draw(st.sampled_from(["plain", "mxfp4", *WEIGHT_FORMATS]))
    mxfp4 = weight_format == "mxfp4"
    hidden, intermediate = (draw(st.integers(1, 9)) * 32 if mxfp4 else draw(SIZES) for _ in range(2))
    experts = draw(st.integers(1, 7))
    ranks = draw(st.lists(st.sampled_from([1, 7, 16, 65]), max_size=3))
    return Case(
        *(
            draw(st.sampled_from([1, 2, 16, 17, 40, 130])),
            hidden,
            intermediate,
            experts,
            draw(st.integers(1, min(3, experts))),
        ),
        dtype=draw(st.sampled_from(list(DTYPES))),
        weight_format=weight_format,
        fp8_activations="fp8" in weight_format and min(hidden, intermediate) > 16 and draw(st.booleans()),
        activation=draw(st.sampled_from(ACTIVATIONS)),
        bias=draw(st.booleans()),
        ranks=ranks,
        disabled=[slot for slot in range(1, len(ranks)) if draw(st.booleans())],
        local_experts=draw(st.none() | st.lists(st.integers(0, experts - 1), unique=True, min_size=1)),
        seed=draw(st.integers(0, 1000)),
    )


@settings(max_examples=8 if torch.cuda.is_available() else 30)  # on a GPU nearly every example compiles anew
@given(case=cases())
def test_any_shape(case, device, budget):
    check(case, device, budget)
