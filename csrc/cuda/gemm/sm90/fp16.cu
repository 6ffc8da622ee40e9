// The kernels for float16.
#include "launch.cuh"

template void moe::launch_gemm_of_type<half>(const Gemm&, const TileTable&, const sm90::Config&, Stream);
