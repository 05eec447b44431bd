"""Answering queries of the device as an H100 would, where no GPU is meant.

That is any query on a machine with no GPU, and one that names a CPU device on any machine. `torch.cuda.is_available()`
and `device_count()` keep their true answers, since code decides by them where to put its tensors.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import triton
from triton.backends.compiler import GPUTarget

from moecheck.interpreter.errors import CannotInterpret
from moecheck.interpreter.location import cannot_interpret
from moecheck.interpreter.patching import wrap


@dataclass(frozen=True)
class _Properties:
    """Those of an H100 SXM, under torch's names."""

    name: str = "NVIDIA H100 80GB HBM3"
    gcnArchName: str = "NVIDIA H100 80GB HBM3"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 132
    warp_size: int = 32
    max_threads_per_block: int = 1024
    max_threads_per_multi_processor: int = 2048
    regs_per_multiprocessor: int = 65536
    shared_memory_per_block: int = 48 * 1024
    shared_memory_per_block_optin: int = 227 * 1024
    shared_memory_per_multiprocessor: int = 228 * 1024
    L2_cache_size: int = 50 * 2**20
    total_memory: int = 80 * 2**30
    clock_rate: int = 1_980_000  # kHz
    memory_clock_rate: int = 2_619_000  # kHz
    memory_bus_width: int = 5120
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


_H100 = _Properties()
# Functions of `torch.cuda` whose argument is a device.
_ANSWERS = {
    "get_device_properties": _H100,
    "get_device_capability": (_H100.major, _H100.minor),
    "get_device_name": _H100.name,
    "set_device": None,
    "synchronize": None,
}
_ANSWERS_WITH_NO_GPU = {"current_device": 0, "is_bf16_supported": True, "is_current_stream_capturing": False}


class _Driver:
    """What `triton.runtime.driver.active` is on a machine with no GPU. It can launch nothing."""

    @property
    def utils(self) -> "_Driver":
        return self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", 10 * _H100.major + _H100.minor, _H100.warp_size)

    def get_current_device(self) -> int:
        return 0

    def set_current_device(self, device: Any) -> None:
        """There is only one."""

    def get_current_stream(self, device: Any = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_capability(self, device: Any = None) -> tuple[int, int]:
        return _H100.major, _H100.minor

    def get_device_properties(self, device: Any = None) -> dict[str, int]:
        return {
            "max_shared_mem": _H100.shared_memory_per_block_optin,
            "max_num_regs": _H100.regs_per_multiprocessor,
            "multiprocessor_count": _H100.multi_processor_count,
            "warpSize": _H100.warp_size,
            "sm_clock_rate": _H100.clock_rate,
            "mem_clock_rate": _H100.memory_clock_rate,
            "mem_bus_width": _H100.memory_bus_width,
        }

    def get_benchmarker(self) -> NoReturn:
        raise cannot_interpret("timing a kernel")

    get_empty_cache_for_benchmark = get_benchmarker


class _NeedsCuda(CannotInterpret, AssertionError, RuntimeError):
    """Also of the types that torch raises here, which code that probes for a GPU expects to catch."""


def install() -> None:
    has_gpu = torch.cuda.is_available()
    for name, answer in _ANSWERS.items():
        wrap(torch.cuda, name, functools.partial(_answer, has_gpu, answer))
    wrap(torch.cuda.device, "__init__", functools.partial(_select, has_gpu))
    if not has_gpu:
        for name, answer in _ANSWERS_WITH_NO_GPU.items():
            wrap(torch.cuda, name, lambda *_, answer=answer, **__: answer)
        wrap(torch.cuda, "_lazy_init", _refuse_cuda)
        triton.runtime.driver.set_active(_Driver())


def _is_cpu(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "cpu"


def _answer(has_gpu: bool, answer: Any, original: Callable[..., Any], device: Any = None) -> Any:
    return original(device) if has_gpu and not _is_cpu(device) else answer


def _select(has_gpu: bool, original: Callable[..., None], context: Any, device: Any) -> None:
    original(context, device if has_gpu and not _is_cpu(device) else -1)  # with −1, torch's context does nothing


def _refuse_cuda(_: Any) -> NoReturn:
    raise _NeedsCuda(*cannot_interpret("a CUDA tensor, stream or event").args)
