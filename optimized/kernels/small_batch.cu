// The experts for a few tokens, where experts.cu would leave most of the card idle and wait on each step's latency.
//
// There is no plan: a thread block looks up its own pairs. Several warps share the inputs of 32 rows, and read their
// weights straight into registers. So sums have another order than in experts.cu, and other bits.
// Each launch starts beside the one before it, and finds its pairs and asks for their adapters before it waits.

#include "decoding.cuh"
#include "mma.cuh"
#include "pairs.cuh"
#include "quantizing.cuh"
#include "results.cuh"

constexpr int THREADS = 256;  // also the most pairs in a batch
constexpr int WARPS = THREADS / WARP;
constexpr int COLUMNS = 8;  // pairs that are multiplied at once

struct Arguments : Layer {
  Pairs pairs;
};

struct Launch {
  int matmul;
  int split;  // how many warps share the inputs of 32 rows: 2, 4 or 8
};

// A thread's share of the right operand for one step of a row: four slices of two words. Zeros where there is none.
template <class Word>
__device__ __forceinline__ void load_step(Word (&words)[8], const Element* row, int step, int inputs) {
  constexpr int VALUES = sizeof(Word) / sizeof(Element);
  const int first = 32 * VALUES * step + VALUES * (threadIdx.x % 4);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = first + 4 * VALUES * i;
    words[i] = row && column < inputs ? *reinterpret_cast<const Word*>(row + column) : Word{};
  }
}

// Adds up the sums of each `split` neighbouring warps, in order, into the first of them.
template <int N>
__device__ __forceinline__ void add_slices(float* sums, int split) {
  __shared__ float parts[N][THREADS];
#pragma unroll
  for (int i = 0; i < N; ++i) parts[i][threadIdx.x] = sums[i];
  __syncthreads();
  if (threadIdx.x / WARP % split) return;
#pragma unroll 1
  for (int other = 1; other < split; ++other)
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += parts[i][threadIdx.x + other * WARP];
}

// The next kernel waits for this one alone, so this one does not end before the last has.
__device__ void leave_early() {
  if (blockIdx.x == 0) await_previous_kernel();
}

// A thread block has 16 ranks of one pair. The next kernel starts only once their common input is complete, so that
// it can multiply beside this one, and need not wait until it expands.
extern "C" __global__ void __launch_bounds__(THREADS, 4) shrink(const __grid_constant__ Arguments args, Launch launch) {
  if (launch.matmul == 0) allow_next_kernel();
  const Matmul& m = args.matmuls[launch.matmul];
  const int pair = blockIdx.x / m.a_groups, group = blockIdx.x % m.a_groups, lane = threadIdx.x % WARP;
  const int expert = args.pairs.expert_of(pair), slot = args.pairs.slot_of(pair);
  const bool is_spare = args.has_one_a() && group >= args.rank_groups;
  if (expert < 0 || expert >= args.experts || slot < 0 || is_spare) return leave_early();
  const char* lora_a = m.lora_a + ((u64(slot) * args.experts + expert) * m.a_steps * m.a_groups + group) * GROUP_BYTES;
  const u64 step_bytes = m.a_groups * GROUP_BYTES;
  if (threadIdx.x < m.a_steps) prefetch_bulk(lora_a + threadIdx.x * step_bytes, GROUP_BYTES);
  await_previous_kernel();
  allow_next_kernel();

  const Element* row = lane < 4 ? m.in + u64(pair / m.pairs_per_row) * m.inputs : nullptr;
  float sums[4] = {};
#pragma unroll 2
  for (int step = threadIdx.x / WARP; step < m.a_steps; step += WARPS) {
    u32 b[8];
    load_step(b, row, step, m.inputs);
#pragma unroll
    for (int i = 0; i < 4; ++i) mma(sums, read<uint4>(lora_a + step * step_bytes, 0, i * WARP + lane), b[2 * i], b[2 * i + 1]);
  }
  add_slices<4>(sums, WARPS);
  if (threadIdx.x >= WARP || lane % 4) return;
  const float weight = WEIGHT_ON_INPUT && launch.matmul == 0 ? args.input_weights[pair] : 1;
  u32* out = reinterpret_cast<u32*>(m.shrunk + (u64(pair) * m.a_groups + group) * 16);
  out[lane / 4] = round_pair(weight * sums[0], weight * sums[2]);
}

__device__ __forceinline__ void multiply_step(float (&sums)[2][4], const Matmul& m, const char* strip, const Element* row,
                                              int step, int thread) {
  const char* weights = strip + u64(step) * STRIP_BYTES;
  uint4 a[2][4];
  const Half stored[2] = {load_half(weights, 0, thread), load_half(weights, 1, thread)};
  decode_half(a[0], stored[0]), decode_half(a[1], stored[1]);
  u32 b[8];
#if WEIGHTS == FP8
  uint2 values[8];
  load_step(values, row, step, m.inputs);
  const float scale = quantize<4>(b, values, m.rounds_scales_up);
  float parts[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) mma_fp8(parts[i % 2], a[i / 4][i % 4], b[i / 2 * 2], b[i / 2 * 2 + 1]);
  // A quad holds one pair's inputs, and each of its threads the sums of two other pairs.
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float of_pair = __shfl_sync(~0u, scale, 4 * (thread % 4 * 2 + i % 2));
    sums[i / 4][i % 4] += parts[i / 4][i % 4] * (__uint_as_float(stored[i / 4].scales.x) * of_pair);
  }
