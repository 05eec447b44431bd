// sums[64 × N] += a[64 × 16] · b[N × 16]ᵀ by a team, with `a` in registers and `b` in shared memory.
// `b` is columns 16·`slice` onwards of rows of 128 bytes, whose 16-byte chunks are swizzled by the row.
#pragma once
#include "ptx.cuh"

template <int N>
__device__ void wgmma(float* sums, const uint4& a, u64 b);
#include "wgmma.cuh"  // its operand lists, written out by hopper/compiling.py

template <int N, bool BY_WARP = (N <= 16)>
struct TensorCores {
  struct Operand {
    u64 descriptor;
    __device__ Operand(u32 rows, int slice) {
      constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS_APART = (1024ull >> 4) << 32;
      descriptor = SWIZZLE_128 | EIGHT_ROWS_APART | (1u << 16) | (((rows & 0x3FFFF) >> 4) + 2 * slice);
    }
  };

  __device__ static void see_copies() { fence_for_async_reads(); }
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
#if FLOAT16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#endif
#pragma unroll
    for (int i = 0; i < N / 8; ++i, sums += 4)
      asm(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.values[i][0]), "r"(b.values[i][1]));
  }
  __device__ static void see_copies() {}
  __device__ static void begin() {}
  __device__ static void commit() {}
  template <int PENDING>
  __device__ static void wait() {}
};
