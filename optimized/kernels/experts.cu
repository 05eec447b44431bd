// Both matmuls of the layer, with their adapters, in one launch of persistent thread blocks.
//
// Thread blocks take tiles from one queue and wait for each other through counters, so memory is never idle between
// the stages: down's weights stream in while the last of gate and up is being multiplied.
// The macros in capitals that no header defines are the fields of a Variant and a Shape in hopper/compiling.py.

#include "loading.cuh"
#include "multiplying.cuh"

// What each thread starts with. The warps that load then give some to those that multiply.
constexpr int REGISTERS = 65536 / ((TEAMS + 1) * TEAM * BLOCKS_PER_SM) / 8 * 8;
constexpr u32 HEAD_START = 2000;  // cycles, of an SM's first thread block over its second: longer than drawing a ticket

extern "C" __global__ void __launch_bounds__((TEAMS + 1) * TEAM, BLOCKS_PER_SM)
    experts(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(1 + GATHERERS);
    shared.empty[threadIdx.x].init(4 * TEAMS);
  }
  if (threadIdx.x < 2) {
    Posting& posting = shared.postings[threadIdx.x];
    posting.posted.init(1), posting.computed.init(4 * TEAMS), posting.released.init(1 + GATHERERS / WARP);
  }
  fence_for_async_proxy();
  __syncthreads();
  await_previous_kernel();  // all above ran beside the plan

  const int warp = __shfl_sync(~0u, threadIdx.x / WARP, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS * (TEAMS + 1) - TEAM_REGISTERS * TEAMS));
    if (warp == 0) {
      // So that a few tiles go to as many SMs, and not in twos to those that are nearest to the queue.
      if (BLOCKS_PER_SM > 1 && blockIdx.x >= gridDim.x / BLOCKS_PER_SM)
        for (const u32 began = clock(); u32(clock()) - began < HEAD_START;) {}
      stream_weights(args, shared);
      allow_next_kernel();
    } else if (warp == 1) {
      announce_progress(args, shared);
    } else {
      gather_tokens(args, shared, threadIdx.x - 2 * WARP);
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TEAM_REGISTERS));
    multiply(args, shared, warp / 4 - 1);
  }
}

#if WEIGHTS == FP8
// Quantizes x, beside the plan. The experts wait for this kernel alone, so it does not end before the plan has.
extern "C" __global__ void __launch_bounds__(TEAM) quantize_tokens(const __grid_constant__ Matmul m, int tokens, int a_block) {
  allow_next_kernel();
  const u32 first = blockIdx.x * a_block;
  quantize_steps<TEAM>(m, min(a_block, tokens - first) * m.steps, threadIdx.x, [&](u32 i) {
    return uint2{first + i / m.steps, i % m.steps};
  });
  if (blockIdx.x == 0) await_previous_kernel();
}
#endif
