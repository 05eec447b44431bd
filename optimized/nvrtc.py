"""Compiling CUDA source at first use and launching it on torch's current stream."""

import ctypes
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch


def available() -> bool:
    """Whether CUDA C++ can run here: an NVIDIA build of torch, with the bindings that it normally brings."""
    if torch.version.cuda is None or importlib.util.find_spec("cuda") is None:
        return False
    return importlib.util.find_spec("cuda.bindings") is not None


def compile_cubin(source: str, name: str, arch: str, defines: dict[str, str]) -> bytes:
    """Machine code for `arch`, such as `sm_90`. Needs no GPU."""
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={arch}", "--std=c++17", "--generate-line-info", "-default-device"]
    options += [f"-D{macro}={value}" for macro, value in defines.items()]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"compiling {name} for {arch} failed:\n{log.decode().rstrip(chr(0))}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """One function of a cubin, loaded on the current device."""

    def __init__(self, cubin: bytes, name: str) -> None:
        from cuda.bindings import driver

        self._driver = driver
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))

    def launch(self, blocks: int, threads: int, shared_bytes: int, arguments: Sequence[Any]) -> None:
        """`arguments` are ctypes values, laid out as the kernel's parameters are."""
        addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        stream = torch.cuda.current_stream().cuda_stream
        shape = (blocks, 1, 1, threads, 1, 1)
        _checked(
            self._driver.cuLaunchKernel(self._function, *shape, shared_bytes, stream, ctypes.addressof(addresses), 0)
        )


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[1] if len(result) > 1 else None
