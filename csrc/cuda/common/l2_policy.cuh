// Eviction priorities in L2, from sm_80.
#pragma once
#include <cstdint>

namespace moe {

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
