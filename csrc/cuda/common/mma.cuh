// A warp's matrix product.
#pragma once
#include "cuda/common/numbers.cuh"

namespace moe {

// Turing has no bf16 instructions. Its bf16 kernels are empty, and never chosen.
template <class T>
__device__ constexpr bool is_compiled() {
#if __CUDA_ARCH__ < 800
  return !kIsBf16<T>;
#else
  return true;
#endif
}

// c[16, 8] += a[16, 16] * b[8, 16]. Lane 4g + t holds, as c[2h + i], row 8h + g and column 2t + i.
template <class T>
__device__ inline void mma(float* c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define MOE_MMA(TYPE)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                    \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsBf16<T>) MOE_MMA("bf16");
  else MOE_MMA("f16");
#undef MOE_MMA
#else
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
#endif
}

}  // namespace moe
