// From a thread's sums to the output. Of a strip's two sides it holds two rows each, for two of every eight pairs.
#pragma once
#include "layer.cuh"
#include "numbers.cuh"

template <int N>
__device__ __forceinline__ void scale_and_bias(float (&sums)[2][N], const float4 (&affine)[2]) {
#pragma unroll
  for (int i = 0; i < 2 * N; ++i) {
    const float4& of = affine[i % 2];
    float& sum = sums[i % 2][i / 2];
    sum = i / 2 & 2 ? sum * of.z + of.w : sum * of.x + of.y;
  }
}

// `pairs(visit)` calls `visit(whether there is one, pair, place of its upper row's sum)`. The lower row's is two further.
template <int N, class Pairs>
__device__ __forceinline__ void weigh(float (&sums)[2][N], const float* input_weights, Pairs pairs) {
  pairs([&](bool is_real, u32 pair, int at) {
    const float weight = is_real ? input_weights[pair] : 0;
    sums[0][at] *= weight, sums[0][at + 2] *= weight, sums[1][at] *= weight, sums[1][at + 2] *= weight;
  });
}

// Rows were ordered at packing so that a thread's lie side by side in the output, and a warp's fill whole sectors.
template <int N, class Pairs>
__device__ __forceinline__ void store(const float (&sums)[2][N], const Layer& layer, int matmul, int strip, int thread,
                                      Pairs pairs) {
  const Matmul& m = layer.matmuls[matmul];
  const int output = (strip * (TEAM / 4) + thread / 4) * (GATED && matmul == 0 ? 2 : 4);
  if (output >= m.outputs) return;
  Element* out = m.out + output;
  const u32 outputs = m.outputs;
  auto each = [&](auto values) {
    pairs([&](bool is_real, u32 pair, int at) {
      const auto rounded = values(at);
      auto* to = reinterpret_cast<decltype(values(0))*>(out + u64(pair) * outputs);
      if (is_real) *to = rounded;
    });
  };
  auto activate = [&](float gate, float up) { return ACTIVATION(gate, up, layer.alpha, layer.limit); };
  auto four = [&](int at, auto f) {
    return uint2{round_pair(f(sums[0][at]), f(sums[0][at + 2])), round_pair(f(sums[1][at]), f(sums[1][at + 2]))};
  };
  if (matmul == 1) each([&](int at) { return four(at, [](float sum) { return sum; }); });
  else if (!GATED) each([&](int at) { return four(at, [&](float sum) { return activate(sum, 1); }); });
  else each([&](int at) { return round_pair(activate(sums[0][at], sums[1][at]), activate(sums[0][at + 2], sums[1][at + 2])); });
}
