// The warps that multiply. They compute W·vᵀ: weights are the left operand, which comes from registers, and tokens
// the right one, whose width is any multiple of 8. So a block costs what its pairs cost, and not what padding would.
#pragma once
#include "pipeline.cuh"
#include "quantizing.cuh"
#include "results.cuh"
#include "tensor_cores.cuh"

// One team's part of a tile of up to N pairs. A strip has two sides of 64 rows. A thread holds two rows of each,
// for two of every eight pairs.
template <int N>
class Product {
  const Arguments& args;
  Shared& shared;
  Stage& stage;
  const int team, thread;
  float sums[2][N / 2] = {};
  using Cores = TensorCores<N>;

 public:
  __device__ Product(const Arguments& args, Shared& shared, Stage& stage, int team)
      : args(args), shared(shared), stage(stage), team(team), thread(threadIdx.x % TEAM) {}

  __device__ __forceinline__ void compute(const Tile& tile, const Posting& posting) {
    const Matmul& m = args.matmuls[tile.matmul];
    const float* input_weights = WEIGHT_ON_INPUT && tile.matmul == 0 ? args.input_weights : nullptr;
    auto pairs = [&](auto visit) { for_each_pair(tile, posting, visit); };
    if (tile.job == SHRINK) {
      shrink(tile, m);
      if (input_weights) weigh(sums, input_weights, pairs);
      return store_shrunk(tile, posting, m);
    }
    float4 affine[2];
    if constexpr (WEIGHTS == FP8) project_codes(m);  // it needs the registers, and seldom has a bias
    if (m.affine) m.load_affine(affine, tile.expert, tile.first + team, thread);  // lands by the end of the sum
    if constexpr (WEIGHTS != FP8) project(m);
    if (input_weights) weigh(sums, input_weights, pairs);
    if (m.affine) scale_and_bias(sums, affine);
    expand(tile);
    store(sums, args, tile.matmul, tile.first + team, thread, pairs);
  }

