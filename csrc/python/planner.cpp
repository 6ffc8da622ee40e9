// moe_ops._C: the planner, with named fields. A problem is read from one of the operators' call records.
#include <pybind11/stl.h>

#include "python/plans.h"

namespace moe::python {
namespace {

using namespace plan;

#define MOE_FIELD(Struct, name) def_readonly(#name, &Struct::name)

GemmProblem read_gemm(py::handle call) {
  const py::object x = call.attr("x");
  const WeightSpec w = read_weight_spec(call.attr("weight"), size_of(x, 1));
  Rows rows{.layout = RowLayout::kGathered, .is_sorted = true};
  if (call.attr("order").is_none()) rows.layout = RowLayout::kContiguous;
  if (call.attr("offsets").is_none()) rows.layout = RowLayout::kDense;
  rows.tokens = size_of(x, 0);
  rows.top_k = call.attr("top_k").cast<int>();
  rows.per_expert = double(rows.count()) / w.num_experts;
  return {.rows = rows, .w = w, .dtype = dtype_of(x), .batch_invariant = call.attr("batch_invariant").cast<bool>()};
}

ExpertsProblem read_experts(py::handle call, bool saves) {
  const py::object batches = call.attr("batches");
  const bool is_masked = !batches.is_none();
  const Rows rows{
      .layout = is_masked ? RowLayout::kMasked : RowLayout::kGathered,
      .tokens = call.attr("num_tokens").cast<int>(),
      .top_k = call.attr("top_k").cast<int>(),
      .per_expert = call.attr("tokens_per_expert").cast<double>(),
      .capacity = is_masked ? batches.attr("capacity").cast<int>() : 0,
      .is_sorted = is_masked,
  };
  const py::object indices = is_masked ? batches.attr("counts") : call.attr("topk_ids");
  const py::object expert_map = call.attr("expert_map");
  const RoutingTypes routing{
      .indices_are_int64 = indices.attr("element_size")().cast<int>() == 8,
      .weights_dtype = dtype_of(call.attr("topk_weights")),
      .map_size = expert_map.is_none() ? -1 : int(size_of(expert_map, 0)),
  };
  return {
      .rows = rows,
      .routing = routing,
      .w1 = read_weight_spec(call.attr("w1"), call.attr("hidden_size").cast<int>()),
      .w2 = read_weight_spec(call.attr("w2"), call.attr("intermediate_size").cast<int>()),
      .dtype = dtype_named(call.attr("dtype")),
      .activation = read_activation(call.attr("activation")),
      .weight_on_input = call.attr("weight_on_input").cast<bool>(),
      .batch_invariant = call.attr("batch_invariant").cast<bool>(),
      .saves = saves,
  };
}

RoutingRule read_rule(py::handle routing) {
  const auto scoring = routing.attr("scoring").cast<std::string>();
  if (scoring != "softmax" && scoring != "sigmoid") throw std::invalid_argument("the top-k kernel has no " + scoring);
  return {
      .top_k = routing.attr("top_k").cast<int>(),
      .is_softmax = scoring == "softmax",
      .renormalize = routing.attr("renormalize").cast<bool>(),
      .num_groups = routing.attr("num_groups").cast<int>(),
      .top_groups = routing.attr("top_groups").cast<int>(),
      .scale = routing.attr("scale").cast<float>(),
  };
}

RouterProblem read_router(py::handle call) {
  const py::object router = call.attr("router");
  return {
      .experts = int(size_of(router, 0)),
      .k = int(size_of(router, 1)),
      .has_gate = !call.attr("shared_gate").is_none(),
      .rule = read_rule(call.attr("routing")),
      .dtype = dtype_of(router),
      .logits_dtype = dtype_named(call.attr("logits_dtype")),
      .bias_dtype = dtype_of(call.attr("router_bias")),
      .selection_bias_dtype = dtype_of(call.attr("selection_bias")),
  };
}

MoeProblem read_moe(py::handle call) {
  MoeProblem problem{.experts = read_experts(call.attr("experts"), false)};
  if (!call.attr("router").is_none()) problem.router = read_router(call);
  if (call.attr("shared_w1").is_none()) return problem;
  const Activation activation = read_activation(call.attr("shared_activation"));
  const WeightSpec w1 = read_weight_spec(call.attr("shared_w1"), problem.experts.w1.k);
  problem.shared = {w1, read_weight_spec(call.attr("shared_w2"), activation.is_gated ? w1.n / 2 : w1.n), activation};
  return problem;
}

void bind_enums(py::module_& module) {
  py::enum_<Family>(module, "Family")
      .value("triton", Family::kTriton)
      .value("streaming", Family::kStreaming)
      .value("ampere", Family::kAmpere)
      .value("hopper", Family::kHopper);
  py::enum_<Kernel>(module, "Kernel")
      .value("gemv", Kernel::kGemv)
      .value("streaming", Kernel::kStreaming)
      .value("ampere", Kernel::kAmpere)
      .value("hopper", Kernel::kHopper);
  py::enum_<sm90::MainLoop>(module, "MainLoop")
      .value("plain", sm90::MainLoop::kPlain)
      .value("promoted", sm90::MainLoop::kPromoted)
      .value("blockwise", sm90::MainLoop::kBlockwise)
      .value("dequant", sm90::MainLoop::kDequant);
  py::enum_<Eviction>(module, "Eviction")
      .value("unchanged", Eviction::kUnchanged)
      .value("first", Eviction::kFirst)
      .value("last", Eviction::kLast);
  py::enum_<TableSource>(module, "TableSource")
      .value("none", TableSource::kNone)
      .value("sort", TableSource::kSort)
      .value("offsets", TableSource::kOffsets)
      .value("counts", TableSource::kCounts);
}

void bind_target(py::module_& module) {
  py::class_<Device>(module, "Device")
      .def(py::init<int, int, int, int, bool>(), py::kw_only(), py::arg("capability"), py::arg("architecture"),
           py::arg("num_sms"), py::arg("shared_bytes"), py::arg("has_hopper_kernels"))
      .MOE_FIELD(Device, capability)
      .MOE_FIELD(Device, architecture)
      .MOE_FIELD(Device, num_sms)
      .MOE_FIELD(Device, shared_bytes)
      .MOE_FIELD(Device, has_hopper_kernels);

#define MOE_TUNED(name) def_readwrite(#name, &Heuristics::name)
  py::class_<Heuristics>(module, "Heuristics")
      .def(py::init())
      .MOE_TUNED(max_streaming_rows)
      .MOE_TUNED(max_streaming_rows_16_bits)
      .MOE_TUNED(hopper_rows_if_full)
      .MOE_TUNED(hopper_rows_if_sparse)
      .MOE_TUNED(hopper_min_waves)
      .MOE_TUNED(hopper_min_wave_bits)
      .MOE_TUNED(gemv_max_rows)
      .MOE_TUNED(gemv_max_weights_per_sm)
      .MOE_TUNED(gemv_max_plain_weights_per_sm)
      .MOE_TUNED(gemv_halved_tiles)
      .MOE_TUNED(gemv_block_warps)
      .MOE_TUNED(streaming_narrow_rows)
      .MOE_TUNED(streaming_one_wave_tiles)
      .MOE_TUNED(streaming_one_wave_bytes)
      .MOE_TUNED(streaming_tiles_per_split)
      .MOE_TUNED(streaming_one_wave_group)
      .MOE_TUNED(streaming_tiles_per_warp)
      .MOE_TUNED(streaming_resident_tiles)
      .MOE_TUNED(streaming_few_waves_tiles)
      .MOE_TUNED(streaming_deep_split_tiles)
      .MOE_TUNED(streaming_deep_block_tiles)
      .MOE_TUNED(streaming_input_bytes)
      .MOE_TUNED(popular_factor)
      .MOE_TUNED(popular_margin)
      .MOE_TUNED(cluster_rows)
      .MOE_TUNED(cluster_rows_blockwise)
      .MOE_TUNED(permute_min_n)
      .MOE_TUNED(permute_min_rows)
      .MOE_TUNED(l2_kept_bytes)
      .MOE_TUNED(l2_group_bytes)
      .MOE_TUNED(l2_evicted_rows)
      .MOE_TUNED(ampere_group_m)
      .MOE_TUNED(dense_gemv_tokens)
      .MOE_TUNED(dense_warps_per_sm)
      .MOE_TUNED(dense_streaming_tokens)
      .MOE_TUNED(dense_streaming_waves)
      .MOE_TUNED(dense_narrow_weights_per_sm)
      .MOE_TUNED(dense_tile_overhead)
      .MOE_TUNED(dense_split_overhead)
      .MOE_TUNED(dense_split_token_cost)
      .MOE_TUNED(fused_router_tokens)
      .MOE_TUNED(router_blocks_per_sm)
      .MOE_TUNED(shared_streaming_tokens);
#undef MOE_TUNED

  py::class_<Target>(module, "Target")
      .def(py::init([](const Device& device) { return Target{device}; }))
      .MOE_FIELD(Target, device)
      .def_readwrite("tuned", &Target::tuned);
}

void bind_configs(py::module_& module) {
  py::class_<router::Config>(module, "RouterConfig").MOE_FIELD(router::Config, has_large_tiles);
  py::class_<gemv::Config>(module, "GemvConfig").MOE_FIELD(gemv::Config, k_per_split);
  py::class_<streaming::Config>(module, "StreamingConfig")
      .MOE_FIELD(streaming::Config, warps_n)
      .MOE_FIELD(streaming::Config, split_k)
      .MOE_FIELD(streaming::Config, blocks_n)
      .MOE_FIELD(streaming::Config, unsorted_blocks)
      .MOE_FIELD(streaming::Config, staged_k_tiles);
  py::class_<sm80::Config>(module, "AmpereConfig")
      .MOE_FIELD(sm80::Config, block_m)
      .MOE_FIELD(sm80::Config, max_group_m);
  py::class_<sm90::Config>(module, "HopperConfig")
      .MOE_FIELD(sm90::Config, main_loop)
      .MOE_FIELD(sm90::Config, num_blocks)
      .MOE_FIELD(sm90::Config, block_m)
      .MOE_FIELD(sm90::Config, cluster_size)
      .MOE_FIELD(sm90::Config, max_group_m)
      .MOE_FIELD(sm90::Config, awaited_n_tiles)
      .MOE_FIELD(sm90::Config, counts_tiles);
  py::class_<Evictions>(module, "Evictions")
      .MOE_FIELD(Evictions, weights)
      .MOE_FIELD(Evictions, input)
      .MOE_FIELD(Evictions, output);
  py::class_<TablePlan>(module, "TablePlan")
      .MOE_FIELD(TablePlan, source)
      .MOE_FIELD(TablePlan, block_m)
      .MOE_FIELD(TablePlan, max_tiles);
  py::class_<InputPlan>(module, "InputPlan")
      .def_property_readonly("is_quantized", [](const InputPlan& input) { return input.scaling != Scaling::kNone; })
      .MOE_FIELD(InputPlan, permutes)
      .MOE_FIELD(InputPlan, has_kernel);
  py::class_<GemmPlan>(module, "GemmPlan")
      .MOE_FIELD(GemmPlan, kernel)
      .MOE_FIELD(GemmPlan, input)
      .MOE_FIELD(GemmPlan, evictions)
      .MOE_FIELD(GemmPlan, split_k)
      .MOE_FIELD(GemmPlan, gemv)
      .MOE_FIELD(GemmPlan, streaming)
      .MOE_FIELD(GemmPlan, ampere)
      .MOE_FIELD(GemmPlan, hopper);
}

// `declines`, `choose` and `plan`, for one kind of problem.
template <class Problem, class Plan>
void bind_planning(py::module_& module, Plan (*make)(Family, const Problem&, const Target&, Workspace&)) {
  module.def("declines", py::overload_cast<Family, const Problem&, const Target&>(&declines));
  if constexpr (!std::is_same_v<Problem, MoeProblem>)  // a layer's family is that of its routed experts
    module.def("choose", [](const Problem& problem, const Target& target) {
      const Choice choice = choose(problem, target);
      return std::pair(choice.family, choice.reason);
    });
  module.def("plan", [make](Family family, const Problem& problem, const Target& target) {
    if (family == Family::kTriton) throw std::invalid_argument("Triton's kernels are not planned here");
    if (const Reason reason = declines(family, problem, target)) throw std::invalid_argument(*reason);
    Workspace workspace;
    const Plan plan = make(family, problem, target, workspace);
    return Planned<Plan>{plan, workspace.bytes, target.device.architecture >= 90};
  });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  bind_enums(module);
  bind_target(module);
  bind_configs(module);
  module.def("lacks", &lacks);
  module.def("weight_problem", [](py::handle weight, int k) { return weight_problem(read_weight_spec(weight, k)); });

  py::class_<GemmProblem>(module, "GemmProblem").def(py::init(&read_gemm));
  GemmClass gemm(module, "SingleGemmPlan");
  gemm.MOE_FIELD(Planned<SingleGemmPlan>, workspace_bytes)
      .MOE_FIELD(SingleGemmPlan, table)
      .MOE_FIELD(SingleGemmPlan, gemm);
  bind_planning(module, plan_gemm);

  py::class_<ExpertsProblem>(module, "ExpertsProblem")
      .def(py::init(&read_experts), py::arg("call"), py::arg("saves") = false);
  ExpertsClass experts(module, "ExpertsPlan");
  experts.MOE_FIELD(Planned<ExpertsPlan>, workspace_bytes)
      .MOE_FIELD(ExpertsPlan, table)
      .MOE_FIELD(ExpertsPlan, up)
      .MOE_FIELD(ExpertsPlan, down)
      .MOE_FIELD(ExpertsPlan, has_combine);
  bind_planning(module, plan_experts);

  py::class_<SharedPlan>(module, "SharedPlan")
      .def_property_readonly("up", [](const SharedPlan& plan) { return plan.up.gemm; })
      .def_property_readonly("down", [](const SharedPlan& plan) { return plan.down.gemm; });
  py::class_<RouterPlan>(module, "RouterPlan").MOE_FIELD(RouterPlan, config);
  py::class_<MoeProblem>(module, "MoeProblem").def(py::init(&read_moe));
  MoeClass moe(module, "MoePlan");
  moe.MOE_FIELD(Planned<MoePlan>, workspace_bytes)
      .MOE_FIELD(MoePlan, router)
      .def_property_readonly("experts",
                             [](const Planned<MoePlan>& plan) {
                               return Planned<ExpertsPlan>{plan.experts, plan.workspace_bytes, plan.uses_pdl};
                             })
      .MOE_FIELD(MoePlan, shared);
  bind_planning(module, plan_moe);

#ifdef MOE_CUDA
  bind_launches(module, gemm, experts, moe);
#endif
}

}  // namespace moe::python
