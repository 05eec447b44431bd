"""Packed weights and adapters, and the arguments that kernels/layer.cuh declares."""

import ctypes
from collections.abc import Sequence

from torch import Tensor

from moecheck.core.problem import Projection
from moecheck.optimized.hopper import fragments
from moecheck.optimized.hopper.fragments import RANK_GROUP
from moecheck.optimized.nvrtc import address
from moecheck.optimized.packing import expert_chunks


class MatmulArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "affine", "lora_a", "lora_b")),
        *((name, ctypes.c_void_p) for name in ("source", "codes", "scales", "shrunk", "out")),
        *((name, ctypes.c_int) for name in ("inputs", "outputs", "pairs_per_row", "steps", "a_steps", "strips")),
        *((name, ctypes.c_int) for name in ("a_groups", "rounds_scales_up")),
    )


class LayerArguments(ctypes.Structure):
    _fields_ = (
        *((name, MatmulArguments) for name in ("first", "second")),
        *((name, ctypes.c_void_p) for name in ("input_weights", "shared_a")),
        *((name, ctypes.c_int) for name in ("experts", "rank_groups")),
        *((name, ctypes.c_float) for name in ("alpha", "limit")),
    )


class Matmul:
    """Gate and up together, an ungated up, or down."""

    def __init__(self, sides: Sequence[Projection], x: Tensor, slots: int, rank: int) -> None:
        (E, self._outputs, self._inputs), self._rank = sides[0].shape, rank
        self._weights, self._affine = fragments.pack_weights(sides, x.dtype)
        _, strips, steps, _ = self._weights.shape
        a_steps, a_groups = fragments.step_count(self._inputs), len(sides) * rank // RANK_GROUP
        self._a = x.new_empty(slots, E, a_steps, a_groups, RANK_GROUP * fragments.DEPTH)
        self._b = x.new_empty(slots, E, strips, rank // RANK_GROUP, 128 * RANK_GROUP)
        self.arguments = MatmulArguments(  # those that no call changes
            *(address(each) for each in (self._weights, self._affine, self._a, self._b)),
            inputs=self._inputs,
            outputs=self._outputs,
            pairs_per_row=1,
            steps=steps,
            a_steps=a_steps,
            strips=strips,
            a_groups=a_groups,
        )

    def load(self, sides: Sequence[Projection], slots: slice) -> None:
        a, b = self._a[slots].flatten(0, 1), self._b[slots].flatten(0, 1)
        for chunk in expert_chunks(len(a), a[:1].nbytes + b[:1].nbytes):
            n = len(a[chunk])
            a_sides = a.new_zeros(n, len(sides), self._rank, self._inputs)
            b_sides = b.new_zeros(len(sides), n, self._outputs, self._rank)
            for side, q in enumerate(sides):
                for buffer, factor in ((a_sides[:, side], q.lora_a), (b_sides[side], q.lora_b)):
                    if factor is not None:
                        values = factor.flatten(0, 1)[chunk]
                        buffer[tuple(map(slice, values.shape))] = values
            a[chunk], b[chunk] = fragments.as_groups(a_sides.flatten(1, 2)), fragments.as_units(list(b_sides))
