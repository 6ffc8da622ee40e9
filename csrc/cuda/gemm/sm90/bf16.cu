// The kernels for bfloat16. They take most of the build's time, so those for float16 compile beside them.
#include "launch.cuh"

namespace moe {

extern template void launch_gemm_of_type<half>(const Gemm&, const TileTable&, const sm90::Config&, Stream);

void hopper_gemm(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream) {
  (gemm.dtype == DType::kBf16 ? launch_gemm_of_type<bf16> : launch_gemm_of_type<half>)(gemm, table, config, stream);
}

}  // namespace moe
