"""Compiling CUDA source at first use and launching it on torch's current stream."""

import array
import ctypes
import functools
import hashlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.cache import get_cache_manager


@dataclass
class Hooks:
    """For whoever watches this process, as Triton has them for its own kernels."""

    launching: Callable[[str], None] = lambda _: None
    compiling: Callable[[], None] = lambda: None
    compiled: Callable[[], None] = lambda: None


HOOKS = Hooks()


def available() -> bool:
    """Whether CUDA C++ can run here: an NVIDIA build of torch, with the bindings that it normally brings."""
    if torch.version.cuda is None or importlib.util.find_spec("cuda") is None:
        return False
    return importlib.util.find_spec("cuda.bindings") is not None


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def compile_file(name: str, arch: str, defines: dict[str, str], headers: Mapping[str, str] = {}) -> bytes:
    """Machine code for one of the files in kernels/. It is kept on disk, in Triton's cache."""
    from cuda.bindings import nvrtc

    folder = resources.files("moecheck.optimized.kernels")
    ours = {each.name: each.read_text("utf-8") for each in folder.iterdir() if each.name.endswith(".cuh")}
    inputs = (folder.joinpath(name).read_text("utf-8"), name, arch, defines, dict(sorted({**ours, **headers}.items())))
    cache = get_cache_manager(hashlib.sha256(repr((inputs, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest())
    if found := cache.get_file(f"{name}bin"):
        return Path(found).read_bytes()
    HOOKS.compiling()
    try:
        cubin = compile_cubin(*inputs)
    finally:
        HOOKS.compiled()
    cache.put(cubin, f"{name}bin")
    return cubin


def compile_cubin(source: str, name: str, arch: str, defines: dict[str, str], headers: Mapping[str, str] = {}) -> bytes:
    """Machine code for `arch`, such as `sm_90`. Needs no GPU."""
    from cuda.bindings import nvrtc

    options = [f"--gpu-architecture={arch}", "--std=c++17", "--generate-line-info", "-default-device"]
    options += [f"-D{macro}={value}" for macro, value in defines.items()]
    texts, names = ([each.encode() for each in strings] for strings in (headers.values(), headers))
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), name.encode(), len(headers), texts, names))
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

    def __init__(self, cubin: bytes, name: str, max_shared_bytes: int = 0) -> None:
        from cuda.bindings import driver

        self._driver, self._name, self._device = driver, name, torch.cuda.current_device()
        self.max_shared_bytes = max_shared_bytes
        self._bind_context()
        self._module = _checked(driver.cuModuleLoadData(cubin))
        self._function = _checked(driver.cuModuleGetFunction(self._module, name.encode()))
        if max_shared_bytes:
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._function, attribute, max_shared_bytes))

    def launch(
        self,
        blocks: int,
        threads: int,
        shared_bytes: int,
        arguments: Sequence[Any],
        cluster: int = 1,
        early: bool = False,
    ) -> None:
        """`arguments` are ctypes values, laid out as the kernel's parameters are.

        An `early` kernel starts beside the one before it, and waits for that one's results by itself.
        """
        HOOKS.launching(self._name)
        # `torch.cuda.current_stream` takes longer than the launch.
        config = _config(
            blocks, threads, shared_bytes, cluster, early, torch._C._cuda_getCurrentRawStream(self._device)
        )
        addresses = array.array("Q", [*map(ctypes.addressof, arguments)])
        launch = (config, self._function, addresses.buffer_info()[0], 0)
        if self._driver.cuLaunchKernelEx(*launch)[0]:  # nothing was launched, perhaps for want of a context
            self._bind_context()
            _checked(self._driver.cuLaunchKernelEx(*launch))

    def _bind_context(self) -> None:
        """A new thread has none until torch first calls the runtime in it, which a cached allocation does not."""
        driver = self._driver
        if not int(_checked(driver.cuCtxGetCurrent())):
            device = _checked(driver.cuDeviceGet(torch.cuda.current_device()))
            _checked(driver.cuCtxSetCurrent(_checked(driver.cuDevicePrimaryCtxRetain(device))))


@functools.lru_cache(1024)
def _config(blocks: int, threads: int, shared_bytes: int, cluster: int, early: bool, stream: int) -> Any:
    from cuda.bindings import driver

    attributes = []
    if cluster > 1:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attributes[-1].value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
    if early:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[-1].value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, stream
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"a CUDA call failed with {result[0].name}")
    return result[1] if len(result) > 1 else None
