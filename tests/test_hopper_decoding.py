"""The CUDA experts' decoding, compiled for the host, on the weights as they are packed for it."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import pytest
import torch

from moecheck import Case, build
from moecheck.optimized.hopper import fragments
from tests.commands import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")

# In place of ptx.cuh. The instructions work in double, and round once, to the nearest even number of 16 bits.
INSTRUCTIONS = """
#include <cmath>
#define __device__
#define __forceinline__
using u32 = unsigned;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };
u32 __byte_perm(u32 a, u32 b, u32 which) {
  u32 out = 0;
  for (int i = 0; i < 4; ++i) out |= u32((a | (unsigned long long)b << 32) >> 8 * (which >> 4 * i & 7) & 255) << 8 * i;
  return out;
}
constexpr int BITS = FLOAT16 ? 10 : 7, BIAS = FLOAT16 ? 15 : 127;
double value(u32 bits) {
  const int exponent = (bits & 0x7FFF) >> BITS, digits = (bits & (1 << BITS) - 1) + (exponent ? 1 << BITS : 0);
  return std::ldexp(bits & 0x8000 ? -digits : digits, (exponent ? exponent : 1) - BIAS - BITS);
}
u32 rounded(double x) {
  const int exponent = std::fmax(std::logb(x) + BIAS, 1);
  const u32 digits = std::nearbyint(std::ldexp(std::fabs(x), BITS + BIAS - exponent));
  return (x < 0) << 15 | (exponent - 1 << BITS) + digits;
}
#define BY_PAIR(op) rounded(value(a) op value(b)) | rounded(value(a >> 16) op value(b >> 16)) << 16
u32 multiply_pairs(u32 a, u32 b) { return BY_PAIR(*); }
u32 subtract_pairs(u32 a, u32 b) { return BY_PAIR(-); }
u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  return rounded(value(a) * value(b) + value(c)) | rounded(value(a >> 16) * value(b >> 16) + value(c >> 16)) << 16;
}
u32 mask_and_set(u32 bits, u32 mask, u32 more) { return bits & mask | more; }
"""
# It writes a step as plain weights are packed.
DECODER = """
#include "decoding.cuh"
extern "C" void decode(const char* strip, uint4* out) {
  for (int half = 0; half < 2; ++half)
    for (int thread = 0; thread < 128; ++thread) {
      uint4 a[4];
      decode_half(a, load_half(strip, half, thread));
      for (int i = 0; i < 4; ++i) out[(4 * half + i) * 128 + thread] = a[i];
    }
}
"""


def decoded(packed, layout, dtype, folder):
    shutil.copy(ROOT / "optimized/kernels/decoding.cuh", folder)
    (folder / "ptx.cuh").write_text(INSTRUCTIONS)
    (folder / "decoder.cpp").write_text(DECODER)
    macros = [f"-DWEIGHTS={layout.upper()}", f"-DFLOAT16={int(dtype == torch.float16)}"]
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-w", *macros, "decoder.cpp", "-o", "decoder.so"], cwd=folder, check=True
    )
    decode, out = ctypes.CDLL(folder / "decoder.so").decode, torch.empty(*packed.shape[:3], 128 * 64, dtype=dtype)
    for strip, values in zip(packed.flatten(0, 2), out.flatten(0, 2), strict=True):
        decode(ctypes.c_void_p(strip.data_ptr()), ctypes.c_void_p(values.data_ptr()))
    return out


def in_units(sides):
    return fragments.as_units([fragments._grown(each, -1, fragments.DEPTH) for each in sides]).flatten()


def with_every_scale(q):
    """Of NVFP4: negative, zero and subnormal ones too, but no NaN."""
    codes = torch.arange(q.scales.numel()) * 7 % 256
    return replace(q, scales=codes.masked_fill(codes % 128 == 127, 0).byte().view(q.scales.dtype).view_as(q.scales))


def with_scales_far_apart(q):
    """Of INT4 in bfloat16: from 2⁻⁴⁰ to 2⁴⁰ times what they were, with negative and zero ones."""
    places = torch.arange(q.scales.numel()).view_as(q.scales)
    return replace(q, scales=(q.scales * 2.0 ** (places * 37 % 81 - 40) * (places % 5 - 2).sign()).to(q.scales.dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "storage",
    [
        {"weight_format": "mxfp4"},
        {"weight_format": "nvfp4", "hidden": 80},
        {"weight_format": "int4", "group_size": -1, "hidden": 72},
        {"weight_format": "int4", "zero_points": True},
        {"weight_format": "int4", "group_size": 64, "hidden": 192, "intermediate": 128},
    ],
    ids=str,
)
def test_each_thread_decodes_the_weights_that_the_reference_does(storage, dtype, tmp_path):
    p = build(replace(Case(1, 160, 96, 2, 1, dtype), **storage))
    if p.up.format == "nvfp4":
        p = p.with_projections(lambda _, q: with_every_scale(q))
    elif p.up.format == "int4" and dtype == "bfloat16":
        p = p.with_projections(lambda _, q: with_scales_far_apart(q))
    for sides in ([p.gate, p.up], [p.down]):
        packed, affines = fragments.pack_weights(sides, p.x.dtype)
        weights = [q.dense(slice(None)) for q in sides]
        found = decoded(packed, fragments.layout_of(p.up), p.x.dtype, tmp_path).float().view(-1)
        if p.up.format == "int4":
            weights = [each.to(p.x.dtype).float() for each in weights]
        if affines is not None:
            rows = affines[..., 0].permute(0, 1, 3, 2, 4)[:, :, None, :, :, None, None, :, None]
            found = found.view(*packed.shape[:2], -1, 2, 32, 4, 2, 2, 2) * rows
        wanted, is_real = (in_units(each) for each in (weights, [torch.ones_like(each) for each in weights]))
        assert wanted.any()
        assert found.isfinite().all()  # padding meets inputs of zero
        torch.testing.assert_close(found.flatten() * is_real, wanted, rtol=2**-23, atol=0)


def test_a_scale_of_nan_reaches_its_row_alone():
    q = build(Case(1, 32, 32, 1, 1, weight_format="nvfp4")).down
    q.scales[0, 5, 1] = torch.nan
    _, affines = fragments.pack_weights([q], torch.bfloat16)
    assert affines[..., 0].flatten().isnan().nonzero().tolist() == [[5]]
