"""Packed weights and adapters for kernels/experts.cu, and its launcher."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from moecheck.core.activation import Activation
from moecheck.core.errors import Unsupported
from moecheck.core.problem import Problem, Projection
from moecheck.optimized import nvrtc
from moecheck.optimized.hopper import fragments
from moecheck.optimized.hopper.compiling import Shape, Variant, choose_shape, experts_kernel
from moecheck.optimized.hopper.fragments import RANK_GROUP
from moecheck.optimized.hopper.planning import MAX_BINS, Plan, plan
from moecheck.optimized.limits import has_quantized_inputs
from moecheck.optimized.nvrtc import address
from moecheck.optimized.packing import expert_chunks

# Chosen without being asked for. INT4 rounds its weights here, which the layer's contract does not allow.
USUAL_FORMATS = ("plain", "mxfp4")
ROW_MULTIPLE = 8  # tokens are copied 16 bytes at a time
CURVES = ("silu", "gelu", "swiglu_oai", "relu2", "gelu_tanh")  # those of kernels/numbers.cuh
_ACTIVATIONS = "SiLU, GELU, its tanh form, ReLU², or swiglu_oai with a beta of 1"


def has_activation(f: Activation) -> bool:
    """Alpha and the limit are arguments of the kernel. Beta is not."""
    return f.curve in CURVES and (f.curve != "swiglu_oai" or f.beta == 1)


def refusal(p: Problem, slots: int) -> str | None:
    """Why these kernels cannot run `p`, if they cannot."""
    layouts = {fragments.layout_of(q) for q in p.projections.values()}
    needs = {
        "a Hopper GPU and the cuda-bindings package": _runs_on(p.x.device),
        _ACTIVATIONS: has_activation(p.activation),
        "inputs that are not quantized": not has_quantized_inputs(p),
        "16-bit activations": p.x.element_size() == 2,
        "weights that are all plain, MXFP4, NVFP4 or INT4": len(layouts) == 1 and layouts <= {*fragments.STRIP_BYTES},
        f"INT4 scales in the dtype of x, for whole rows or multiples of {fragments.HALF}": all(
            _has_whole_halves(q, p.x.dtype) for q in p.projections.values() if q.format == "int4"
        ),
        "plain weights in the dtype of x": all(
            q.format != "plain" or q.weight.dtype == p.x.dtype for q in p.projections.values()
        ),
        f"H and I that are multiples of {ROW_MULTIPLE}": not (p.hidden % ROW_MULTIPLE or p.intermediate % ROW_MULTIPLE),
        "adapters that are not fully sharded": p.tp_group is None,
        f"at most {MAX_BINS} local experts times one more than the slots": p.local_experts * (slots + 1) <= MAX_BINS,
    }
    return next((f"the CUDA experts need {need}" for need, met in needs.items() if not met), None)


def _has_whole_halves(q: Projection, dtype: torch.dtype) -> bool:
    assert q.scales is not None
    groups = q.scales.shape[2]
    return q.scales.dtype == dtype and (groups == 1 or q.shape[2] // groups % fragments.HALF == 0)


def _runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and nvrtc.available() and torch.cuda.get_device_capability(device) == (9, 0)


class _MatmulArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weights", "affine", "lora_a", "lora_b", "source", "shrunk", "out")),
        *((name, ctypes.c_int) for name in ("inputs", "outputs", "pairs_per_row", "steps", "strips", "a_groups")),
    )


class _Arguments(ctypes.Structure):
    _fields_ = (
        ("matmuls", _MatmulArguments * 2),
        ("plan", Plan),
        *((name, ctypes.c_void_p) for name in ("input_weights", "shared_a")),
        *((name, ctypes.c_int) for name in ("experts", "rank_groups")),
        *((name, ctypes.c_float) for name in ("alpha", "limit")),
    )


class _Matmul:
    """Gate and up together, an ungated up, or down."""

    def __init__(self, sides: Sequence[Projection], x: Tensor, slots: int, rank: int) -> None:
        (E, self._outputs, self._inputs), self._rank = sides[0].shape, rank
        self._weights, self._affine = fragments.pack_weights(sides, x.dtype)
        _, self._strips, self._steps, _ = self._weights.shape
        self._a = x.new_empty(slots, E, self._steps, len(sides) * rank // RANK_GROUP, RANK_GROUP * fragments.DEPTH)
        self._b = x.new_empty(slots, E, self._strips, rank // RANK_GROUP, 128 * RANK_GROUP)
        self.ranks = len(sides) * rank
        self._held = [address(each) for each in (self._weights, self._affine, self._a, self._b)]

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

    def arguments(self, source: Tensor, shrunk: Tensor | None, out: Tensor, pairs_a_row: int) -> _MatmulArguments:
        sizes = (self._inputs, self._outputs, pairs_a_row, self._steps, self._strips, self.ranks // RANK_GROUP)
        return _MatmulArguments(*self._held, source.data_ptr(), address(shrunk), out.data_ptr(), *sizes)


class HopperExperts:
    """Two launches: the plan, and everything else."""

    def __init__(self, p: Problem, slots: int, rank: int) -> None:
        self.rank = (rank + -rank % RANK_GROUP) * bool(slots)
        self._layout = fragments.layout_of(p.up)
        self._matmuls = [_Matmul(sides, p.x, slots, self.rank) for sides in _sides(p)]
        self._shared_a = p.x.new_zeros(1, dtype=torch.bool)  # on the device, so that a captured graph follows it
        self._has_one_a = [True] * slots

    def load(self, p: Problem, slots: slice) -> None:
        if self.rank:
            for matmul, sides in zip(self._matmuls, _sides(p), strict=True):
                matmul.load(sides, slots)
            has_one_a = p.gate is not None and (not p.rank or (p.shared_a and p.gate.rank >= p.up.rank))
            self._has_one_a[slots] = [has_one_a] * len(self._has_one_a[slots])
            self._shared_a.fill_(all(self._has_one_a))

    def __call__(self, p: Problem, shape: Shape | None = None) -> tuple[Tensor, Tensor]:
        if not has_activation(p.activation):
            raise Unsupported(f"the CUDA experts need {_ACTIVATIONS}. Prepare another layer for {p.activation}")
        P, adapted = p.topk_ids.numel(), bool(p.slots and self.rank)
        shape = shape or choose_shape(P / p.experts)
        variant = Variant(
            p.x.dtype == torch.float16, self._layout, p.activation.gated, p.activation.curve, p.weight_on_input
        )
        kernel = experts_kernel(p.x.device, variant, shape)
        x = p.x.clone() if p.x.data_ptr() % 16 else p.x
        input_weights = p.topk_weights.float() if p.weight_on_input else None
        hidden, down = x.new_empty(P, p.intermediate), x.new_empty(P, p.hidden)
        shrunk = [x.new_empty(P, matmul.ranks) if adapted else None for matmul in self._matmuls]
        planned, _memory = plan(p, shape, adapted)
        first, second = self._matmuls
        arguments = _Arguments(
            (first.arguments(x, shrunk[0], hidden, p.top_k), second.arguments(hidden, shrunk[1], down, 1)),
            *(planned, address(input_weights), address(self._shared_a) if adapted else None),
            *(p.local_experts, self.rank // RANK_GROUP, p.activation.alpha, p.activation.limit),
        )
        blocks = shape.blocks_per_sm * _processors(x.device)
        kernel.launch(blocks, shape.threads, shape.ring(self._layout)[1], [arguments], early=True)
        return hidden, down


@functools.cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _sides(p: Problem) -> tuple[list[Projection], list[Projection]]:
    *firsts, down = p.projections.values()
    return firsts, [down]
