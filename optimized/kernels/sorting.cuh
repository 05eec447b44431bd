// What both sorts of (token, choice) pairs need.
#pragma once
#include "pairs.cuh"

constexpr int THREADS = 1024;

// Calls `visit(pair, local expert, slot or -1)` for this thread's share of the pairs that have an expert here.
// Four pairs go together, so that their chains of loads overlap.
template <class Visit>
__device__ void for_each_pair(const Pairs& p, int part, int parts, Visit visit) {
  constexpr int BATCH = 4;
  const unsigned stride = parts * THREADS;
  for (unsigned first = part * THREADS + threadIdx.x; first < p.count; first += BATCH * stride) {
    long long expert[BATCH], slot[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const unsigned pair = first + i * stride;
      expert[i] = pair < p.count ? __ldg(p.topk_ids + pair) : -1;
      slot[i] = pair < p.count && p.slots > 0 ? __ldg(p.token_slot + pair / p.top_k) : -1;
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) expert[i] = p.to_local(expert[i]), slot[i] = p.if_enabled(slot[i]);
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (expert[i] >= 0) visit(int(first + i * stride), int(expert[i]), int(slot[i]));
  }
}

// Starts the loads that `for_each_pair` would wait for one after another.
__device__ void prefetch(const Pairs& p) {
  auto touch = [](const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); };
  if (threadIdx.x < p.count) touch(p.topk_ids + threadIdx.x);
  if (threadIdx.x < p.count && p.slots > 0) touch(p.token_slot + threadIdx.x / p.top_k);
  if (threadIdx.x < p.slots) touch(p.slot_enabled + threadIdx.x);
  if (threadIdx.x < p.experts && p.expert_map) touch(p.expert_map + threadIdx.x);
}

__device__ int warp_inclusive_sum(int value) {
  for (int distance = 1; distance < WARP; distance *= 2) {
    int below = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % WARP >= distance) value += below;
  }
  return value;
}

// Turns each of a thread's counts into the sum of `totals` and the counts of the threads before it, and adds all
// the counts to `totals`. Every thread must call.
template <int N>
__device__ void running_sums(int (&counts)[N], int (&totals)[N]) {
  __shared__ int warp_totals[N][WARP];
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int through_me = warp_inclusive_sum(counts[i]);
    if (threadIdx.x % WARP == WARP - 1) warp_totals[i][threadIdx.x / WARP] = through_me;
    counts[i] = totals[i] + through_me - counts[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const int own_warp = warp_totals[i][threadIdx.x % WARP];
    const int through_warp = warp_inclusive_sum(own_warp);
    counts[i] += __shfl_sync(~0u, through_warp - own_warp, threadIdx.x / WARP);
    totals[i] += __shfl_sync(~0u, through_warp, WARP - 1);
  }
  __syncthreads();
}
