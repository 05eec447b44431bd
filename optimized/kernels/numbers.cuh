// Decoding MXFP4, rounding results, and the activations.
#pragma once
#include "ptx.cuh"

// A pair of scales, from the exponent in byte `which` of `exponents`.
__device__ u32 scale_pair(u32 exponents, int which) {
  return __byte_perm(exponents, 0, 0x4440 + which) * (FLOAT16 ? 0x04000400 : 0x00800080);
}

// A code whose bits are in a float's sign, lowest two exponent bits and top mantissa bit is its own value times a
// tiny power of two, the subnormal ½ included. The stored scale makes up for that power.
__device__ u32 scaled(u32 bits, u32 scales) {
  u32 product;
#if FLOAT16
  bits = (bits & 0x80008000) | ((bits & 0x01C001C0) << 3);
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(bits), "r"(scales));
#else
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(bits), "r"(scales));
#endif
  return product;
}

// Eight codes, interleaved as in packing.py, to a thread's share of a 64 × 16 operand. Its two rows have a scale each.
__device__ uint4 decode(u32 word, u32 upper, u32 lower) {
  constexpr u32 CODE = 0x81C081C0;
  const u32 last = ((word << 1) & 0x80008000) | ((word >> 5) & 0x01000100) | ((word >> 4) & 0x00C000C0);
  return {scaled(word & CODE, upper), scaled((word << 3) & CODE, lower), scaled((word << 6) & CODE, upper),
          scaled(last, lower)};
}

__device__ u32 round_pair(float low, float high) {
  u32 pair;
#if FLOAT16
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#endif
  return pair;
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
