// Hopper's barriers and asynchronous copies.
#pragma once
#include <cuda.h>

#include "../shared.cuh"

namespace moe {

// True in one lane of a warp whose lanes all get here. Unlike a test of the lane, this keeps TMA's operands uniform.
__device__ inline bool is_elected() {
  uint32_t result;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(result));
  return result;
}

// A barrier in shared memory. Its phases alternate in parity from 0, and it starts as if an odd one had ended.
struct Barrier {
  uint64_t state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory"); }
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  __device__ void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address_of(this)) : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile(
        "{.reg .pred ended; again: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra again;}" ::"r"(
            address_of(this)),
        "r"(parity)
        : "memory");
  }
};

// wgmma reads shared memory through another proxy than the one that cp.async writes it through.
__device__ inline void fence_for_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void copy_float(const float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(to)), "l"(from) : "memory");
}

template <int kRank>
__device__ inline void copy_box(const char* to, const CUtensorMap& map, Barrier& done, const int (&at)[kRank]) {
#define MOE_COPY_BOX(RANK, COORDINATES, ...)                                                  \
  asm volatile("cp.async.bulk.tensor." RANK                                                   \
               ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, " COORDINATES \
               "], [%2];" ::"r"(address_of(to)),                                              \
               "l"(&map), "r"(address_of(&done)), "r"(at[0]), __VA_ARGS__                     \
               : "memory")
  if constexpr (kRank == 2) MOE_COPY_BOX("2d", "{%3, %4}", "r"(at[1]));
  else if constexpr (kRank == 3) MOE_COPY_BOX("3d", "{%3, %4, %5}", "r"(at[1]), "r"(at[2]));
  else MOE_COPY_BOX("5d", "{%3, %4, %5, %6, %7}", "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]));
#undef MOE_COPY_BOX
}

}  // namespace moe
