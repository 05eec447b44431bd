// The weighted sum over a token's local experts, in a fixed order and in float32. A thread has eight columns.

#include "numbers.cuh"
#include "pairs.cuh"

struct Arguments {
  Pairs pairs;
  const float* weights;  // [T, k], or null if they were applied to the input
  const uint4* rows;     // [T·k, H]; those of pairs with no local expert were never written
  const uint4* shared;   // [T, H], or null
  uint4* out;            // [T, H]
  int width;             // H / 8
};

extern "C" __global__ void combine(const __grid_constant__ Arguments args) {
  constexpr int AT_ONCE = 8;
  const int parts = (args.width + blockDim.x - 1) / blockDim.x, k = args.pairs.top_k, lane = threadIdx.x % WARP;
  const int token = blockIdx.x / parts, column = blockIdx.x % parts * blockDim.x + threadIdx.x;
  const bool inside = column < args.width;
  float sums[8] = {};
  auto add = [&](const uint4& row, float weight) {
    const u32 words[4] = {row.x, row.y, row.z, row.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = widen_pair(words[i]);
      sums[2 * i] += weight * two.x, sums[2 * i + 1] += weight * two.y;
    }
  };

#pragma unroll 1
  for (int first = 0; first < k; first += AT_ONCE) {
    const int pair = token * k + first;
    const bool is_local = lane < min(AT_ONCE, k - first) && args.pairs.expert_of(pair + lane) >= 0;
    const float weight = is_local && args.weights ? __ldg(args.weights + pair + lane) : 1;
    const u32 present = __ballot_sync(~0u, is_local);
    await_previous_kernel();
    uint4 rows[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (inside && present >> i & 1) rows[i] = __ldcg(args.rows + u64(pair + i) * args.width + column);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) add(rows[i], __shfl_sync(~0u, weight, i));
  }
  if (!inside) return;
  const u64 at = u64(token) * args.width + column;
  if (args.shared) add(__ldcg(args.shared + at), 1);
  args.out[at] = {round_pair(sums[0], sums[1]), round_pair(sums[2], sums[3]), round_pair(sums[4], sums[5]),
                  round_pair(sums[6], sums[7])};
}