 private:
  // Waits for the next step's operands, and gives where its tokens are.
  __device__ u32 acquire() {
    shared.full[stage.at].wait(stage.lap);
    Cores::see_copies();
    return shared_address(shared.tokens[stage.at]);
  }
  // The copy engine may then overwrite the stage, so its loads must have been served. A `wgmma` has waited for its own.
  __device__ void release(int at, bool may_be_loading = N <= BY_WARP_UP_TO) {
    if (may_be_loading) fence_for_async_proxy();
    __syncwarp();
    if (thread % WARP == 0) shared.empty[at].arrive();
  }
  template <class T>
  __device__ T weights(int at, int offset, int index) const {
    return reinterpret_cast<const T*>(shared.weights[at] + offset)[index];
  }
  // Keeps the compiler from reading the sums before the wait that stands above it.
  __device__ void settle() {
#pragma unroll
    for (int i = 0; i < N / 2; ++i) asm volatile("" : "+f"(sums[0][i]), "+f"(sums[1][i])::"memory");
  }
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(const Tile& tile, const Posting& posting, Visit visit) {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const int column = i / 2 * 8 + thread % 4 * 2 + i % 2;
      visit(i / 2 * 8 < N - WIDTH_STEP || column < tile.count, u32(posting.pairs[column].x), i / 2 * 4 + i % 2);
    }
  }

  // The left operands of half a step: two units of two sides.
  __device__ __forceinline__ void read_half(uint4 (&a)[4], int half, int at) const {
    decode_half(a, load_half(shared.weights[at] + team * ROOM, half, thread));
  }
  __device__ __forceinline__ void multiply_half(const uint4 (&a)[4], int half, u32 tokens) {
    const typename Cores::Operand b[2] = {{tokens, 2 * half}, {tokens, 2 * half + 1}};
    Cores::begin();
#pragma unroll
    for (int i = 0; i < 4; ++i) Cores::multiply(sums[i % 2], a[i], b[i / 2]);
  }

  // Half a step is read while the half before it is multiplied. Nothing runs across the end of the loop: the
  // compiler would reserve its registers everywhere, for each width. The other team fills that gap.
  __device__ __forceinline__ void project(const Matmul& m) {
    uint4 first[4], second[4];
    u32 tokens = acquire();
    read_half(first, 0, stage.at);
    settle();
#pragma unroll 1
    for (int left = m.steps; left > 0; --left) {
      multiply_half(first, 0, tokens);
      Cores::commit();
      read_half(second, 1, stage.at);
      multiply_half(second, 1, tokens);
      Cores::commit();
      const int finished = stage.at;
      stage.advance();
      if (left > 1) tokens = acquire();
      Cores::template wait<1>();
      read_half(first, 0, left > 1 ? stage.at : finished);  // after the last step this is not used
      Cores::template wait<0>();
      release(finished);
    }
    settle();
  }

  // A step of FP8 is summed by itself and then added, since it has its own scales and its sum keeps only 13 bits.
  // Wide tiles have registers for one side's step at a time, and the other team multiplies while this one adds.
  __device__ __forceinline__ void project_codes(const Matmul& m) {
    constexpr int SIDES = N <= 32 ? 2 : 1;
#pragma unroll 1
    for (int left = m.steps; left > 0; --left) {
      const u32 tokens = acquire();
      if (N <= BY_WARP_UP_TO) fence_for_async_proxy();
#pragma unroll
      for (int first = 0; first < 2; first += SIDES) {
        uint4 a[SIDES][4];
        float part[SIDES][N / 2];
#pragma unroll
        for (int i = 0; i < 4 * SIDES; ++i)
          a[i / 4][i % 4] = weights<uint4>(stage.at, team * ROOM, (i % 4 * 2 + first + i / 4) * TEAM + thread);
        multiply_codes<N>(part, a, tokens);
#pragma unroll
        for (int i = 0; i < SIDES * N / 2; ++i) {
          const int side = i % SIDES, at = i / SIDES;
          const float2 of_pairs = reinterpret_cast<const float2*>(shared.scales[stage.at])[at / 4 * 4 + thread % 4];
          const float of_weights = weights<float>(stage.at, team * ROOM + CODE_BYTES, first + side);
          sums[first + side][at] += part[side][at] * (of_weights * (at % 2 ? of_pairs.y : of_pairs.x));
        }
      }
      release(stage.at, true);  // no product has waited for the scales
      stage.advance();
    }
  }

  __device__ __forceinline__ void expand(const Tile& tile) {
    settle();
#pragma unroll 1
    for (int left = tile.units; left > 0; left -= tile.units_a_step()) {
      const u32 tokens = acquire();
#pragma unroll 1
      for (int nth = 0; nth < min(left, tile.units_a_step()); ++nth) {
        const int unit = team * ROOM + nth * UNIT_BYTES;
        const uint4 a[2] = {weights<uint4>(stage.at, unit, thread), weights<uint4>(stage.at, unit, TEAM + thread)};
        const int slice = tile.paired() ? 2 * nth : nth;
        const typename Cores::Operand b[2] = {{tokens, slice}, {tokens, slice + tile.paired()}};
        Cores::begin();
        Cores::multiply(sums[0], a[0], b[0]);
        Cores::multiply(sums[1], a[1], b[1]);
        Cores::commit(), Cores::template wait<0>();
      }
      release(stage.at);
      stage.advance();
    }
    settle();
  }

  // Each warp has 16 ranks. One with none multiplies the first warp's again, and stores nothing.
  __device__ __forceinline__ void shrink(const Tile& tile, const Matmul& m) {
    const int warp = 4 * team + thread / WARP, group = warp < tile.parts ? warp * GROUP_BYTES : 0;
    settle();
#pragma unroll 1
    for (int left = m.a_steps, a_stage = tile.steps_a_stage(); left > 0; left -= a_stage) {
      u32 tokens = acquire();
#pragma unroll 1
      for (int nth = 0; nth < min(left, a_stage); ++nth, tokens += 128 * N) {
        uint4 a[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) a[i] = weights<uint4>(stage.at, nth * tile.parts * GROUP_BYTES + group, i * WARP + thread % WARP);
        const typename Cores::Operand b[4] = {{tokens, 0}, {tokens, 1}, {tokens, 2}, {tokens, 3}};
        Cores::begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) Cores::multiply(sums[0], a[i], b[i]);
        Cores::commit(), Cores::template wait<0>();
      }
      release(stage.at);
      stage.advance();
    }
    settle();
  }

  __device__ __forceinline__ void store_shrunk(const Tile& tile, const Posting& posting, const Matmul& m) {
    if (4 * team + thread / WARP >= tile.parts) return;
    Element* out = m.shrunk + 16 * (tile.first + 4 * team) + thread / 4 * 2;
    for_each_pair(tile, posting, [&](bool is_real, u32 pair, int at) {
      u32* to = reinterpret_cast<u32*>(out + u64(pair) * u32(16 * m.a_groups));
      if (is_real) *to = round_pair(sums[0][at], sums[0][at + 2]);
    });
  }
};

// Each width has its own code, since the compiler keeps a `wgmma`'s sums in one run of registers of just its size.
template <int N = WIDTH_STEP>
__device__ __forceinline__ void multiply_at_width(const Arguments& args, Shared& shared, Stage& stage, int team,
                                                  const Tile& tile, const Posting& posting) {
  if (N == WIDEST || tile.count <= N) Product<N>(args, shared, stage, team).compute(tile, posting);
  else if constexpr (N < WIDEST) multiply_at_width<N + WIDTH_STEP>(args, shared, stage, team, tile, posting);
}

__device__ __forceinline__ void multiply(const Arguments& args, Shared& shared, int team) {
  Stage stage;
  for_each_tile(shared, &Posting::computed, [&](const Tile& tile, Posting& posting, int) __attribute__((always_inline)) {
    if (tile.quantizes()) {
      await_count(args.plan.progress + tile.block, tile.input_needs);
      return quantize_steps<TEAMS * TEAM>(args.matmuls[1], tile.count * tile.parts, threadIdx.x - TEAM, [&](u32 i) {
        return uint2{u32(posting.pairs[i / tile.parts].x), tile.first + i % tile.parts};
      });
    }
    if ((tile.job == SHRINK ? 4 * team : team) < tile.parts) return multiply_at_width(args, shared, stage, team, tile, posting);
    // The tile has nothing for this team, which only passes its stages on.
    const int of_the_sum = tiles_for(tile.steps(args.matmuls[tile.matmul]), tile.steps_a_stage());
    for (int left = of_the_sum + tiles_for(tile.units, tile.units_a_step()); left > 0; --left) {
      shared.full[stage.at].wait(stage.lap);
      __syncwarp();
      if (threadIdx.x % WARP == 0) shared.empty[stage.at].arrive();
      stage.advance();
    }
  });
}
