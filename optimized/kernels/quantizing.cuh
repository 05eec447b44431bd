// Inputs to FP8, with one scale for each step of 128.
#pragma once
#include "layer.cuh"
#include "numbers.cuh"

// A thread's share of a step, which LANES neighbouring threads hold between them. The whole warp must call.
// Two words of 16-bit values become one of codes, and the result is their scale. A NaN has no say in it, and stays one.
template <int LANES, int WORDS>
__device__ __forceinline__ float quantize(u32 (&codes)[WORDS], const uint2 (&values)[WORDS], bool rounds_up) {
  u32 largest = 0;
#pragma unroll
  for (const uint2& four : values) largest = larger_sizes(largest, larger_sizes(four.x, four.y));
#pragma unroll
  for (int apart = 1; apart < LANES; apart *= 2) largest = larger_sizes(largest, __shfl_xor_sync(~0u, largest, apart));
  const float2 halves = widen_pair(largest);
  float scale = fmaxf(fmaxf(fabsf(halves.x), fabsf(halves.y)) / 448, 1e-30f);
  if (rounds_up) scale = __uint_as_float(__float_as_uint(scale) + 0x007FFFFF & 0x7F800000);
  const float inverse = 1 / scale;
  auto two = [&](u32 pair) {
    const float2 wide = widen_pair(pair);
    unsigned short both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(wide.y * inverse), "f"(wide.x * inverse));
    return u32(both);
  };
#pragma unroll
  for (int i = 0; i < WORDS; ++i) codes[i] = two(values[i].x) | two(values[i].y) << 16;
  return scale;
}

// Writes the codes and scales of `count` steps of `m.in`, by all of THREADS threads. `place(i)` gives one's row and step.
template <int THREADS, class Place>
__device__ __forceinline__ void quantize_steps(const Matmul& m, int count, int thread, Place place) {
  constexpr int LANES = 8, AT_ONCE = 4;  // several steps' loads are in flight together
#pragma unroll 1
  for (int first = 0; first < count; first += AT_ONCE * THREADS / LANES) {
    uint4 loaded[AT_ONCE][2] = {};
    uint2 places[AT_ONCE];
    auto is_real = [&](int i) { return first + (i * THREADS + thread) / LANES < count; };
    auto column = [&](int i) { return 2 * DEPTH * places[i].y + 16 * (thread % LANES); };
    auto offset = [&](int i) { return u64(places[i].x) * m.inputs + column(i); };
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      places[i] = place(min(first + (i * THREADS + thread) / LANES, count - 1));
      const uint4* from = reinterpret_cast<const uint4*>(m.in + offset(i));
      if (is_real(i) && column(i) < m.inputs) loaded[i][0] = __ldcg(from), loaded[i][1] = __ldcg(from + 1);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const uint4 &low = loaded[i][0], &high = loaded[i][1];
      const uint2 values[4] = {{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
      u32 codes[4];
      const float scale = quantize<LANES>(codes, values, m.rounds_scales_up);
      if (!is_real(i) || column(i) >= m.inputs) continue;
      *reinterpret_cast<uint4*>(m.codes + offset(i)) = {codes[0], codes[1], codes[2], codes[3]};
      if (thread % LANES == 0) m.scales[u64(places[i].x) * m.steps + places[i].y] = scale;
    }
  }
}
