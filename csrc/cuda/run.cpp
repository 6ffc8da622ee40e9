// Turns a plan and a call's addresses into the launchers' arguments. Every decision has been made.
#include "cuda/run.h"

#include <bit>

namespace moe {
namespace {

using plan::GemmPlan;
using plan::InputPlan;
using plan::Kernel;
using plan::TablePlan;
using plan::TableSource;

constexpr int kWholeRowShift = 31;  // puts every input into group 0

Weights weights_of(const WeightSpec& spec, const WeightData& data) {
  const bool has_groups = spec.group_size > 0;
  return {
      .kind = spec.codes.kind,
      .num_experts = spec.num_experts,
      .n = spec.n,
      .k = spec.k,
      .expert_stride = spec.expert_stride,
      .row_stride = uint32_t(spec.row_stride),
      .num_groups = has_groups ? ceil_div(spec.k, spec.group_size) : 1,
      .group_shift = has_groups ? std::countr_zero(unsigned(spec.group_size)) : kWholeRowShift,
      .scale_dtype = spec.scale_dtype,
      .values = data.values,
      .group_scales = has_groups ? data.scale : nullptr,
      .zeros = data.zp,
      .row_scales = has_groups ? data.global_scale : reinterpret_cast<const float*>(data.scale),
      .bias = {data.bias, spec.bias_dtype},
  };
}

TileTable table_of(const TablePlan& plan, const plan::Rows& rows, const Context& context) {
  TileTable table{.block_m = plan.block_m, .max_tiles = plan.max_tiles, .dense_rows = rows.count()};
  if (plan.source == TableSource::kNone) return table;
  table.tiles = context.at<ExpertRows>(plan.tiles);
  table.work_counters = context.at<int>(plan.work_counters);
  table.finished_tiles = context.at<int>(plan.finished_tiles);
  if (rows.layout == RowLayout::kGathered) table.row_to_token = context.at<int>(plan.row_to_token);
  if (plan.source == TableSource::kSort) {
    table.pair_to_row = context.at<int>(plan.pair_to_row);
    table.row_to_pair = context.at<int>(plan.row_to_pair);
    table.row_weights = context.at<float>(plan.row_weights);
  }
  return table;
}

Scales scales_of(const InputPlan& input, const WeightData& w, const Context& context) {
  // Nothing writes a static scale.
  float* data = input.scaling == Scaling::kStatic ? const_cast<float*>(w.input_scale) : context.at<float>(input.scales);
  return {input.scaling, input.scale_row_stride, input.scale_group_stride, data};
}

Gemm gemm_of(const GemmPlan& plan, const WeightData& w, const char* input, char* output, const Context& context) {
  const plan::GemmProblem& problem = plan.problem;
  return {
      .layout = plan.input.permutes ? RowLayout::kContiguous : problem.rows.layout,
      .w = weights_of(problem.w, w),
      .epilogue = {.activation = fit(problem.activation),
                   .router_weight = problem.router_weight,
                   .combines = problem.combines},
      .dependency = problem.dependency,
      .evictions = plan.evictions,
      .dtype = problem.dtype,
      .num_input_rows = plan.input.permutes ? problem.rows.count() : problem.rows.tokens,
      .input = input,
      .input_scales = scales_of(plan.input, w, context),
      .output = output,
  };
}

// A dense GEMM's splits of K as experts, which leave the row scales, the bias and the activation to `sum_splits`.
Gemm as_splits(Gemm gemm, const GemmPlan& plan, const Context& context) {
  Weights& w = gemm.w;
  gemm.split_k = w.num_experts = plan.split_k;
  w.k /= plan.split_k;
  w.num_groups = ceil_div(w.num_groups, plan.split_k);
  w.expert_stride = w.k * plan.problem.w.bits() / 8;
  w.row_scales = nullptr;
  w.bias = {};
  gemm.epilogue = {};
  gemm.output = context.at(plan.partial_sums);
  return gemm;
}

// What the GEMMs of a call share.
struct Routing {
  TileTable table;
  TopK topk;
  MaskedRows masked;
};

void launch_kernel(const GemmPlan& plan, const Gemm& gemm, const Routing& routing, Stream stream) {
  switch (plan.kernel) {
    case Kernel::kGemv: return gemv_gemm(gemm, routing.topk, plan.gemv, stream);
    case Kernel::kStreaming: return streaming_gemm(gemm, routing.topk, routing.table, plan.streaming, stream);
    case Kernel::kAmpere: return ampere_gemm(gemm, routing.table, plan.ampere, stream);
    case Kernel::kHopper: return hopper_gemm(gemm, routing.table, plan.hopper, stream);
  }
}

// `follows_table`: the previous kernel writes the tile table, and none of this GEMM's input.
void launch_gemm(const GemmPlan& plan, Gemm gemm, const Routing& routing, bool follows_table, const Context& context) {
  const plan::Rows& rows = plan.problem.rows;
  if (plan.input.has_kernel) {
    const Prepared prepared{
        .source = rows.layout == RowLayout::kMasked ? routing.masked : MaskedRows{1, rows.tokens},
        .usual_count = plan.input.usual_count,
        .top_k = rows.top_k,
        .pair_to_row = plan.input.permutes ? routing.table.pair_to_row : nullptr,
        .rows = context.at(plan.input.rows),
        .scales = gemm.input_scales,
    };
    prepare({gemm.input, gemm.dtype}, gemm.w.k, gemm.w.kind, prepared, follows_table, context.stream);
    gemm.input = prepared.rows;
  }
  if (plan.split_k == 1) return launch_kernel(plan, gemm, routing, context.stream);
  launch_kernel(plan, as_splits(gemm, plan, context), routing, context.stream);
  sum_splits(gemm, context.at<float>(plan.partial_sums), plan.split_k, context.stream);
}

// `after_first` launches what is to run beside the first kernel.
template <class Launch>
void launch_experts(const plan::ExpertsPlan& plan, const ExpertsArguments& arguments, const Context& context,
                    Launch after_first) {
  const Stream stream = context.stream;
  Routing routing{table_of(plan.table, plan.up.problem.rows, context), arguments.topk, arguments.masked};
  const bool has_table = plan.table.source != TableSource::kNone;
  if (plan.table.source == TableSource::kSort)
    sort_pairs(routing.topk, routing.table, context.at<int>(plan.table.block_counts), stream);
  if (plan.table.source == TableSource::kCounts) list_masked_tiles(routing.masked, routing.table, stream);
  if (has_table) after_first();

  char* hidden = context.at(plan.hidden);
  char* results = plan.has_combine ? context.at(plan.results) : arguments.out;
  Gemm up = gemm_of(plan.up, arguments.w1, arguments.x, hidden, context);
  Gemm down = gemm_of(plan.down, arguments.w2, hidden, results, context);
  up.epilogue.saved = arguments.saved;
  if (!plan.down.input.has_kernel) up.epilogue.output_scales = down.input_scales;
  if (down.epilogue.combines) down.epilogue.addend = arguments.addend;
  launch_gemm(plan.up, up, routing, true, context);
  if (has_table) ++routing.table.work_counters;
  else after_first();
  launch_gemm(plan.down, down, routing, false, context);

  if (plan.has_combine) {
    const Combine sum{
        .y = {results, down.dtype},
        .columns = down.w.n,
        .pair_to_row = routing.table.pair_to_row,
        .is_weighted = plan.combine_is_weighted,
        .discards = plan.down.evictions.output == Eviction::kLast,
        .addend = arguments.addend,
        .out = arguments.out,
    };
    combine(sum, routing.topk, stream);
  }
  if (arguments.clears_padding) clear_padding(routing.masked, down.w.n, arguments.out, stream);
}

// Returns the shared expert's weight for each token, or null.
const float* launch_router(const plan::RouterPlan& plan, const MoeArguments& arguments, const Context& context) {
  const ExpertsArguments& experts = arguments.experts;
  const Router router{
      .dtype = plan.problem.dtype,
      .tokens = experts.topk.tokens,
      .experts = plan.problem.experts,
      .k = plan.problem.k,
      .x = experts.x,
      .weight = arguments.router,
      .gate = arguments.shared_gate,
      .partial_logits = context.at<float>(plan.partial_logits),
  };
  const Selection selection{
      .rule = plan.problem.rule,
      .router_bias = {arguments.router_bias, plan.problem.bias_dtype},
      .selection_bias = {arguments.selection_bias, plan.problem.selection_bias_dtype},
      .logits_dtype = plan.problem.logits_dtype,
      .logits = arguments.logits,
      .weights = static_cast<float*>(const_cast<void*>(experts.topk.weights.data)),
      .ids = const_cast<int*>(experts.topk.ids),
      .gates = plan.problem.has_gate ? context.at<float>(plan.gates) : nullptr,
  };
  router_gemm(router, plan.config, context.stream);
  select_top_k(router, selection, context.stream);
  return selection.gates;
}

}  // namespace

// The odd polynomial inside the tanh. GELU's is a fit, within 3e-5 of the exact function everywhere.
FittedActivation fit(const Activation& activation) {
  switch (activation.function) {
    case Function::kIdentity:
    case Function::kRelu2: return {activation};
    case Function::kGelu: return {activation, 0.797507884f, 0.037005646f, -0.000351517f};
    case Function::kGeluTanh: return {activation, 0.7978845608f, 0.0356774081f};
    case Function::kSwish: break;
  }
  const bool is_clamped = activation.gate_limit != kNoLimit || activation.limit != kNoLimit;
  const bool is_plain = activation.has_halves() && activation.alpha == 1.f && !is_clamped && activation.shift == 0.f;
  return {activation, activation.alpha / 2, 0.f, 0.f, is_plain};
}

void run_gemm(const plan::SingleGemmPlan& plan, const GemmArguments& arguments, const Context& context) {
  const plan::GemmProblem& problem = plan.gemm.problem;
  const plan::Rows& rows = problem.rows;
  const Routing routing{.table = table_of(plan.table, rows, context), .topk = {.tokens = rows.tokens, .top_k = 1}};
  const bool has_table = plan.table.source == TableSource::kOffsets;
  if (has_table) {
    const SortedRows sorted{problem.w.num_experts, rows.count(), rows.top_k, arguments.offsets, arguments.order};
    list_sorted_tiles(sorted, routing.table, problem.output_width(), arguments.out, context.stream);
  }
  const Gemm gemm = gemm_of(plan.gemm, arguments.w, arguments.x, arguments.out, context);
  launch_gemm(plan.gemm, gemm, routing, has_table, context);
}

void run_experts(const plan::ExpertsPlan& plan, const ExpertsArguments& arguments, const Context& context) {
  launch_experts(plan, arguments, context, [] {});
}

void run_moe(const plan::MoePlan& plan, const MoeArguments& arguments, const Context& context) {
  ExpertsArguments experts = arguments.experts;
  const float* gates = plan.router ? launch_router(*plan.router, arguments, context) : arguments.gates;
  if (!plan.shared) return run_experts(plan.experts, experts, context);

  char* hidden = context.at(plan.shared->hidden);
  char* result = context.at(plan.shared->result);
  experts.addend = {result, gates};
  run_gemm(plan.shared->up, {.x = experts.x, .w = arguments.shared_w1, .out = hidden}, context);
  // The routed experts' first kernel lets the next one start only when the shared up GEMM has ended.
  launch_experts(plan.experts, experts, context,
                 [&] { run_gemm(plan.shared->down, {.x = hidden, .w = arguments.shared_w2, .out = result}, context); });
}

}  // namespace moe
