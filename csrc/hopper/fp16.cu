// The kernels for float16.
#include "project.cuh"

template void moe::project_in<half>(const Projection&, const Sorted&, const HopperPlan&, Queue);
