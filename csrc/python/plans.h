// The plans as Python holds them, each with the size of its workspace.
#pragma once
#include "core/python.h"
#include "plan/plan.h"

namespace moe::python {

template <class Plan>
struct Planned : Plan {
  size_t workspace_bytes;
  bool uses_pdl;
};

using GemmClass = py::class_<Planned<plan::SingleGemmPlan>>;
using MoeClass = py::class_<Planned<plan::MoePlan>>;
using ExpertsClass = py::class_<Planned<plan::ExpertsPlan>>;

// Only a build with CUDA has these.
void bind_launches(py::module_& module, GemmClass& gemm, ExpertsClass& experts, MoeClass& moe);
void bind_backward(py::module_& module);

}  // namespace moe::python
