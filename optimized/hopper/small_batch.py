"""The launcher of kernels/small_batch.cu, and the choice of when to use it."""

import ctypes
import functools
from dataclasses import dataclass

import torch

from moecheck.core.errors import InputError
from moecheck.optimized import nvrtc
from moecheck.optimized.hopper.compiling import Variant, as_defines
from moecheck.optimized.hopper.fragments import STRIP_BYTES
from moecheck.optimized.hopper.matmuls import LayerArguments
from moecheck.optimized.pairs_cuda import IndexTypes, Pairs

THREADS = 256  # also the most pairs that it takes
MAX_PAIRS = 16  # that it is chosen for


@dataclass(frozen=True)
class SmallBatch:
    blocks_per_sm: int = 4
    steps_at_once: int = 1  # how many a warp has in flight
    ahead_bytes: int = 0  # of its weights, that a thread block asks for as it starts
    least_steps: int = 2  # for each warp that shares a row's inputs
    most_split: int = 8
    touched: int = 6


# Measured with benchmarks/shapes.py.
_FOUR_BITS = SmallBatch(blocks_per_sm=3, steps_at_once=3)
_SHAPES = {"plain": SmallBatch(blocks_per_sm=3, steps_at_once=1), "fp8": SmallBatch(blocks_per_sm=2, steps_at_once=1)}


def choose(weights: str) -> SmallBatch:
    return _SHAPES.get(weights, _FOUR_BITS)


class _Arguments(ctypes.Structure):
    _fields_ = (("layer", LayerArguments), ("pairs", Pairs))


class _Launch(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("matmul", "split", "ahead"))


def compile_small_batch(variant: Variant, shape: SmallBatch, types: IndexTypes) -> bytes:
    sizes = as_defines(
        {"blocks_per_sm": shape.blocks_per_sm, "steps_at_once": shape.steps_at_once, "touched": shape.touched}
    )
    return nvrtc.compile_file("small_batch.cu", "sm_90", variant.defines() | sizes | types.defines())


def launch(
    device: torch.device, variant: Variant, shape: SmallBatch, layer: LayerArguments, pairs: Pairs, types: IndexTypes
) -> None:
    if pairs.count > THREADS:
        raise InputError(f"a small batch has at most {THREADS} pairs; got {pairs.count}")
    (shrink, project), arguments = _kernels(device, variant, shape, types), _Arguments(layer, pairs)
    early = False  # the first waits for whatever made the inputs
    for index, matmul in enumerate((layer.first, layer.second)):
        own = _launch_of(index, matmul.steps, variant.weights, shape)
        if pairs.slots:
            shrink.launch(pairs.count * matmul.a_groups, THREADS, 0, (arguments, own), early=early)
            early = True
        project.launch(pairs.count * matmul.strips * own.split // 2, THREADS, 0, (arguments, own), early=early)
        early = True


@functools.cache
def _launch_of(matmul: int, steps: int, weights: str, shape: SmallBatch) -> _Launch:
    split = next((each for each in (8, 4) if each <= shape.most_split and steps >= each * shape.least_steps), 2)
    return _Launch(
        matmul, split, min(steps, shape.steps_at_once * split + split // 2 * shape.ahead_bytes // STRIP_BYTES[weights])
    )


@functools.cache
def _kernels(device: torch.device, variant: Variant, shape: SmallBatch, types: IndexTypes) -> list[nvrtc.Kernel]:
    cubin = compile_small_batch(variant, shape, types)
    return [nvrtc.Kernel(cubin, name) for name in ("shrink", "project")]
