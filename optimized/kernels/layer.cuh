// The packed layer and what passes through it, for experts.cu and small_batch.cu. hopper/fragments.py has the layouts.
#pragma once
#include "ptx.cuh"

using Element = unsigned short;  // bfloat16, or float16 if FLOAT16

constexpr int TEAM = 128;          // a warpgroup, which has a strip of 128 rows of weights
constexpr int DEPTH = 64;          // inputs a step, or twice as many in FP8: 128 bytes of each token
constexpr int UNIT_BYTES = 4096;   // a strip by 16 inputs, in 16 bits
constexpr int GROUP_BYTES = 2048;  // 16 ranks of A by one step

// Gate and up together, or down.
struct Matmul {
  const char* weights;
  const float4* affine;  // each row's scale and bias, or null
  const char *lora_a, *lora_b;
  const Element* in;  // [T·k / pairs_per_row, inputs]
  char* codes;        // `in` in FP8, for FP8 weights
  float* scales;      // of those, [T·k / pairs_per_row, steps]
  Element* shrunk;    // [T·k, 16 · a_groups]
  Element* out;       // [T·k, outputs]
  int inputs, outputs, pairs_per_row, steps, a_steps, strips, a_groups;
  int rounds_scales_up;  // to powers of two

  __device__ const char* strip(int expert, int nth) const {
    return weights + (u64(expert) * strips + nth) * steps * STRIP_BYTES;
  }
  // Of the two sides, for one of a team's threads. Each holds the scale and bias of two rows.
  __device__ void load_affine(float4 (&sides)[2], int expert, int strip, int thread) const {
    const float4* own = affine + ((u64(expert) * strips + strip) * (TEAM / 4) + thread / 4) * 2;
    sides[0] = __ldg(own), sides[1] = __ldg(own + 1);
  }
};

struct Layer {
  Matmul matmuls[2];
  const float* input_weights;  // [T·k] routing weights that scale the input, or null
  const bool* shared_a;        // whether up's A equals gate's, so that one shrink serves both
  int experts, rank_groups;
  float alpha, limit;

  __device__ bool has_one_a() const { return !GATED || (shared_a && *shared_a); }
};
