// Hopper's instructions, one function each. Shared memory is addressed by its 32-bit offsets.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

__device__ u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// On two numbers of 16 bits each, with subnormals.
#if FLOAT16
#define PAIRS "f16x2"
#else
#define PAIRS "bf16x2"
#endif
__device__ u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  asm("mul.rn." PAIRS " %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}
__device__ u32 subtract_pairs(u32 a, u32 b) {
  u32 difference;
  asm("sub.rn." PAIRS " %0, %1, %2;" : "=r"(difference) : "r"(a), "r"(b));
  return difference;
}
__device__ u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
  u32 sum;
  asm("fma.rn." PAIRS " %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
  return sum;
}
// The larger magnitude of each two, with either sign. A NaN loses.
__device__ u32 larger_sizes(u32 a, u32 b) {
  u32 larger;
  asm("max.xorsign.abs." PAIRS " %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  return larger;
}

// `bits & mask | more`. Of two constants the compiler would make two instructions.
__device__ u32 mask_and_set(u32 bits, u32 mask, u32 more) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(bits), "r"(mask), "r"(more));
  return result;
}

// A kernel that was launched early runs beside the one before it, once all that one's thread blocks allow it.
__device__ void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
__device__ void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct Barrier {
  u64 state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `copy_4`s and `copy_16`s have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN; }" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

__device__ u64 cache_policy(bool read_once) {
  u64 policy;
  if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ void copy_bulk(u32 to, const void* from, int bytes, Barrier& landed, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(
          to),
      "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(policy)
      : "memory");
}

__device__ void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

__device__ void copy_4(u32 to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}
// Sixteen bytes from `from`, or zeros.
__device__ void copy_16(u32 to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted ? 16 : 0) : "memory");
}
__device__ void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A counter in global memory, by which one thread block tells others that its results can be read.
__device__ void count_up(int* counter, int by) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(by) : "memory");
}
__device__ void await_count(const int* counter, int wanted) {
  for (int seen = 0; seen < wanted;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

// Orders ordinary accesses to shared memory before `wgmma`'s and the copy engine's, which take another path.
__device__ void fence_for_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
