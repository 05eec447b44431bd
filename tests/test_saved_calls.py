"""A problem on disk."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from moecheck import Case, InputError, Problem, build, reference
from moecheck.inputs.saved import saved_case
from tests.commands import EXAMPLE

PLAIN = Case(5, 64, 64, 3, 2)


@pytest.mark.parametrize(
    "changes",
    [
        {"weight_format": "int4", "zero_points": True, "ranks": (4, 2), "disabled": (1,), "shared_a": True},
        {"weight_format": "nvfp4", "input_quantization": "nvfp4", "shared_intermediate": 32, "padded_tokens": True},
        {"weight_format": "fnuz-block", "activation": "relu2_no_mul", "local_experts": (2, 0), "strided_x": True},
        {"weight_format": "fp8-channel", "fp8_activations": True, "bias": True, "weight_on_input": True},
        {"activation": "situ", "activation_parameters": (2.5, 6), "tokens": 0},
    ],
)
def test_it_comes_back_whole(changes, tmp_path):
    p = build(replace(PLAIN, **changes))
    p.save(tmp_path / "call.safetensors")
    back = Problem.load(tmp_path / "call.safetensors")
    assert {name: each.dtype for name, each in back.named_tensors().items()} == {
        name: each.dtype for name, each in p.named_tensors().items()
    }
    assert (back.activation, back.shared_a, back.fp8_activations) == (p.activation, p.shared_a, p.fp8_activations)
    assert torch.equal(reference.layer(back), reference.layer(p))
    described = saved_case(back, tmp_path / "call.safetensors")
    for name in changes.keys() - {"ranks", "disabled", "local_experts", "strided_x"}:
        assert getattr(described, name) == getattr(replace(PLAIN, **changes), name)
    assert torch.equal(build(described).up.dense(0), p.up.dense(0))


def test_bad_files_are_refused_with_the_cause(tmp_path):
    path, p = tmp_path / "call.safetensors", build(PLAIN)
    p.save(path)
    with pytest.raises(InputError, match="is not overwritten"):
        p.save(path)
    (tmp_path / "short").write_bytes(path.read_bytes()[:-9])
    (tmp_path / "later").write_bytes(path.read_bytes().replace(rb"version\": 1", rb"version\": 7"))
    (tmp_path / "renamed").write_bytes(path.read_bytes().replace(b"topk_ids", b"topk_idz"))
    save_file({"x": p.x}, tmp_path / "other")
    causes = {"short": "cut short", "later": "has version 7", "renamed": "topk_idz", "other": "holds no saved call"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            Problem.load(tmp_path / name)


def test_replay_runs_a_target_on_it(moecheck, tmp_path):
    build(replace(PLAIN, ranks=(8,), assignment="single")).save(tmp_path / "call.safetensors")
    ran = moecheck("replay", "call.safetensors", f"--target={EXAMPLE}:forgets_the_down_adapter")
    assert ran.returncode == 1, ran.stderr
    assert "missing down adapter term" in ran.stdout


def test_a_case_does_not_outlive_its_file(tmp_path):
    path, p = tmp_path / "call.safetensors", build(PLAIN)
    p.select(slice(2)).save(path)
    with pytest.raises(InputError, match="holds another call"):
        build(saved_case(p, path))
