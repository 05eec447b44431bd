"""The launcher of kernels/small_batch.cu, and the choice of when to use it."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from moecheck.core.errors import InputError
from moecheck.optimized import nvrtc
from moecheck.optimized.hopper.compiling import Variant, as_defines
from moecheck.optimized.hopper.matmuls import LayerArguments
from moecheck.optimized.pairs_cuda import IndexTypes, Pairs

THREADS = 256  # also the most pairs that it takes
# Past these, experts.cu is as fast. Measured with benchmarks/shapes.py.
MAX_PAIRS, _MAX_PAIRS_OF_LARGE = 8, 2
_LARGE = 2**24  # weights in one projection of an expert


@dataclass(frozen=True)
class SmallBatch:
    blocks_per_sm: int = 3
    least_steps: int = 2  # for each warp that shares a row's inputs


def most_pairs(hidden: int, intermediate: int) -> int:
    return MAX_PAIRS if hidden * intermediate <= _LARGE else _MAX_PAIRS_OF_LARGE


class _Arguments(ctypes.Structure):
    _fields_ = (("layer", LayerArguments), ("pairs", Pairs))


class _Launch(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("matmul", "split"))


def compile_small_batch(variant: Variant, shape: SmallBatch, types: IndexTypes) -> bytes:
    sizes = as_defines({"blocks_per_sm": shape.blocks_per_sm})
    return nvrtc.compile_file("small_batch.cu", "sm_90", variant.defines() | sizes | types.defines())


def launch(
    device: torch.device, variant: Variant, shape: SmallBatch, layer: LayerArguments, pairs: Pairs, types: IndexTypes
) -> None:
    if pairs.count > THREADS:
        raise InputError(f"a small batch has at most {THREADS} pairs; got {pairs.count}")
    (shrink, project), arguments = _kernels(device, variant, shape, types), _Arguments(layer, pairs)
    early = False  # the first waits for whatever made the inputs
    for index, matmul in enumerate((layer.first, layer.second)):
        own = _launch_of(index, matmul.steps, shape.least_steps)
        if pairs.slots:
            shrink.launch(pairs.count * matmul.a_groups, THREADS, 0, (arguments, own), early=early)
            early = True
        project.launch(pairs.count * matmul.strips * own.split // 2, THREADS, 0, (arguments, own), early=early)
        early = True


@functools.cache
def _launch_of(matmul: int, steps: int, least_steps: int) -> _Launch:
    return _Launch(matmul, next((split for split in (8, 4) if steps >= split * least_steps), 2))


@functools.cache
def _kernels(device: torch.device, variant: Variant, shape: SmallBatch, types: IndexTypes) -> list[nvrtc.Kernel]:
    cubin = compile_small_batch(variant, shape, types)
    return [nvrtc.Kernel(cubin, name) for name in ("shrink", "project")]
