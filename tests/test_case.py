import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moecheck import PRESETS, Case, InputError, Source
from moecheck.inputs.presets import find_preset
from moecheck.runs.standard import STANDARD_CASES

SMALL = Case(4, 32, 32, 4, 2, ranks=(4, 8))
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


@pytest.mark.parametrize("case", [*STANDARD_CASES, replace(SMALL, source=Source("a/b", 3, "é\n"))], ids=str)
def test_a_case_survives_json(case):
    again = Case.from_json(case.to_json())
    assert (again, again.id, hash(again)) == (case, case.id, hash(case))


def test_ids_are_stable_and_distinct():
    assert SMALL.id == "52fb16f557"
    assert len({case.id for case in STANDARD_CASES}) == len(STANDARD_CASES)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    assert Case.from_json(json.dumps(SMALL.to_dict(), indent=2).replace("\n", "\r\n").encode(encoding)) == SMALL


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": 10**12}, "tokens must be an integer from 0 to"),
        ({"tokens": True}, "tokens must be an integer"),
        ({"top_k": 5}, "top_k .* cannot exceed"),
        ({"ranks": [1] * 33}, "the limit is 32"),
        ({"ranks": [257]}, "each of ranks"),
        ({"disabled": [2]}, "each of disabled"),
        ({"local_experts": [1, 1]}, "twice"),
        ({"weight_format": "mxfp4", "hidden": 48}, "a multiple of 32"),
        ({"tp_size": 5}, "a multiple of 5"),
        ({"dtype": "half"}, "dtype must be one of"),
        ({"token": 1}, "unknown field 'token'"),
        ({"version": 99}, "version 99"),
        ({"source": {"model": "a"}}, "missing field 'layer'"),
    ],
)
def test_a_bad_field_is_named(changes, message):
    with pytest.raises(InputError, match=message):
        Case.from_dict(SMALL.to_dict() | changes)


@given(st.sampled_from(list(SMALL.to_dict())), JSON_VALUES)
def test_any_json_gives_a_case_or_an_input_error(name, value):
    try:
        case = Case.from_dict(SMALL.to_dict() | {name: value})
    except InputError:
        return
    assert Case.from_json(case.to_json()) == case


def test_presets_are_found_by_their_short_names():
    assert find_preset("Qwen3-30B") is PRESETS["qwen3-30b-a3b"]
    assert find_preset("gpt-oss-20b").case(3).experts == 32
    assert find_preset("gpt-oss") is None
