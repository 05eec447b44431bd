// sums[16 × 8] += a[16 × K] · b[8 × K]ᵀ by one warp, all in registers. K is 16, or 32 in FP8.
#pragma once
#include "ptx.cuh"

#define MMA(shape, type)                                                                           \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                      \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                       \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                 \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))

__device__ __forceinline__ void mma(float* sums, const uint4& a, u32 b_low, u32 b_high) {
#if FLOAT16
  MMA("m16n8k16", "f16");
#else
  MMA("m16n8k16", "bf16");
#endif
}

__device__ __forceinline__ void mma_fp8(float* sums, const uint4& a, u32 b_low, u32 b_high) { MMA("m16n8k32", "e4m3"); }
