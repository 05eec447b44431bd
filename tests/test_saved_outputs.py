"""`judge` takes an output however it was saved, so long as no value has to be guessed or rounded."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from moecheck import Case, InputError, build, reference
from moecheck.core.precision import Precision
from moecheck.runs.exchange import judge_file

CASE = Case(6, 32, 32, 2, 1)
RIGHT = reference.layer(build(CASE)).bfloat16()
SAVED = {
    "float32.npy": lambda y: y.float().numpy(),
    "float64.npy": lambda y: y.double().numpy(),
    "float32.safetensors": lambda y: y.float(),
    "float32.bin": lambda y: y.float().numpy(),
    "flat.npy": lambda y: y.float().numpy().ravel(),
    "flat.safetensors": lambda y: y.flatten(),
    "batch.safetensors": lambda y: y[None],
    "batches.npy": lambda y: y.float().numpy().reshape(2, 3, 32),
    "fortran.npy": lambda y: np.asfortranarray(y.float().numpy()),
    "big-endian-bits.npy": lambda y: y.view(torch.int16).numpy().astype(">u2"),
    "void.npy": lambda y: y.view(torch.int16).numpy().view("V2"),
}


def judged(path, saved):
    if path.suffix == ".safetensors":
        save_file({"y": saved}, path)
    elif path.suffix == ".npy":
        np.save(path, saved)
    else:
        saved.tofile(path)
    return judge_file(CASE, path, Precision(), torch.device("cpu"))


@pytest.mark.parametrize("name", SAVED)
def test_exact_values_are_judged(name, tmp_path):
    outputs = (RIGHT, RIGHT.index_fill(0, torch.tensor(4), torch.nan))
    assert [judged(tmp_path / name, SAVED[name](y)).status for y in outputs] == ["pass", "fail"]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (RIGHT.float() * 1.0001, r"192 of its values are not bfloat16 numbers, such as .* at \[0, 0\]"),
        (RIGHT.half(), "holds float16, and the case's output is bfloat16"),
        (RIGHT.float().T, r"shape \[32, 6\].*Transpose it"),
        (RIGHT.float()[:5], r"shape \[5, 32\].*another case"),
    ],
)
def test_any_other_file_is_refused_with_its_cause(saved, message, tmp_path):
    with pytest.raises(InputError, match=message):
        judged(tmp_path / "y.npy", saved.numpy())
