// Global memory: counters between kernels that overlap, and rows that L2 should keep.
#pragma once
#include <cstdint>

namespace moe {

// Whoever has seen a count also sees what was written before it, and so does its TMA.
__device__ inline void count_and_release(int* counter) {
  asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline void wait_for_count(const int* counter, int count) {
  for (int seen = 0; seen != count;)
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// For accesses to rows that may be read again. Unless L2 keeps those, the weights that stream through push them out.
struct L2Policy {
  uint64_t policy;

  __device__ explicit L2Policy(bool is_kept) {
    if (is_kept) asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  __device__ void copy_vector(uint32_t to, const void* from, bool is_inside) const {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(is_inside ? 16 : 0), "l"(policy)
                 : "memory");
  }
  __device__ void store(uint2* to, uint2 value) const {
    asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(value.x), "r"(value.y),
                 "l"(policy));
  }
};

}  // namespace moe
