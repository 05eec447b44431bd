"""The launcher of kernels/plan.cu."""

import ctypes
import functools

import torch
from torch import Tensor

from moecheck.core.errors import Unsupported
from moecheck.optimized import nvrtc, pairs_cuda
from moecheck.optimized.hopper.compiling import Shape
from moecheck.optimized.launching import allocate

MAX_BINS = 18_000  # local experts times one more than the slots: three counters each must fit in shared memory
CLUSTER_PAIRS = 1024  # past this, a cluster of eight thread blocks shares the pairs
_MAX_PAIRS = 2**31 - 2**16
_TOTALS_BYTES, _RUN_BYTES = 16, 32


class Plan(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_void_p) for name in ("totals", "blocks", "segments", "sorted", "progress"))


def compile_plan(types: pairs_cuda.IndexTypes) -> bytes:
    return nvrtc.compile_file("plan.cu", "sm_90", types.defines())


def plan(
    x: Tensor, pairs: pairs_cuda.Pairs, types: pairs_cuda.IndexTypes, experts: int, shape: Shape
) -> tuple[Plan, Tensor]:
    """Launch the sort among that many local experts. The tensor holds what the plan points to."""
    P, E, L = pairs.count, experts, pairs.slots
    if P > _MAX_PAIRS:
        raise Unsupported(f"{P} pairs do not fit int32 positions")
    blocks = min(E, P) + P // shape.widest
    segments = min(P, blocks + E * L) if L else 0
    memory, addresses = allocate(x, (_TOTALS_BYTES, _RUN_BYTES * blocks, _RUN_BYTES * segments, 8 * P, 4 * blocks))
    out = Plan(*addresses)
    arguments = (pairs, out, ctypes.c_int(E), ctypes.c_int(shape.widest), ctypes.c_int(shape.width_step))
    parts = 8 if P > CLUSTER_PAIRS else 1
    _kernel(x.device, types).launch(parts, pairs_cuda.THREADS, 12 * E * (L + 1), arguments, cluster=parts)
    return out, memory


@functools.cache
def _kernel(device: torch.device, types: pairs_cuda.IndexTypes) -> nvrtc.Kernel:
    return nvrtc.Kernel(compile_plan(types), "plan", 12 * MAX_BINS)
