// Shared memory by its 32-bit addresses, and the ways into and out of it. Turing copies synchronously.
#pragma once
#include <cstdint>

namespace moe {

__device__ inline uint32_t address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

template <class Value>
__device__ inline Value& shared_at(uint32_t address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

// matrix + row * pitch in one instruction. Left alone, the compiler takes five, or keeps the products in registers.
template <class Byte>
__device__ inline Byte* row_at(Byte* matrix, unsigned row, unsigned pitch) {
  asm volatile("mad.wide.u32 %0, %1, %2, %0;" : "+l"(matrix) : "r"(row), "r"(pitch));
  __builtin_assume(__isGlobal(matrix));
  return matrix;
}

template <int kNumThreads>
__device__ inline void named_barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kNumThreads) : "memory");
}

__device__ inline void prefetch_to_l2(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// Starts to copy 16 bytes, or else to write zeros. Eight neighbouring lanes should stay within 128 aligned bytes at
// both ends: otherwise each of them sends its own request to L2.
__device__ inline void copy_vector(uint32_t to, const void* from, bool is_inside) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(is_inside ? 16 : 0)
               : "memory");
#else
  shared_at<uint4>(to) = is_inside ? __ldcg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

template <class Word>
__device__ inline void copy(uint32_t to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %2;" ::"r"(to), "l"(from), "n"(sizeof(Word)) : "memory");
#else
  shared_at<Word>(to) = *static_cast<const Word*>(from);
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPending>
__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane 4g + t gets word t of row g of each matrix.
__device__ inline void load_matrices(uint32_t (&words)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

}  // namespace moe
