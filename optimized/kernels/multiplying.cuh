// The warps that multiply. They compute W·vᵀ: weights are the left operand, which comes from registers, and tokens
// the right one, whose width is any multiple of 8. So a block costs what its pairs cost, and not what padding would.
#pragma once
#include "decoding.cuh"
#include "numbers.cuh"
#include "pipeline.cuh"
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
    if (tile.is_shrink) {
      shrink(tile, m);
      if (input_weights) weigh(tile, posting, input_weights);
      return store_shrunk(tile, posting, m);
    }
    float4 affine[2];  // loaded now, to have landed by the end of the sum
    if (m.affine) {
      const float4* own = m.affine + ((u64(tile.expert) * m.strips + tile.first + team) * WARP + thread / 4) * 2;
      affine[0] = __ldg(own), affine[1] = __ldg(own + 1);
    }
    project(m);
    if (input_weights) weigh(tile, posting, input_weights);
    if (m.affine) scale_and_bias(affine);
    expand(tile);
    store(tile, posting, m);
  }

 private:
  // Waits for the next step's operands, and gives where its tokens are.
  __device__ u32 acquire() {
    shared.full[stage.at].wait(stage.lap);
    Cores::see_copies();
    return shared_address(shared.tokens[stage.at]);
  }
  __device__ void release(int at) {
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
  // Calls `visit(whether there is one, pair, place of its upper row's sum)`. The lower row's is two further.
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
    decode_half(a, shared.weights[at] + team * ROOM, half, thread);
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
    for (int left = m.steps; left > 0; --left) {
      const u32 tokens = acquire();
      uint4 a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = weights<uint4>(stage.at, group, i * WARP + thread % WARP);
      const typename Cores::Operand b[4] = {{tokens, 0}, {tokens, 1}, {tokens, 2}, {tokens, 3}};
      Cores::begin();
#pragma unroll
      for (int i = 0; i < 4; ++i) Cores::multiply(sums[0], a[i], b[i]);
      Cores::commit(), Cores::template wait<0>();
      release(stage.at);
      stage.advance();
    }
    settle();
  }

  __device__ __forceinline__ void weigh(const Tile& tile, const Posting& posting, const float* input_weights) {
    for_each_pair(tile, posting, [&](bool is_real, u32 pair, int at) {
      const float weight = is_real ? input_weights[pair] : 0;
      sums[0][at] *= weight, sums[0][at + 2] *= weight, sums[1][at] *= weight, sums[1][at + 2] *= weight;
    });
  }

  __device__ __forceinline__ void scale_and_bias(const float4 (&affine)[2]) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float4& of = affine[i % 2];
      float& sum = sums[i % 2][i / 2];
      sum = i / 2 & 2 ? sum * of.z + of.w : sum * of.x + of.y;
    }
  }

  // Rows were ordered at packing so that a thread's lie side by side in the output, and a warp's fill whole sectors.
  __device__ __forceinline__ void store_shrunk(const Tile& tile, const Posting& posting, const Matmul& m) {
    if (4 * team + thread / WARP >= tile.parts) return;
    Element* out = m.shrunk + 16 * (tile.first + 4 * team) + thread / 4 * 2;
    for_each_pair(tile, posting, [&](bool is_real, u32 pair, int at) {
      u32* to = reinterpret_cast<u32*>(out + u64(pair) * u32(16 * m.a_groups));
      if (is_real) *to = round_pair(sums[0][at], sums[0][at + 2]);
    });
  }

  __device__ __forceinline__ void store(const Tile& tile, const Posting& posting, const Matmul& m) {
    const int output = ((tile.first + team) * WARP + thread / 4) * (tile.paired() ? 2 : 4);
    if (output >= m.outputs) return;
    Element* out = m.out + output;
    const u32 outputs = m.outputs;
    auto each = [&](auto values) {
      for_each_pair(tile, posting, [&](bool is_real, u32 pair, int at) {
        const auto rounded = values(at);
        auto* to = reinterpret_cast<decltype(values(0))*>(out + u64(pair) * outputs);
        if (is_real) *to = rounded;
      });
    };
    auto activate = [&](float gate, float up) { return ACTIVATION(gate, up, args.alpha, args.limit); };
    auto four = [&](int at, auto f) {
      return uint2{round_pair(f(sums[0][at]), f(sums[0][at + 2])), round_pair(f(sums[1][at]), f(sums[1][at + 2]))};
    };
    if (tile.matmul == 1) each([&](int at) { return four(at, [](float sum) { return sum; }); });
    else if (!GATED) each([&](int at) { return four(at, [&](float sum) { return activate(sum, 1); }); });
    else each([&](int at) { return round_pair(activate(sums[0][at], sums[1][at]), activate(sums[0][at + 2], sums[1][at + 2])); });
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
    if ((tile.is_shrink ? 4 * team : team) < tile.parts) return multiply_at_width(args, shared, stage, team, tile, posting);
    // The tile has nothing for this team, which only passes its steps on.
    for (int left = args.matmuls[tile.matmul].steps + tiles_for(tile.units, tile.units_a_step()); left > 0; --left) {
      shared.full[stage.at].wait(stage.lap);
      __syncwarp();
      if (threadIdx.x % WARP == 0) shared.empty[stage.at].arrive();
      stage.advance();
    }
  });
}
