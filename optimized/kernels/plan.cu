// Sorts the pairs by expert and slot, and cuts each expert's into blocks of near equal size, with no padding.
//
// A counting sort by one cluster. Each thread block counts its share of the pairs, and reads the others' counts
// from their shared memory to learn where its own go.

#include "plan.cuh"
#include "sorting.cuh"

__device__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

__device__ const int* in_block(const int* shared, int part) {
  const int* mapped;
  asm("mapa.u64 %0, %1, %2;" : "=l"(mapped) : "l"(shared), "r"(part));
  return mapped;
}

// An expert's pairs in blocks of at most `widest`. All but the last are multiples of `step`.
struct Cut {
  const int* sizes;  // of its bins: base tokens, then each slot
  int slots, pairs, blocks, step;

  __device__ Cut(const int* sizes, int slots, int widest, int step) : sizes(sizes), slots(slots), step(step) {
    pairs = 0;
#pragma unroll 1
    for (int bin = 0; bin <= slots; ++bin) pairs += sizes[bin];
    blocks = (pairs + widest - 1) / widest;
  }

  // Calls `block(index, first, count, slots)`, and before it `segment(slot, first, count)` for each of its own.
  template <class Block, class Segment>
  __device__ void walk(Block block, Segment segment) const {
    const int steps = (pairs + step - 1) / step;
#pragma unroll 1
    for (int i = 0, first = 0, bin = 0, bin_end = blocks ? sizes[0] : 0; i < blocks; ++i) {
      const int end = min(pairs, first + (steps / blocks + (i < steps % blocks)) * step);
      unsigned present = 0;
#pragma unroll 1
      for (int at = first; at < end;) {
        while (bin_end <= at) bin_end += sizes[++bin];
        const int count = min(end, bin_end) - at;
        if (bin > 0) present |= 1u << (bin - 1), segment(bin - 1, at, count);
        at += count;
      }
      block(i, first, end - first, present);
      first = end;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) plan(Pairs p, Plan out, int experts, int widest, int step) {
  asm volatile("griddepcontrol.launch_dependents;");
  prefetch(p);
  const int part = blockIdx.x, parts = gridDim.x, bins_per_expert = p.slots + 1, bins = experts * bins_per_expert;
  extern __shared__ int counts[];  // this block's; then all blocks'; then where this block's next pair goes
  int *sizes = counts + bins, *cursors = sizes + bins;

#pragma unroll 1
  for (int bin = threadIdx.x; bin < bins; bin += THREADS) counts[bin] = 0;
  __syncthreads();
  for_each_pair(p, part, parts, [&](int, int expert, int slot) {
    if (expert < experts) atomicAdd(&counts[expert * bins_per_expert + slot + 1], 1);
  });
  if (parts > 1) cluster_arrive(), cluster_wait();
  __syncthreads();
#pragma unroll 1
  for (int bin = threadIdx.x; bin < bins; bin += THREADS) {
    int before = 0, size = 0;
    for (int other = 0; other < parts; ++other) {
      const int count = parts > 1 ? in_block(counts, other)[bin] : counts[bin];
      size += count, before += other < part ? count : 0;
    }
    sizes[bin] = size, cursors[bin] = before;
  }
  if (parts > 1) cluster_arrive();
  __syncthreads();

  enum { PAIRS, BLOCKS, SEGMENTS };
  int totals[3] = {};
  for (int expert = threadIdx.x; expert - int(threadIdx.x) < experts; expert += THREADS) {
    const int own = expert * bins_per_expert, slots = expert < experts ? p.slots : -1;
    const Cut cut(sizes + own, slots, widest, step);
    int at[3] = {cut.pairs, cut.blocks, 0};
    cut.walk([](int, int, int, unsigned) {}, [&](int, int, int) { ++at[SEGMENTS]; });
    running_sums(at, totals);
#pragma unroll 1
    for (int bin = 0, position = at[PAIRS]; bin <= slots; position += sizes[own + bin++]) cursors[own + bin] += position;
    if (expert % parts != part) continue;
    cut.walk(
        [&](int i, int first, int count, unsigned present) {
          const int block = at[BLOCKS] + i;
          out.blocks[block] = {at[PAIRS] + first, count, expert, block, present, -1};
          out.progress[block] = 0;
#pragma unroll 1
          for (int back = __popc(present); back > 0; --back) {
            Run& segment = out.segments[at[SEGMENTS] - back];
            segment.block = block, segment.slots = present;
          }
        },
        [&](int slot, int first, int count) {
          out.segments[at[SEGMENTS]++] = {at[PAIRS] + first, count, expert, 0, 0, slot};
        });
  }
  if (part == 0 && threadIdx.x == 0) *out.totals = {totals[BLOCKS], totals[SEGMENTS], 0};
  __syncthreads();

  for_each_pair(p, part, parts, [&](int pair, int expert, int slot) {
    if (expert < experts) out.sorted[atomicAdd(&cursors[expert * bins_per_expert + slot + 1], 1)] = {pair, slot};
  });
  if (parts > 1) cluster_wait();  // a block's shared memory must outlive the others' reads
}
