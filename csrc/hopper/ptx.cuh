// Hopper's barriers and asynchronous copies.
#pragma once
#include <cuda.h>

#include <cstdint>

namespace moe {

__device__ inline uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// matrix + row * pitch in one instruction. Left alone, the compiler takes five, or keeps the products in registers.
template <class Byte>
__device__ inline Byte* row_at(Byte* matrix, unsigned row, unsigned pitch) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(matrix) : "r"(row), "r"(pitch));
  __builtin_assume(__isGlobal(matrix));
  return matrix;
}

// A barrier in shared memory. Its phases have parity 0, 1, 0, ..., and a new one counts as having ended one of parity 1.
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

// Copies `bytes`, which is 16 or 0, and fills up with zeros.
__device__ inline void copy_vector(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ inline void copy_float(const float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(address_of(to)), "l"(from) : "memory");
}

__device__ inline void copy_box(const char* to, const CUtensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(
          address_of(to)),
      "l"(&map), "r"(address_of(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

__device__ inline void copy_box(const char* to, const CUtensorMap& map, Barrier& done, const int (&at)[5],
                                bool is_last_use) {
  constexpr uint64_t kEvictFirst = 0x12f0000000000000, kEvictNormally = 0x1000000000000000;
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(address_of(to)),
      "l"(&map), "r"(address_of(&done)), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "l"(is_last_use ? kEvictFirst : kEvictNormally)
      : "memory");
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane 4g + t gets word t of row g of each matrix.
__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

}  // namespace moe
