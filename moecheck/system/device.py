"""Choosing a device, and saying which it was."""

import torch

from moecheck.core.errors import InputError


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is the GPU if there is one. A GPU that was asked for is never replaced by the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise InputError(f"the device must be auto, cpu, cuda or cuda:N; got {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"{name} was asked for, but torch {torch.__version__} sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} ({device})"
    return "CPU (Triton kernels run in the interpreter; no GPU code is checked)"


def is_healthy(device: torch.device) -> bool:
    """An illegal access or a device assert leaves the CUDA context unusable."""
    try:
        return device.type != "cuda" or bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False
