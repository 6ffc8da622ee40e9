// The kernels for bfloat16. They take most of the build's time, so those for float16 compile beside them.
#include "launch.cuh"

namespace moe {

extern template void project_in<half>(const Projection&, const Sorted&, const HopperPlan&, Queue);

void hopper_project(Projection p, Sorted sorted, HopperPlan plan, Queue queue) {
  (p.dtype == DType::kBf16 ? project_in<bf16> : project_in<half>)(p, sorted, plan, queue);
}

}  // namespace moe
