// Makes a TMA descriptor. Axes are listed from the innermost, and the strides, in bytes, are those of the others.
#pragma once
#include <cuda.h>

#include "cuda/common/launch.cuh"

namespace moe {

template <int kRank>
CUtensorMap make_tensor_map(const char* data, int element_bytes, const cuuint64_t (&sizes)[kRank],
                            const cuuint64_t (&strides)[kRank - 1], const cuuint32_t (&box)[kRank],
                            CUtensorMapSwizzle swizzle) {
  static const auto encode = [] {  // from the driver at run time, so that the module loads without one
    void* function;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t ones[] = {1, 1, 1, 1, 1};
  CUtensorMap map;
  const CUresult error =
      encode(&map, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank,
             const_cast<char*>(data), sizes, strides, box, ones, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (error) throw std::runtime_error("CUDA: cuTensorMapEncodeTiled returned " + std::to_string(error));
  return map;
}

}  // namespace moe
