"""Files for kernels outside Python: a case's tensors going out, and an output coming back."""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from moecheck.core.backward import BackwardProblem
from moecheck.core.case import Case
from moecheck.core.dtypes import TORCH_DTYPES, dtype_name
from moecheck.core.errors import InputError
from moecheck.core.precision import Precision
from moecheck.harness.backward_calls import nearest
from moecheck.harness.memory_estimate import peak_bytes
from moecheck.inputs.building import build
from moecheck.inputs.generate import backward_problem
from moecheck.oracle import Verdict
from moecheck.oracle.gradients import expect_gradients
from moecheck.oracle.sampled import expect_any_size
from moecheck.records.run_folder import read_case
from moecheck.system.memory import MemoryBudget, TooLarge

FORMAT_VERSION = 1


def export(case: Case, path: Path) -> dict[str, Tensor]:
    """Write the tensors of `case`, all contiguous, with the case and the formula in the metadata."""
    _check(case, torch.device("cpu"))
    if path.exists():
        raise InputError(f"{path} exists, and is not overwritten")
    p = build(case)
    tensors = {name: tensor.contiguous() for name, tensor in p.named_tensors().items()}
    if case.backward:
        tensors["grad_output"] = backward_problem(case, p).grad_output.contiguous()
    formula = {name: getattr(p.activation, name) for name in ("name", "alpha", "limit")} | p.activation.parameters
    formula |= {"weight_on_input": p.weight_on_input, "fp8_activations": p.fp8_activations}
    formula |= {"weight_format": case.weight_format}
    for name, q in p.projections.items():
        if q.input_quantization:
            formula[f"{name}.input_quantization"] = asdict(q.input_quantization)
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
    output = _in_dtype(_in_shape(_read_output(path, case), case, path), case, path)
    p = build(case, device)
    forward = expect_any_size(p, precision).judge(output.to(device))
    if not case.backward or forward.status == "fail":
        return forward
    b = backward_problem(case, p)
    backward = expect_gradients(b, precision).judge(_read_gradients(path, b))
    return nearest([forward, backward])


def _read_gradients(path: Path, b: BackwardProblem) -> dict[str, Tensor]:
    wanted = {f"grad.{name}": name for name in b.leaves}
    needs = f"this case has a backward pass, so {path} must be a .safetensors with output, {', '.join(wanted)}"
    if path.suffix != ".safetensors":
        raise InputError(needs)
    with safe_open(path, "pt", str(b.grad_output.device)) as file:
        if missing := sorted(wanted.keys() - file.keys()):
            raise InputError(f"{needs}; it lacks {', '.join(missing)}")
        return {name: file.get_tensor(key) for key, name in wanted.items()}


def _check(case: Case, device: torch.device) -> None:
    if case.split or case.calls or case.relations:
        raise InputError("a file holds one call on one rank: remove split, calls and relations from the case")
    try:
        MemoryBudget.of(device).require(peak_bytes(case, device.type))
    except TooLarge as error:
        raise InputError(f"a case of these tokens, hidden, intermediate and experts {error}") from None


def _read_output(path: Path, case: Case) -> Tensor:
    """safetensors, .npy, or raw little-endian rows, in the shape and dtype that the file has."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                names = list(file.keys())
                if "output" not in names and len(names) != 1:
                    raise InputError(f"{path} must hold one tensor, or one called output; it has {len(names)}")
                return file.get_tensor("output" if "output" in names else names[0])
        if path.suffix == ".npy":
            array: np.ndarray = np.lib.format.open_memmap(path, "r")
            if array.dtype.kind == "V" and array.dtype.itemsize == 2:  # how numpy saves the bfloat16 of ml_dtypes
                array = array.view(np.int16)
            return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        if path.suffix in (".pt", ".pth", ".pkl"):
            raise InputError(f"{path} is a pickle, which is never opened; save the output as .safetensors")
        return _read_raw(path, case)
    except InputError:
        raise
    except (SafetensorError, OSError, ValueError, TypeError, EOFError) as error:
        raise InputError(f"cannot read {path}: {error}") from error


def _read_raw(path: Path, case: Case) -> Tensor:
    """The file's size tells the case's own dtype from a wider one."""
    count, size = case.tokens * case.hidden, path.stat().st_size
    for dtype in (TORCH_DTYPES[case.dtype], torch.float32, torch.float64):
        if size == count * dtype.itemsize:
            return torch.from_file(str(path), size=count, dtype=dtype).clone()
    raise InputError(
        f"{path} has {size} bytes; a raw {[case.tokens, case.hidden]} of {case.dtype} has {count * case.item_bytes}"
    )


def _in_shape(saved: Tensor, case: Case, path: Path) -> Tensor:
    """[T, H] from any shape that keeps the rows in order: flat, or with the tokens over several axes."""
    shape, wanted = list(saved.shape), [case.tokens, case.hidden]
    is_flat, ends_in_rows = saved.squeeze().ndim <= 1, shape[-1:] == [case.hidden]
    if saved.numel() == case.tokens * case.hidden and (is_flat or ends_in_rows):
        return saved.reshape(wanted)
    advice = "Transpose it" if shape[-2:] == wanted[::-1] else "Is it the output of another case?"
    raise InputError(f"{path} has the shape {shape}, and the case's output is {wanted}, a row for each token. {advice}")


def _in_dtype(saved: Tensor, case: Case, path: Path) -> Tensor:
    """numpy has no bfloat16, so an output may come as its 16 bits, or widened. Nothing is ever rounded here."""
    dtype, name = TORCH_DTYPES[case.dtype], dtype_name(saved.dtype)
    if saved.dtype == dtype:
        return saved
    if saved.dtype in (torch.int16, torch.uint16) and dtype.itemsize == 2:
        return saved.view(dtype)
    if saved.dtype not in (torch.float32, torch.float64):
        raise InputError(
            f"{path} holds {name}, and the case's output is {case.dtype}. Save it in that dtype, or widened to float64"
            + " or float32" * (dtype.itemsize == 2)
        )
    output = saved.to(dtype)
    inexact = (output.to(saved.dtype) != saved) & ~saved.isnan()
    if inexact.any():
        token, column = divmod(int(inexact.flatten().byte().argmax()), case.hidden)
        raise InputError(
            f"{path} holds {name}, and {int(inexact.sum()):,} of its values are not {case.dtype} numbers, such as "
            f"{float(saved[token, column]):.17g} at [{token}, {column}]. Round the output to {case.dtype}, as the "
            "kernel must, before saving it"
        )
    return output
