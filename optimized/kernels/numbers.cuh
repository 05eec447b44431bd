// Rounding and widening, and the activations.
#pragma once
#include "ptx.cuh"

__device__ u32 round_pair(float low, float high) {
  u32 pair;
#if FLOAT16
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
}

__device__ float2 widen_pair(u32 pair) {
#if FLOAT16
  float2 wide;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(wide.x), "=f"(wide.y)
      : "r"(pair));
  return wide;
#else
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
#endif
}

__device__ float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// An ungated expert passes its one projection as `gate`, and 1 as `up`.
__device__ float silu(float gate, float up, float, float) { return gate * sigmoid(gate) * up; }
__device__ float relu2(float gate, float up, float, float) { return (gate < 0 ? 0 : gate * gate) * up; }
__device__ float gelu(float gate, float up, float, float) { return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up; }
__device__ float gelu_tanh(float gate, float up, float, float) {  // (1 + tanh(u))/2 is sigmoid(2u)
  return gate * sigmoid(1.59576912f * (gate + 0.044715f * gate * gate * gate)) * up;
}
__device__ float swiglu_oai(float gate, float up, float alpha, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(gate) : "f"(limit));  // a plain minimum would turn NaN into the limit
  asm("min.NaN.f32 %0, %0, %1; max.NaN.f32 %0, %0, %2;" : "+f"(up) : "f"(limit), "f"(-limit));
  return (up + 1) * gate * sigmoid(alpha * gate);
}
