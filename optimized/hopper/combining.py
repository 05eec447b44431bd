"""The launcher of kernels/combine.cu."""

import ctypes
import functools

import torch
from torch import Tensor

from moecheck.optimized import nvrtc
from moecheck.optimized.launching import cdiv
from moecheck.optimized.nvrtc import address
from moecheck.optimized.pairs_cuda import IndexTypes, Pairs

_THREADS = 128


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("pairs", Pairs),
        *((name, ctypes.c_void_p) for name in ("weights", "rows", "shared", "out")),
        ("width", ctypes.c_int),
    )


def compile_combine(float16: bool, types: IndexTypes) -> bytes:
    return nvrtc.compile_file("combine.cu", "sm_90", types.defines() | {"FLOAT16": str(int(float16))})


def combine(
    pairs: Pairs, types: IndexTypes, down: Tensor, weights: Tensor | None, shared: Tensor | None, out: Tensor
) -> Tensor:
    """It starts beside the kernel that writes `down`, so the float32 `weights` must be older than that."""
    (T, H), aligned = out.shape, torch.empty_like(out) if out.data_ptr() % 16 else out
    arguments = _Arguments(pairs, address(weights), down.data_ptr(), address(shared), aligned.data_ptr(), H // 8)
    kernel = _kernel(out.device, out.dtype == torch.float16, types)
    kernel.launch(T * cdiv(H // 8, _THREADS), _THREADS, 0, (arguments,), early=True)
    return out if aligned is out else out.copy_(aligned)


@functools.cache
def _kernel(device: torch.device, float16: bool, types: IndexTypes) -> nvrtc.Kernel:
    return nvrtc.Kernel(compile_combine(float16, types), "combine")