#else
  load_step(b, row, step, m.inputs);
#pragma unroll
  for (int i = 0; i < 8; ++i) mma(sums[i % 2], a[i / 4][i % 4], b[i / 2 * 2], b[i / 2 * 2 + 1]);
#endif
}

// Each warp of a split takes some units of 16 ranks, by a rule that does not depend on the other pairs.
// `own` is the pair and slot whose inputs this thread holds. In a slot's units, the other slots' pairs are zeros.
__device__ __forceinline__ void expand(float (&sums)[2][4], const Arguments& args, Launch launch, const char* lora_b,
                                       int2 own, int up_offset, int thread) {
  const Matmul& m = args.matmuls[launch.matmul];
  const u64 slot_bytes = u64(args.experts) * m.strips * args.rank_groups * UNIT_BYTES;
  const u32* shrunk = reinterpret_cast<const u32*>(m.shrunk + u64(own.x) * 16 * m.a_groups) + thread % 4;
#pragma unroll 1
  for (u32 slots = __reduce_or_sync(~0u, own.y < 0 ? 0 : 1u << own.y); slots; slots &= slots - 1) {
    const int slot = __ffs(slots) - 1;
#pragma unroll 1
    for (int group = (threadIdx.x / WARP + slot) & (launch.split - 1); group < args.rank_groups; group += launch.split) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const u32* b = shrunk + 8 * group + side * up_offset / 2;
        const uint4 a = read<uint4>(lora_b + slot * slot_bytes, group * UNIT_BYTES, side * TEAM + thread);
        mma(sums[side], a, own.y == slot ? b[0] : 0, own.y == slot ? b[4] : 0);
      }
    }
  }
}

// Each pair has thread blocks for all the rows. Those of an expert's first pair take all its pairs, and the others leave.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    project(const __grid_constant__ Arguments args, Launch launch) {
  allow_next_kernel();
  const Matmul& m = args.matmuls[launch.matmul];
  const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  const int a_strip = launch.split / 2, a_pair = m.strips * a_strip;  // thread blocks
  const int leader = blockIdx.x / a_pair, strip = blockIdx.x % a_pair / a_strip, part = blockIdx.x % a_strip;
  const int slice = warp & (launch.split - 1), thread = (part * WARPS + warp) / launch.split * WARP + lane;

  __shared__ int count;
  __shared__ int2 members[THREADS];  // each pair and its slot, in any order
  if (threadIdx.x == 0) count = 0;
  const int expert = args.pairs.expert_of(leader), candidate = min(threadIdx.x, args.pairs.count - 1);
  const bool is_member = args.pairs.expert_of(candidate) == expert && candidate == threadIdx.x;
  const int slot = args.pairs.slot_of(candidate);
  if (__syncthreads_or(is_member && candidate < leader) || expert < 0 || expert >= args.experts) return leave_early();

  const char* weights = m.strip(expert, strip);
  // Down asks for each warp's first step while it waits. More would only slow gate and up.
  if (const int step = threadIdx.x * a_strip + part; launch.matmul == 1 && step < min(m.steps, launch.split))
    prefetch_bulk(weights + u64(step) * STRIP_BYTES, STRIP_BYTES);
  auto lora_b = [&](int slot) {
    return m.lora_b + ((u64(slot) * args.experts + expert) * m.strips + strip) * args.rank_groups * UNIT_BYTES;
  };
  if (is_member) members[atomicAdd(&count, 1)] = {candidate, slot};
  if (is_member && slot >= 0 && part == 0) prefetch_bulk(lora_b(slot), args.rank_groups * UNIT_BYTES);
  if (m.affine && threadIdx.x == 0) prefetch_bulk(m.affine + (u64(expert) * m.strips + strip) * TEAM / 2, 8 * TEAM);
  const int up_offset = launch.matmul == 1 || args.has_one_a() ? 0 : 16 * args.rank_groups;
  __syncthreads();
  if (launch.matmul == 1 && args.pairs.slots == 0) await_previous_kernel();  // else its shrink has

#pragma unroll 1
  for (int first = 0; first < count; first += COLUMNS) {
    if (first) __syncthreads();  // the last columns' slices have been added
    const bool has_pair = first + lane / 4 < count;
    const int2 own = has_pair ? members[first + lane / 4] : int2{0, -1};
    const Element* row = has_pair ? m.in + u64(own.x / m.pairs_per_row) * m.inputs : nullptr;
    auto pairs = [&](auto visit) {
#pragma unroll
      for (int at = 0; at < 2; ++at) {
        const int column = first + lane % 4 * 2 + at;
        visit(column < count, u32(members[column].x), at);
      }
    };

    float sums[2][4] = {};
#pragma unroll 1
    for (int step = slice; step < m.steps; step += launch.split) multiply_step(sums, m, weights, row, step, thread);
    if (WEIGHT_ON_INPUT && launch.matmul == 0) weigh(sums, args.input_weights, pairs);
    if (m.affine) {
      float4 affine[2];
      m.load_affine(affine, expert, strip, thread);
      if (slice) affine[0].y = affine[0].w = affine[1].y = affine[1].w = 0;  // the bias is added once
      scale_and_bias(sums, affine);
    }
    await_previous_kernel();
    expand(sums, args, launch, lora_b(0), own, up_offset, thread);
    add_slices<8>(sums[0], launch.split);
    if (slice == 0) store(sums, args, launch.matmul, strip, thread, pairs);
  }
}
