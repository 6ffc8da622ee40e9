// What every part of csrc/ uses. Nothing in core/ needs CUDA or torch.
#pragma once
#include <cstdint>

#ifdef __CUDACC__
#define MOE_HOST_DEVICE __host__ __device__
#else
#define MOE_HOST_DEVICE
#endif

namespace moe {

enum class DType { kBf16, kFp16, kFp32, kFp64, kOther };

constexpr bool is_16_bit(DType dtype) { return dtype == DType::kBf16 || dtype == DType::kFp16; }

MOE_HOST_DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

}  // namespace moe
