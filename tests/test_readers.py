"""The files that users write or keep: whatever they hold, it is read or refused by name."""

import contextlib
import json
from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from moecheck import Case, InputError, Precision, Split, build, reference
from moecheck.cli.options import duration
from moecheck.records.finding import Finding
from moecheck.records.ledger import Ledger
from moecheck.records.result import Result
from moecheck.records.run_folder import regression_test
from moecheck.runs import exchange

CASE = Case(4, 32, 32, 4, 2, ranks=(4,))
SCALARS = (
    st.booleans()
    | st.integers(-2, 10**13)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("ab\n", max_size=3)
)
KEYS = st.sampled_from(["min", "max", "multiple_of", "not_multiple_of", "tokens", "dtype", "bias", "ep", "x"])
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=5
)


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + "}"
    return "[" + ", ".join(map(as_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


@settings(max_examples=300)
@given(key=st.sampled_from(["link", "when", "name", "status", "cause", "case", "other"]), value=VALUES)
def test_any_ledger_is_read_or_refused_by_field(key, value):
    entry = {"link": "https://example.org", "when": {"bias": True}} | {key: value}
    try:
        ledger, message = Ledger.parse(f"known = [{as_toml(entry)}]"), key
    except InputError as error:
        ledger, message = Ledger(), str(error)
    assert key in message
    assert ledger.note(Result(CASE, "fail")).status == "fail"


@settings(max_examples=300)
@given(key=st.sampled_from([*vars(CASE), *vars(Split())]), value=VALUES)
def test_any_case_is_read_or_refused_by_field(key, value):
    data = CASE.to_dict() | ({key: value} if key in vars(CASE) else {"split": asdict(Split(2, 2)) | {key: value}})
    try:
        message = key * (Case.from_json(Case.from_dict(data).to_json()) == Case.from_dict(data))
    except InputError as error:
        message = str(error)
    assert key in message or isinstance(value, dict)


@given(key=st.sampled_from(list(vars(Result(CASE, "pass")))), value=VALUES)
def test_any_result_is_read_or_refused(key, value):
    with contextlib.suppress(InputError):
        result = Result.from_dict(Result(CASE, "pass").to_dict() | {key: value})
        assert Result.from_dict(json.loads(json.dumps(result.to_dict()))) == result


@given(text=st.text("0123456789.smhd e-", max_size=12))
def test_any_duration_is_read_or_refused(text):
    with contextlib.suppress(InputError):
        assert 0 < duration(text, "--max-time") < 1e13


def test_durations():
    assert [duration(text, "") for text in ("45", "1.5m", "1h30m", "2 min")] == [45, 90, 5400, 120]


@pytest.mark.parametrize(
    ("condition", "met"),
    [
        ("tokens = { min = 4, max = 4 }, slots = [1, 2]", True),
        ("hidden = { not_multiple_of = 64 }, rank = 4, expert_map = false", True),
        ("hidden = { multiple_of = 64 }", False),
        ('tokens = 4, dtype = ["float16"]', False),
    ],
)
def test_a_ledgers_conditions(condition, met):
    (entry,) = Ledger.parse(f'[[known]]\nlink = "a"\nwhen = {{ {condition} }}').entries
    assert entry.applies_to(CASE) == met


def test_a_targets_name_stays_text_in_the_regression_test():
    name = "a'b\"\n\\.py:f"
    code = compile(regression_test(Finding(Result(CASE, "fail"), CASE), name), "pasted", "exec")
    assert name in code.co_consts[0].co_consts


@pytest.mark.parametrize("suffix", [".safetensors", ".npy", ".bin"])
def test_an_output_from_another_program_is_judged(suffix, tmp_path):
    path = tmp_path / f"output{suffix}"

    def judged(output):
        bits = output.bfloat16().view(torch.int16).numpy()
        writers = {".npy": lambda: np.save(path, bits), ".bin": lambda: bits.tofile(path)}
        writers.get(suffix, lambda: save_file({"y": output.bfloat16()}, path))()
        return exchange.judge_file(CASE, path, Precision(), torch.device("cpu"))

    assert judged(reference.layer(build(CASE))).status == "pass"
    assert judged(reference.layer(build(CASE).without_adapters())).cause == "adapter missing"
    path.write_bytes(path.read_bytes()[:-7])
    with pytest.raises(InputError, match=f"output{suffix}"):
        exchange.judge_file(CASE, path, Precision(), torch.device("cpu"))


def test_export_and_judge(moecheck, tmp_path):
    (tmp_path / "case.json").write_text(CASE.to_json())
    assert moecheck("export", "case.json").returncode == 0
    tensors = load_file(tmp_path / "case.safetensors")
    assert torch.equal(tensors["down.lora_b"], build(CASE).down.lora_b)
    save_file({"output": tensors["x"]}, tmp_path / "wrong.safetensors")
    assert moecheck("judge", "case.safetensors", "wrong.safetensors").returncode == 1
    with pytest.raises(InputError, match="is not overwritten"):
        exchange.export(CASE, tmp_path / "case.safetensors")
    with pytest.raises(InputError, match="TiB"):
        exchange.export(Case(2**24, 2**17, 32, 1, 1), tmp_path / "huge.safetensors")
