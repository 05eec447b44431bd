// sums[64 × N] += a[64 × 16] · b[N × 16]ᵀ by a team, with `a` in registers and `b` in shared memory.
// `b` is columns 16·`slice` onwards of rows of 128 bytes, whose 16-byte chunks are swizzled by the row.
#pragma once
#include "mma.cuh"

template <int N>
__device__ void wgmma(float* sums, const uint4& a, u64 b);
template <int N, bool ADDS>
__device__ void wgmma_fp8(float* sums, const uint4& a, u64 b);  // with 32 inputs in place of 16
#include "wgmma.cuh"  // their operand lists, written out by hopper/compiling.py

constexpr int BY_WARP_UP_TO = 16;  // pairs

template <int N, bool BY_WARP = (N <= BY_WARP_UP_TO)>
struct TensorCores {
  struct Operand {
    u64 descriptor;
    __device__ Operand(u32 rows, int slice) {
      constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32;
      descriptor = SWIZZLE_128 | EIGHT_ROWS_APART | (1u << 16) | (((rows & 0x3FFFF) >> 4) + 2 * slice);
    }
  };

  __device__ static void see_copies() { fence_for_async_proxy(); }
  __device__ static void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
  __device__ static void multiply(float* sums, const uint4& a, const Operand& b) { wgmma<N>(sums, a, b.descriptor); }
  __device__ static void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
  // Until at most PENDING committed groups are still running.
  template <int PENDING>
  __device__ static void wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  }
};

// For a few pairs, a `wgmma`'s fences and waits take longer than its work. Each warp then multiplies by itself,
// with the same layouts and to the same bits.
template <int N>
struct TensorCores<N, true> {
  struct Operand {
    u32 values[N / 8][2];
    __device__ Operand(u32 rows, int slice) {
      const int row = threadIdx.x % 8, chunk = 2 * slice + threadIdx.x / 8 % 2;
#pragma unroll
      for (int i = 0; i < N / 8; ++i)
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                     : "=r"(values[i][0]), "=r"(values[i][1])
                     : "r"(rows + 1024 * i + 128 * row + 16 * (chunk ^ row))
                     : "memory");
    }
  };

  __device__ static void multiply(float* sums, const uint4& a, const Operand& b) {
#pragma unroll
    for (int i = 0; i < N / 8; ++i) mma(sums + 4 * i, a, b.values[i][0], b.values[i][1]);
  }
  __device__ static void see_copies() {}
  __device__ static void begin() {}
  __device__ static void commit() {}
  template <int PENDING>
  __device__ static void wait() {}
};

// A whole step of FP8, from zero. Always by a team, since one warp's instruction for FP8 would give other bits.
template <int N, int SIDES>
__device__ __forceinline__ void multiply_codes(float (&sums)[SIDES][N / 2], const uint4 (&a)[SIDES][4], u32 rows) {
  using Cores = TensorCores<N, false>;
  Cores::begin();
#pragma unroll
  for (int i = 0; i < 4 * SIDES; ++i) {
    const int side = i % SIDES, slice = i / SIDES;
    const u64 b = typename Cores::Operand(rows, slice).descriptor;
    if (slice == 0) wgmma_fp8<N, false>(sums[side], a[side][slice], b);
    else wgmma_fp8<N, true>(sums[side], a[side][slice], b);
  }
  Cores::commit(), Cores::template wait<0>();
#pragma unroll
  for (int i = 0; i < SIDES * N / 2; ++i) asm volatile("" : "+f"(sums[i % SIDES][i / SIDES]));  // not read before the wait
}
