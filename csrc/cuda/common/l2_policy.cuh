// Accesses with an eviction priority in L2. Before sm_80 there is none.
#pragma once
#include "core/gemm.h"
#include "cuda/common/shared_memory.cuh"

namespace moe {

__device__ inline void copy_vector(uint32_t to, const void* from, bool is_inside, Eviction eviction) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(is_inside ? 16 : 0), "l"(uint64_t(eviction))
               : "memory");
#else
  copy_vector(to, from, is_inside);
#endif
}

__device__ inline void store_pair(uint2* to, uint2 value, Eviction eviction) {
  asm volatile("st.global.L2::cache_hint.v2.b32 [%0], {%1, %2}, %3;" ::"l"(to), "r"(value.x), "r"(value.y),
               "l"(uint64_t(eviction)));
}

}  // namespace moe
