"""The variants of kernels/experts.cu, and the choice among its shapes."""

import functools
from dataclasses import asdict, dataclass

import torch

from moecheck.optimized import nvrtc
from moecheck.optimized.hopper.fragments import STRIP_BYTES

_SM_SHARED_BYTES = 228 * 1024
_RESERVED_BYTES = 1024  # of that, for each thread block
_MAX_STAGES = 8


@dataclass(frozen=True)
class Variant:
    """What the layer computes. Sizes, ranks and bias are arguments, and need no compiling."""

    float16: bool
    weights: str  # one of the layouts of fragments.py
    gated: bool
    activation: str
    weight_on_input: bool = False


@dataclass(frozen=True)
class Shape:
    """A thread block multiplies `teams` strips of 128 rows by up to `widest` pairs, rounded up to `width_step`."""

    teams: int
    widest: int
    width_step: int
    blocks_per_sm: int
    read_once: bool  # whether weights should leave L2 first
    team_registers: int

    @property
    def threads(self) -> int:
        return 128 * (self.teams + 1)

    def ring(self, weights: str) -> tuple[int, int]:
        """How many steps fit in shared memory, and the bytes with them."""
        stage = 128 * self.widest + self.teams * (16384 if weights == "plain" else 8192) + 16
        postings = 2 * (256 + 8 * self.widest)
        stages = min(_MAX_STAGES, (_SM_SHARED_BYTES // self.blocks_per_sm - _RESERVED_BYTES - postings) // stage)
        return stages, stages * stage + postings


# Measured with benchmarks/shapes.py. All shapes give the same bits.
NARROW = Shape(1, 32, 8, 2, read_once=True, team_registers=168)
WIDE = Shape(2, 144, 16, 1, read_once=False, team_registers=208)
NARROW_LOAD = 16


def choose_shape(load: float) -> Shape:
    """`load` is the mean number of pairs an expert."""
    return NARROW if load <= NARROW_LOAD else WIDE


def compile_experts(variant: Variant, shape: Shape) -> bytes:
    stages, shared_bytes = shape.ring(variant.weights)
    fields = asdict(variant) | asdict(shape) | {"stages": stages, "shared_bytes": shared_bytes}
    fields |= {"weights": variant.weights.upper(), "strip_bytes": STRIP_BYTES[variant.weights]}
    defines = {name.upper(): value if isinstance(value, str) else str(int(value)) for name, value in fields.items()}
    widths = range(shape.width_step, shape.widest + 1, shape.width_step)
    header = "".join(_wgmma(width, "f16" if variant.float16 else "bf16") for width in widths)
    return nvrtc.compile_file("experts.cu", "sm_90a", defines, {"wgmma.cuh": header})


@functools.cache
def experts_kernel(device: torch.device, variant: Variant, shape: Shape) -> nvrtc.Kernel:
    return nvrtc.Kernel(compile_experts(variant, shape), "experts", shape.ring(variant.weights)[1])


def _wgmma(width: int, element: str) -> str:
    """Inline assembly has no loops, and each width has its own number of operands."""
    n = width // 2
    sums, a = (", ".join(f"%{i}" for i in each) for each in (range(n), range(n, n + 4)))
    outputs = ", ".join(f'"+f"(sums[{i}])' for i in range(n))
    instruction = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.{element}.{element}"
    return f"""
template <> __device__ __forceinline__ void wgmma<{width}>(float* sums, const uint4& a, u64 b) {{
  asm volatile("{instruction} {{{sums}}}, {{{a}}}, %{n + 4}, 1, 1, 1, 0;"
               : {outputs} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}}
"""
