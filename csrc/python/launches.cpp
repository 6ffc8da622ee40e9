// The part of moe_ops._C that needs CUDA. A plan's `run` takes a call record that has the shapes and types for which it
// was made, with dense tensors, and reads only their addresses.
#include "cuda/run.h"
#include "python/plans.h"

namespace moe::python {
namespace {

template <class Plan>
Context context_of(const Planned<Plan>& plan, uintptr_t workspace, uintptr_t stream) {
  return {reinterpret_cast<char*>(workspace), {reinterpret_cast<cudaStream_t>(stream), plan.uses_pdl}};
}

void launch_gemm(const Planned<plan::SingleGemmPlan>& plan, py::handle call, py::handle out, py::handle,
                 uintptr_t workspace, uintptr_t stream) {
  const GemmArguments arguments{
      .x = address_of(MOE_ATTRIBUTE(call, "x")),
      .w = read_weight_data(MOE_ATTRIBUTE(call, "weight")),
      .offsets = address_of<int>(MOE_ATTRIBUTE(call, "offsets")),
      .order = address_of<int>(MOE_ATTRIBUTE(call, "order")),
      .out = address_of(out),
  };
  run_gemm(plan, arguments, context_of(plan, workspace, stream));
}

ExpertsArguments read_arguments(const plan::ExpertsPlan& plan, py::handle call, py::handle out) {
  const plan::GemmProblem& up = plan.up.problem;
  ExpertsArguments arguments{
      .x = address_of(MOE_ATTRIBUTE(call, "hidden_states")),
      .w1 = read_weight_data(MOE_ATTRIBUTE(call, "w1")),
      .w2 = read_weight_data(MOE_ATTRIBUTE(call, "w2")),
      .out = address_of(out),
  };
  if (up.rows.layout == RowLayout::kMasked) {
    const py::object batches = MOE_ATTRIBUTE(call, "batches");
    arguments.clears_padding = MOE_ATTRIBUTE(batches, "zero_padding").cast<bool>();
    arguments.masked = {
        .experts = up.w.num_experts,
        .capacity = up.rows.capacity,
        .counts_are_int64 = plan.routing.indices_are_int64,
        .counts = address_of(MOE_ATTRIBUTE(batches, "counts")),
    };
    return arguments;
  }
  arguments.topk = {
      .tokens = up.rows.tokens,
      .top_k = up.rows.top_k,
      .experts = up.w.num_experts,
      .map_size = plan.routing.map_size,
      .ids_are_int64 = plan.routing.indices_are_int64,
      .ids = address_of<int>(MOE_ATTRIBUTE(call, "topk_ids")),
      .expert_map = address_of<int>(MOE_ATTRIBUTE(call, "expert_map")),
      .weights = {address_of(MOE_ATTRIBUTE(call, "topk_weights")), plan.routing.weights_dtype},
  };
  return arguments;
}

void launch_experts(const Planned<plan::ExpertsPlan>& plan, py::handle call, py::handle out, py::handle saved,
                    uintptr_t workspace, uintptr_t stream) {
  ExpertsArguments arguments = read_arguments(plan, call, out);
  arguments.saved = address_of(saved);
  run_experts(plan, arguments, context_of(plan, workspace, stream));
}

void launch_moe(const Planned<plan::MoePlan>& plan, py::handle call, py::handle out, py::handle extra,
                uintptr_t workspace, uintptr_t stream) {
  MoeArguments arguments{
      .experts = read_arguments(plan.experts, MOE_ATTRIBUTE(call, "experts"), out),
      .router = address_of(MOE_ATTRIBUTE(call, "router")),
      .router_bias = address_of(MOE_ATTRIBUTE(call, "router_bias")),
      .selection_bias = address_of(MOE_ATTRIBUTE(call, "selection_bias")),
      .logits = plan.router ? address_of(extra) : nullptr,
      .gates = plan.router ? nullptr : address_of<float>(extra),
  };
  if (plan.shared) {
    arguments.shared_w1 = read_weight_data(MOE_ATTRIBUTE(call, "shared_w1"));
    arguments.shared_w2 = read_weight_data(MOE_ATTRIBUTE(call, "shared_w2"));
    arguments.shared_gate = address_of(MOE_ATTRIBUTE(call, "shared_gate"));
  }
  run_moe(plan, arguments, context_of(plan, workspace, stream));
}

}  // namespace

void bind_launches(py::module_& module, GemmClass& gemm, ExpertsClass& experts, MoeClass& moe) {
  module.attr("has_hopper_kernels") = bool(MOE_HOPPER);
  module.def("compiled_architecture", &compiled_architecture);
  gemm.def("run", &launch_gemm);
  experts.def("run", &launch_experts);
  moe.def("run", &launch_moe);
  bind_backward(module);
}

}  // namespace moe::python
