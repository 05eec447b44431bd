"""The variants of kernels/experts.cu, and the choice among its shapes."""

import functools
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch

from moecheck.optimized import nvrtc
from moecheck.optimized.hopper.fragments import STRIP_BYTES

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # of that, for each thread block
_MAX_STAGES = 8


class Variant(NamedTuple):
    """What the layer computes. Sizes, ranks and bias are arguments, and need no compiling."""

    float16: bool
    weights: str  # one of the layouts of fragments.py
    gated: bool
    activation: str
    weight_on_input: bool = False

    def defines(self) -> dict[str, str]:
        return as_defines(self._asdict() | {"weights": self.weights.upper(), "strip_bytes": STRIP_BYTES[self.weights]})


def as_defines(fields: dict[str, str | int]) -> dict[str, str]:
    return {name.upper(): value if isinstance(value, str) else str(int(value)) for name, value in fields.items()}


@dataclass(frozen=True)
class Shape:
    """A thread block multiplies `teams` strips of 128 rows by up to `widest` pairs, rounded up to `width_step`."""

    teams: int
    widest: int
    width_step: int
    blocks_per_sm: int
    read_once: bool  # whether weights should leave L2 first
    team_registers: int
    band: int = 1  # how many blocks of pairs take each strip of weights together

    @property
    def threads(self) -> int:
        return 128 * (self.teams + 1)

    def ring(self, weights: str) -> tuple[int, int]:
        """How many steps fit in shared memory, and the bytes with them."""
        scales = 4 * self.widest if weights == "fp8" else 8
        stage = 128 * self.widest + self.teams * _room(weights) + scales + 16
        postings = 2 * (256 + 8 * self.widest)
        stages = min(_MAX_STAGES, (_SM_SHARED_BYTES // self.blocks_per_sm - _RESERVED_BYTES - postings) // stage)
        return stages, stages * stage + postings


def _room(weights: str) -> int:
    """The bytes of a step for one team: its weights, and at least two units of an adapter's B."""
    return max(8192, STRIP_BYTES[weights])


# Measured with benchmarks/shapes.py. All shapes give the same bits.
NARROW = Shape(1, 32, 8, 2, read_once=True, team_registers=168)
WIDE = Shape(2, 144, 16, 1, read_once=False, team_registers=208, band=8)
WIDE_FP8 = Shape(2, 112, 16, 1, read_once=False, team_registers=224, band=8)  # a step needs sums of its own
NARROW_LOAD = 16


def choose_shape(load: float, weights: str = "plain") -> Shape:
    """`load` is the mean number of pairs an expert."""
    return NARROW if load <= NARROW_LOAD else WIDE_FP8 if weights == "fp8" else WIDE


def compile_experts(variant: Variant, shape: Shape) -> bytes:
    stages, shared_bytes = shape.ring(variant.weights)
    sizes = asdict(shape) | {"stages": stages, "shared_bytes": shared_bytes, "room": _room(variant.weights)}
    header = ""
    for width in range(shape.width_step, shape.widest + 1, shape.width_step):
        element = "f16" if variant.float16 else "bf16"
        header += _wgmma(f"wgmma<{width}>", width, f"k16.f32.{element}.{element}", "1, 1, 1, 0")
        for adds in (0, 1) if variant.weights == "fp8" else ():
            header += _wgmma(f"wgmma_fp8<{width}, {adds}>", width, "k32.f32.e4m3.e4m3", f"{adds}, 1, 1")
    return nvrtc.compile_file("experts.cu", "sm_90a", variant.defines() | as_defines(sizes), {"wgmma.cuh": header})


@functools.cache
def experts_kernel(device: torch.device, variant: Variant, shape: Shape) -> nvrtc.Kernel:
    return nvrtc.Kernel(compile_experts(variant, shape), "experts", shape.ring(variant.weights)[1])


@functools.cache
def quantizing_kernel(device: torch.device, variant: Variant, shape: Shape) -> nvrtc.Kernel:
    return nvrtc.Kernel(compile_experts(variant, shape), "quantize_tokens")


def _wgmma(function: str, width: int, kind: str, flags: str) -> str:
    """Inline assembly has no loops, and each width has its own number of operands.

    The first of the flags says whether the instruction adds to the sums, or replaces them.
    """
    n, use = width // 2, "+" if flags.startswith("1") else "="
    sums, a = (", ".join(f"%{i}" for i in each) for each in (range(n), range(n, n + 4)))
    outputs = ", ".join(f'"{use}f"(sums[{i}])' for i in range(n))
    return f"""
template <> __device__ __forceinline__ void {function}(float* sums, const uint4& a, u64 b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{kind} {{{sums}}}, {{{a}}}, %{n + 4}, {flags};"
               : {outputs} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}}
"""
