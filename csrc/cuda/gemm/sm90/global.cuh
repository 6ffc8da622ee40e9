// Counters in global memory, between kernels that overlap.
#pragma once
#include <cstdint>

#include "cuda/common/l2_policy.cuh"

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

}  // namespace moe
