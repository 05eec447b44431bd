// Alignment as a counting sort, one thread block for each sorted list.
//
// List 0 is the base alignment: all pairs, grouped by expert. List 1 + s holds the pairs of adapter slot s.
// When there are adapters the base list orders each expert's pairs by slot, so that a block of the matmul
// meets few adapters. Compiled by NVRTC with BINS_IN_SHARED defined.

#include "sorting.cuh"

struct Lists {
  int* sorted_ids;     // [lists, blocks * block_size]
  int* block_experts;  // [lists, blocks]
  int* padded_count;   // [lists]
  int block_size, blocks;
};

// `bins` has experts * bins_per_expert entries, in shared or global memory.
__device__ void align_list(const Pairs& p, const Lists out, int row, int only_slot, int* bins) {
  const int bins_per_expert = only_slot < 0 ? p.slots + 1 : 1;
  const int capacity = out.blocks * out.block_size;
  int* sorted_ids = out.sorted_ids + (long long)row * capacity;
  int* block_experts = out.block_experts + (long long)row * out.blocks;

  // The barriers below order this fill before the scatter that overwrites it.
  for (int i = threadIdx.x; i < capacity; i += THREADS) sorted_ids[i] = p.count;
  for (int i = threadIdx.x; i < p.experts * bins_per_expert; i += THREADS) bins[i] = 0;
  __syncthreads();

  auto for_each_bin = [&](auto visit) {
    for_each_pair(p, 0, 1, [&](int pair, int expert, int slot) {
      if (only_slot < 0) visit(pair, expert * bins_per_expert + slot + 1);
      else if (slot == only_slot) visit(pair, expert);
    });
  };
  for_each_bin([&](int, int bin) { atomicAdd(&bins[bin], 1); });
  __syncthreads();

  // One thread an expert turns its bins' counts into their first positions.
  int used[1] = {};
  for (int first = 0; first < p.experts; first += THREADS) {
    const int expert = first + threadIdx.x;
    const int own_bins = expert < p.experts ? bins_per_expert : 0;
    int pairs = 0;
    for (int i = 0; i < own_bins; ++i) pairs += bins[expert * bins_per_expert + i];
    const int blocks = (pairs + out.block_size - 1) / out.block_size;
    int first_block[1] = {blocks};
    running_sums(first_block, used);
    for (int i = 0; i < blocks; ++i) block_experts[first_block[0] + i] = expert;
    for (int i = 0, position = first_block[0] * out.block_size; i < own_bins; ++i) {
      int in_bin = bins[expert * bins_per_expert + i];
      bins[expert * bins_per_expert + i] = position;
      position += in_bin;
    }
  }
  for (int i = used[0] + threadIdx.x; i < out.blocks; i += THREADS) block_experts[i] = -1;
  if (threadIdx.x == 0) out.padded_count[row] = used[0] * out.block_size;
  __syncthreads();

  for_each_bin([&](int pair, int bin) { sorted_ids[atomicAdd(&bins[bin], 1)] = pair; });
}

// Makes lists first_list to first_list + gridDim.x - 1. `scratch` is [experts * (2 L + 1)], or null.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    align(Pairs p, Lists base, Lists lora, int first_list, int* scratch) {
  prefetch(p);
  const int slot = first_list + blockIdx.x - 1;
#if BINS_IN_SHARED
  extern __shared__ int bins[];
#else
  int* bins = scratch + (slot < 0 ? 0 : p.experts * (p.slots + 1 + slot));
#endif
  align_list(p, slot < 0 ? base : lora, max(slot, 0), slot, bins);
}
