// Builds each operator from the grouped GEMM, and lays out its workspace.
//
//   linear           GEMM, and the sum of its splits if blocks have split K
//   grouped_mm       list the tiles, GEMM
//   batched_experts  list the tiles, gate-up GEMM, down GEMM, clear the padding
//   fused_experts    sort, gate-up GEMM, down GEMM, combine; the smallest calls need no sort, or no combine either
//
// A Hopper GEMM may have one more kernel before it, which quantises or permutes its input.
#include <algorithm>

#include "plan/kernels.h"

namespace moe::plan {
namespace {

TableSource table_source(const Rows& rows) {
  if (rows.layout == RowLayout::kDense) return TableSource::kNone;
  if (rows.layout == RowLayout::kMasked) return TableSource::kCounts;
  return rows.is_sorted ? TableSource::kOffsets : TableSource::kSort;
}

TablePlan plan_table(TableSource source, const Rows& rows, int num_experts, int block_m, Workspace& workspace) {
  TablePlan table{.source = source, .block_m = block_m};
  // At worst, each expert's last tile has one row.
  const int64_t padded_rows = rows.count() + int64_t(num_experts) * (block_m - 1);
  table.max_tiles = rows.layout == RowLayout::kMasked ? num_experts * ceil_div(rows.capacity, block_m)
                                                      : std::min<int64_t>(rows.count(), padded_rows / block_m);
  if (source == TableSource::kNone) return table;

  const size_t array_bytes = sizeof(int) * rows.count();
  table.tiles = workspace.reserve(sizeof(ExpertRows) * table.max_tiles);
  table.work_counters = workspace.reserve(sizeof(int) * kNumWorkCounters);
  table.finished_tiles = workspace.reserve(sizeof(int) * num_experts);
  if (rows.layout == RowLayout::kGathered) table.row_to_token = workspace.reserve(array_bytes);
  if (source == TableSource::kSort) {
    table.pair_to_row = workspace.reserve(array_bytes);
    table.row_to_pair = workspace.reserve(array_bytes);
    table.row_weights = workspace.reserve(array_bytes);
    table.block_counts = workspace.reserve(sizeof(int) * kMaxSortBlocks * num_experts);
  }
  return table;
}

InputPlan plan_hopper_input(const GemmProblem& problem, const Heuristics& tuned, Workspace& workspace) {
  const Rows& rows = problem.rows;
  InputPlan input{.scaling = hopper_input_scaling(problem), .permutes = hopper_permutes_input(problem, tuned)};
  input.has_kernel = input.scaling != Scaling::kNone || input.permutes;
  if (!input.has_kernel) return input;

  const bool is_masked = rows.layout == RowLayout::kMasked;
  input.usual_count = is_masked ? std::min(rows.capacity, int(2 * rows.per_expert) + 4) : rows.tokens;
  const int num_rows = input.permutes ? rows.count() : rows.tokens;
  const int num_groups = input.scaling == Scaling::kGroup ? ceil_div(problem.w.k, kFp8Block) : 1;
  input.rows = workspace.reserve(size_t(num_rows) * problem.w.k * (input.scaling == Scaling::kNone ? kValueBytes : 1));
  if (input.scaling == Scaling::kToken || input.scaling == Scaling::kGroup) {
    input.scales = workspace.reserve(sizeof(float) * num_rows * num_groups);
    // The scales that a K tile needs lie together, unless the rows are gathered.
    const bool is_gathered = rows.layout == RowLayout::kGathered && !input.permutes;
    input.scale_row_stride = is_gathered ? num_groups : 1;
    input.scale_group_stride = is_gathered ? 1 : num_rows;
  }
  return input;
}

// Weights that are read once would push out all that is read again: tokens, results, tables and the kernels' code. But
// unless a row is whole lines, two K tiles share a line, which must last until the second.
Eviction weight_eviction(const GemmProblem& problem, const Heuristics& tuned) {
  const bool is_read_once = problem.rows.per_expert <= tuned.l2_evicted_rows && problem.w.row_stride % kLineBytes == 0;
  return is_read_once ? Eviction::kFirst : Eviction::kUnchanged;
}

GemmPlan configure(Kernel kernel, const GemmProblem& problem, const TablePlan& table, const Target& target,
                   Workspace& workspace) {
  GemmPlan plan{.problem = problem, .kernel = kernel};
  plan.evictions.weights = weight_eviction(problem, target.tuned);
  switch (kernel) {
    case Kernel::kGemv: plan.gemv = configure_gemv(problem, target); break;
    case Kernel::kStreaming: plan.streaming = configure_streaming(problem, table, target); break;
    case Kernel::kAmpere: plan.ampere = configure_ampere(table, target.tuned); break;
    case Kernel::kHopper:
      plan.input = plan_hopper_input(problem, target.tuned, workspace);
      plan.evictions.input = hopper_input_eviction(problem, target.tuned);
      plan.hopper = configure_hopper(problem, table, target);
      break;
  }
  return plan;
}

Kernel kernel_of(Family family, bool prefers_gemv) {
  if (family == Family::kStreaming) return prefers_gemv ? Kernel::kGemv : Kernel::kStreaming;
  return family == Family::kAmpere ? Kernel::kAmpere : Kernel::kHopper;
}

// The M tile of a table that two GEMMs share.
int block_m_of(Kernel kernel, const GemmProblem& first, const GemmProblem& second, const Target& target) {
  if (kernel == Kernel::kHopper) return hopper_block_m(first, second, target);
  // The Ampere kernel's stages have one size, and a short tile costs only what it holds.
  return kernel == Kernel::kAmpere ? kMaxBlockM : streaming_block_m(first.rows, first.w, target);
}

// Only a dense GEMM's blocks split K. The GEMV and streaming kernels split it among a block's warps.
BlockTiling tiling_of(Kernel kernel, const GemmProblem& problem, const Target& target) {
  const bool is_dense = problem.rows.layout == RowLayout::kDense;
  if (is_dense && kernel == Kernel::kHopper) return hopper_dense_tiling(problem, target);
  if (is_dense && kernel == Kernel::kAmpere) return dense_tiling(problem, sm80::may_split_k(problem.w.bits()), target);
  return {.block_m = block_m_of(kernel, problem, problem, target), .split_k = 1};
}

// The layer's two GEMMs, before any kernel is chosen.
std::pair<GemmProblem, GemmProblem> gemms_of(const ExpertsProblem& problem) {
  const Rows& rows = problem.rows;
  GemmProblem up{.rows = rows, .w = problem.w1, .dtype = problem.dtype, .activation = problem.activation};
  GemmProblem down{.rows = rows, .w = problem.w2, .dtype = problem.dtype, .dependency = Dependency::kInput};
  if (rows.layout == RowLayout::kGathered) {
    down.rows.layout = RowLayout::kContiguous;
    if (problem.weight_on_input) up.router_weight = RouterWeight::kOnInput;
    else down.router_weight = RouterWeight::kOnOutput;
  }
  return {up, down};
}

// On Hopper, the two GEMMs and the combine hand their rows on without leaving SMs idle or going through memory.
void overlap_on_hopper(ExpertsPlan& plan) {
  GemmPlan& up = plan.up;
  GemmPlan& down = plan.down;
  if (hopper_quantizes_output(up.problem, down.problem)) down.input.has_kernel = false;
  if (!down.input.has_kernel) {
    down.problem.dependency = Dependency::kInputByExpert;
    down.hopper.awaited_n_tiles = ceil_div(up.problem.w.n, kBlockN);
    up.hopper.counts_tiles = true;
  }
  // The combine applies the router's weights for free. But unweighted, a pair's result might overflow float16.
  if (down.problem.router_weight == RouterWeight::kOnOutput && down.problem.dtype == DType::kBf16) {
    down.problem.router_weight = RouterWeight::kNone;
    plan.combine_is_weighted = true;
  }
  // The combine frees whole lines of L2.
  if (plan.has_combine && down.problem.w.n * kValueBytes % kLineBytes == 0) down.evictions.output = Eviction::kLast;
}

}  // namespace

SingleGemmPlan plan_gemm(Family family, const GemmProblem& problem, const Target& target, Workspace& workspace) {
  const Rows& rows = problem.rows;
  const bool is_gemv = rows.layout == RowLayout::kDense && rows.tokens <= target.tuned.dense_gemv_tokens;
  const Kernel kernel = kernel_of(family, is_gemv);
  const auto [block_m, split_k] = tiling_of(kernel, problem, target);
  SingleGemmPlan plan{plan_table(table_source(rows), rows, problem.w.num_experts, block_m, workspace)};
  plan.table.max_tiles *= split_k;
  plan.gemm = configure(kernel, problem, plan.table, target, workspace);
  plan.gemm.split_k = split_k;
  if (split_k > 1) plan.gemm.partial_sums = workspace.reserve(sizeof(float) * split_k * rows.tokens * problem.w.n);
  return plan;
}

ExpertsPlan plan_experts(Family family, const ExpertsProblem& problem, const Target& target, Workspace& workspace) {
  const Rows& rows = problem.rows;
  auto [up, down] = gemms_of(problem);
  const Kernel kernel = kernel_of(family, prefers_gemv(problem, target));
  TableSource source = table_source(rows);
  const int block_m = block_m_of(kernel, up, down, target);
  if (family == Family::kHopper) {
    // This kernel's down GEMM sees no tokens, only the rows that the first has written.
    down.rows.tokens = rows.count();
    down.rows.top_k = 1;
    down.rows.is_sorted = true;
  } else if (family == Family::kStreaming) {
    const bool groups_itself = rows.count() <= streaming::kMaxUnsortedPairs && block_m == streaming::kMmaTokens;
    if (source == TableSource::kSort && (kernel == Kernel::kGemv || groups_itself)) source = TableSource::kNone;
    down.combines = kernel == Kernel::kGemv;
  }

  ExpertsPlan plan{.routing = problem.routing};
  plan.table = plan_table(source, rows, problem.w1.num_experts, block_m, workspace);
  plan.up = configure(kernel, up, plan.table, target, workspace);
  plan.down = configure(kernel, down, plan.table, target, workspace);
  plan.has_combine = rows.layout == RowLayout::kGathered && !down.combines;
  if (kernel == Kernel::kHopper) overlap_on_hopper(plan);

  const bool is_quantized_in_epilogue = plan.down.input.scaling != Scaling::kNone && !plan.down.input.has_kernel;
  plan.hidden =
      is_quantized_in_epilogue ? plan.down.input.rows : workspace.reserve(kValueBytes * rows.count() * problem.w2.k);
  if (plan.has_combine) plan.results = workspace.reserve(kValueBytes * rows.count() * problem.w2.n);
  return plan;
}

}  // namespace moe::plan
