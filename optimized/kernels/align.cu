// Alignment as a counting sort, one thread block for each sorted list.
//
// List 0 is the base alignment: all pairs, grouped by expert. List 1 + s holds the pairs of adapter slot s.
// When there are adapters the base list orders each expert's pairs by slot, so that a block of the matmul
// meets few adapters. Compiled by NVRTC with ID, SLOT and MAP (the index types) and BINS_IN_SHARED defined.

constexpr int THREADS = 1024;
constexpr int WARP = 32;

struct Pairs {
  const ID* topk_ids;        // [T, k]
  const SLOT* token_slot;    // [T], or null
  const bool* slot_enabled;  // [L]
  const MAP* expert_map;     // [E], or null
  int count, top_k, experts, slots;
};

struct Lists {
  int* sorted_ids;     // [lists, blocks * block_size]
  int* block_experts;  // [lists, blocks]
  int* padded_count;   // [lists]
  int block_size, blocks;
};

// The bin of a pair, or -1 if this list leaves it out. An index outside its table means "none".
__device__ int bin_of(const Pairs& p, int pair, int only_slot, int bins_per_expert) {
  long long expert = p.topk_ids[pair];
  long long slot = p.slots > 0 ? p.token_slot[pair / p.top_k] : -1;
  if (expert < 0 || expert >= p.experts) return -1;
  if (p.expert_map) expert = p.expert_map[expert];
  if (expert < 0 || expert >= p.experts) return -1;
  if (slot < 0 || slot >= p.slots || !p.slot_enabled[slot]) slot = -1;
  if (only_slot >= 0) return slot == only_slot ? expert : -1;
  return expert * bins_per_expert + slot + 1;
}

__device__ int warp_inclusive_sum(int value) {
  for (int distance = 1; distance < WARP; distance *= 2) {
    int below = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % WARP >= distance) value += below;
  }
  return value;
}

// The sum of `value` over the threads before this one; `total` gets the sum over all. Every thread must call.
__device__ int exclusive_sum(int value, int& total) {
  __shared__ int warp_totals[WARP];
  int through_me = warp_inclusive_sum(value);
  if (threadIdx.x % WARP == WARP - 1) warp_totals[threadIdx.x / WARP] = through_me;
  __syncthreads();
  int own_warp = warp_totals[threadIdx.x % WARP];
  int through_warp = warp_inclusive_sum(own_warp);
  total = __shfl_sync(~0u, through_warp, WARP - 1);
  int before_warp = __shfl_sync(~0u, through_warp - own_warp, threadIdx.x / WARP);
  __syncthreads();
  return before_warp + through_me - value;
}

// `bins` has experts * bins_per_expert entries, in shared or global memory.
__device__ void align_list(const Pairs& p, const Lists& out, int row, int only_slot, int* bins) {
  const int bins_per_expert = only_slot < 0 ? p.slots + 1 : 1;
  const int capacity = out.blocks * out.block_size;
  int* sorted_ids = out.sorted_ids + (long long)row * capacity;
  int* block_experts = out.block_experts + (long long)row * out.blocks;

  // The barriers below order this fill before the scatter that overwrites it.
  for (int i = threadIdx.x; i < capacity; i += THREADS) sorted_ids[i] = p.count;
  for (int i = threadIdx.x; i < p.experts * bins_per_expert; i += THREADS) bins[i] = 0;
  __syncthreads();

  // Four pairs a turn, so that their chains of dependent loads overlap.
  constexpr int BATCH = 4;
  auto for_each_pair = [&](auto visit) {
    for (int first = threadIdx.x; first < p.count; first += BATCH * THREADS) {
      int bin[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        int pair = first + i * THREADS;
        bin[i] = pair < p.count ? bin_of(p, pair, only_slot, bins_per_expert) : -1;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (bin[i] >= 0) visit(first + i * THREADS, bin[i]);
    }
  };
  for_each_pair([&](int, int bin) { atomicAdd(&bins[bin], 1); });
  __syncthreads();

  // One thread an expert turns its bins' counts into their first positions.
  int blocks_used = 0;
  for (int first = 0; first < p.experts; first += THREADS) {
    const int expert = first + threadIdx.x;
    const int own_bins = expert < p.experts ? bins_per_expert : 0;
    int pairs = 0;
    for (int i = 0; i < own_bins; ++i) pairs += bins[expert * bins_per_expert + i];
    const int blocks = (pairs + out.block_size - 1) / out.block_size;
    int total;
    const int first_block = blocks_used + exclusive_sum(blocks, total);
    blocks_used += total;
    for (int i = 0; i < blocks; ++i) block_experts[first_block + i] = expert;
    for (int i = 0, position = first_block * out.block_size; i < own_bins; ++i) {
      int in_bin = bins[expert * bins_per_expert + i];
      bins[expert * bins_per_expert + i] = position;
      position += in_bin;
    }
  }
  for (int i = blocks_used + threadIdx.x; i < out.blocks; i += THREADS) block_experts[i] = -1;
  if (threadIdx.x == 0) out.padded_count[row] = blocks_used * out.block_size;
  __syncthreads();

  for_each_pair([&](int pair, int bin) { sorted_ids[atomicAdd(&bins[bin], 1)] = pair; });
}

// Makes lists first_list to first_list + gridDim.x - 1. `scratch` is [experts * (2 L + 1)], or null.
extern "C" __global__ void __launch_bounds__(THREADS)
    align(Pairs p, Lists base, Lists lora, int first_list, int* scratch) {
  const int slot = first_list + blockIdx.x - 1;
#if BINS_IN_SHARED
  extern __shared__ int bins[];
#else
  int* bins = scratch + (slot < 0 ? 0 : p.experts * (p.slots + 1 + slot));
#endif
  align_list(p, slot < 0 ? base : lora, max(slot, 0), slot, bins);
}
