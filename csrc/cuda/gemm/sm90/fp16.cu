// The kernels for float16.
#include "launch.cuh"

template void moe::project_in<half>(const Gemm&, const TileTable&, const sm90::Config&, Stream);
