// PTX of Hopper: mbarriers, clusters, TMA and register reallocation.
#pragma once
#include <cuda.h>

#include "cuda/common/l2_policy.cuh"
#include "cuda/common/shared_memory.cuh"

namespace moe {

constexpr int kMaxSharedBytes = 227 << 10;  // of a block

// True in one lane of a warp whose lanes all get here. Unlike a test of the lane, this keeps TMA's operands uniform.
__device__ inline bool elect_one() {
  uint32_t result;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(result));
  return result;
}

// The same address in the shared memory of another block of the cluster.
__device__ inline uint32_t remote_address(int rank, const void* shared) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(address_of(shared)), "r"(rank));
  return result;
}

// An mbarrier in shared memory. Its phases alternate in parity from 0, and it starts as if an odd one had ended.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address_of(this)) : "memory"); }
  __device__ void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_address(rank, this)) : "memory");
  }
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  __device__ void arrive_expect_tx_remote(int rank, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(remote_address(rank, this)),
                 "r"(bytes)
                 : "memory");
  }
  __device__ void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address_of(this)), "r"(bytes) : "memory");
  }
  __device__ void arrive_after_cp_async() {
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
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Writes to another block of the cluster, whose barrier expects the bytes.
__device__ inline void store_remote(int rank, int& to, int value, Barrier& done) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(remote_address(rank, &to)),
      "r"(value), "r"(remote_address(rank, &done))
      : "memory");
}

// With `multicast`, the box also lands at the same address in the other block of a cluster of two.
template <int kRank>
__device__ inline void tma_load(const char* to, const CUtensorMap& map, Barrier& done, const int (&corner)[kRank],
                                bool multicast = false, Eviction eviction = Eviction::kUnchanged) {
#define MOE_COPY(RANK, FORM, REST, MASK, ...)                                                             \
  asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes" FORM \
               ".L2::cache_hint [%0], [%1, {%4, %5" REST "}], [%2]" MASK ", %3;" ::"r"(address_of(to)),   \
               "l"(&map), "r"(address_of(&done)), "l"(uint64_t(eviction)), "r"(corner[0]),                \
               "r"(corner[1]), ##__VA_ARGS__                                                              \
               : "memory")
#define MOE_COPY_BOX(RANK, REST, ...)                                       \
  if constexpr (kRank == RANK) {                                            \
    if (!multicast) MOE_COPY(RANK, "", REST, "", ##__VA_ARGS__);            \
    else MOE_COPY(RANK, ".multicast::cluster", REST, ", 3", ##__VA_ARGS__); \
  }
  MOE_COPY_BOX(2, "")
  MOE_COPY_BOX(3, ", %6", "r"(corner[2]))
  MOE_COPY_BOX(4, ", %6, %7", "r"(corner[2]), "r"(corner[3]))
  MOE_COPY_BOX(5, ", %6, %7, %8", "r"(corner[2]), "r"(corner[3]), "r"(corner[4]))
#undef MOE_COPY_BOX
#undef MOE_COPY
}

// What lies past the tensor is left out. L2 evicts the rest first.
__device__ inline void tma_store(const CUtensorMap& map, const int (&corner)[3], const char* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(address_of(from)), "l"(uint64_t(Eviction::kFirst))
      : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Until this thread's stores have read shared memory.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The inverse of `load_matrices`.
template <bool kTransposes>
__device__ inline void store_matrices(uint32_t row, const uint32_t (&words)[4]) {
#define MOE_STORE(FORM)                                                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(words[0]), \
               "r"(words[1]), "r"(words[2]), "r"(words[3])                                                           \
               : "memory")
  if constexpr (kTransposes) MOE_STORE(".trans");
  else MOE_STORE("");
#undef MOE_STORE
}

__device__ inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Makes the barriers that this thread has initialised visible to the cluster, once it has synchronised.
__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// A warpgroup gives up registers, or takes those that others have given up.
template <int kRegisters>
__device__ inline void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ inline void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

__device__ inline void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void tma_prefetch(const CUtensorMap& map, const int (&corner)[5]) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(corner[0]),
               "r"(corner[1]), "r"(corner[2]), "r"(corner[3]), "r"(corner[4])
               : "memory");
}

// Zero, for aligned pointers, but ptxas must have them all to know. It would otherwise form them one by one in the same
// registers, and each copy would wait until the last had read those. That takes longer than a wide tile's wgmma.
template <class Value, int kCount>
__device__ inline uint32_t after_forming(const Value* const (&pointers)[kCount]) {
  uint32_t bits = 0;
  for (const Value* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return bits % alignof(Value);
}

}  // namespace moe
