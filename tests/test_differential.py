"""The optimized layer against the reference, under its own precision contract."""

import pytest
from hypothesis import given, settings

from moecheck import PRESETS, optimized, suite
from moecheck.fuzz.strategies import cases
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.harness.run_case import run_case
from moecheck.system.host import format_bytes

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


def check(case, device, budget):
    if (needed := peak_bytes(case, device.type, optimized.TARGET.memory)) > budget.limit:
        pytest.skip(f"needs {format_bytes(needed)} of a budget of {format_bytes(budget.limit)}")
    result = run_case(case, optimized.TARGET, device, budget)
    assert result.status == "pass", f"{result.reason}\n{case.to_json()}"


test_standard_case = suite("optimized")


@pytest.mark.parametrize(
    "case", [pytest.param(PRESETS["granite-3.1-1b-a400m"].case(1, ranks=(8,)), id="granite"), *FULL_SIZE]
)
def test_model_at_full_size(case, device, budget):
    check(case, device, budget)


@settings(max_examples=6)
@given(case=cases(optimized.TARGET.supports, past_limit=False, values="unit"))
def test_any_shape(case, device, budget):
    check(case, device, budget)
