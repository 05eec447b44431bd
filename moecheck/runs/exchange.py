"""Files for kernels outside Python: a case's tensors going out, and an output coming back."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moecheck.core.case import Case
from moecheck.core.errors import InputError
from moecheck.core.formats import TORCH_DTYPES
from moecheck.core.memory import MemoryBudget, TooLarge
from moecheck.core.precision import Precision
from moecheck.files.building import build
from moecheck.fuzz.record import read_case
from moecheck.fuzz.sizes import peak_bytes
from moecheck.oracle import Verdict
from moecheck.oracle.sampled import expect_any_size

FORMAT_VERSION = 1


def export(case: Case, path: Path) -> dict[str, Tensor]:
    """Write the tensors of `case`, all contiguous, with the case and the formula in the metadata."""
    _check(case, torch.device("cpu"))
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten")
    p = build(case)
    tensors = {name: tensor.contiguous() for name, tensor in p.named_tensors().items()}
    formula = vars(p.activation) | {"weight_on_input": p.weight_on_input, "fp8_activations": p.fp8_activations}
    try:
        save_file(
            tensors, path, {"version": str(FORMAT_VERSION), "case": case.to_json(), "formula": json.dumps(formula)}
        )
    except SafetensorError as error:
        raise InputError(f"cannot write {path}: {error}") from error
    return tensors


def read_any_case(path: Path) -> Case:
    """From a case file, a failure file or an exported file."""
    if path.suffix != ".safetensors":
        return read_case(path)[0]
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if "case" not in metadata:
        raise InputError(f"{path} was not written by `moecheck export`; the case comes first, and then the output")
    return Case.from_json(metadata["case"])


def judge_file(case: Case, path: Path, precision: Precision, device: torch.device) -> Verdict:
    _check(case, device)
    output, p = _read_output(path, case).to(device), build(case, device)
    return expect_any_size(p, precision).judge(output)


def _check(case: Case, device: torch.device) -> None:
    if case.split or case.calls or case.relations:
        raise InputError("a file holds one call on one rank: remove split, calls and relations from the case")
    try:
        MemoryBudget.of(device).require(peak_bytes(case, device.type))
    except TooLarge as error:
        raise InputError(f"a case of these tokens, hidden, intermediate and experts {error}") from None


def _read_output(path: Path, case: Case) -> Tensor:
    """safetensors, .npy, or raw little-endian rows. Since numpy has no bfloat16, a .npy may hold its bits."""
    dtype, shape = TORCH_DTYPES[case.dtype], (case.tokens, case.hidden)
    size = case.tokens * case.hidden * case.item_bytes
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = list(file.keys())
                if "output" not in names and len(names) != 1:
                    raise InputError(f"{path} must hold one tensor, or one called output; it has {len(names)}")
                return file.get_tensor("output" if "output" in names else names[0])
        if path.suffix == ".npy":
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            bits = dtype == torch.bfloat16 and array.dtype.itemsize == 2 and array.dtype.kind in "iuV"
            tensor = torch.from_numpy(np.array(array.view(np.int16) if bits else array))
            return tensor.view(dtype) if bits else tensor
        if path.suffix in (".pt", ".pth", ".pkl"):
            raise InputError(f"{path} is a pickle, which is never opened; save the output as .safetensors")
        if (found := path.stat().st_size) != size:
            raise InputError(f"{path} has {found} bytes; a raw {list(shape)} of {case.dtype} has {size}")
        return (
            torch.from_numpy(np.fromfile(path, np.int16)).view(dtype).view(shape)
            if size
            else torch.empty(shape, dtype=dtype)
        )
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
