// The kernels for float16.
#include "launch.cuh"

template void moe::project_in<half>(const Projection&, const Sorted&, const HopperPlan&, Queue);
