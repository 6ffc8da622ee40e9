// Main loops, tiles and clusters for the Hopper kernel. The main loop is chosen once, and the rest follows from it.
#include <algorithm>
#include <limits>

#include "plan/kernels.h"

namespace moe::plan {
namespace {

using sm90::MainLoop;

// The longest sum of INT8 products that always fits 32 bits.
constexpr int kMaxInt8K = std::numeric_limits<int32_t>::max() / (127 * 128);

MainLoop main_loop_of(const GemmProblem& problem) {
  const Scaling scaling = hopper_input_scaling(problem);
  if (scaling == Scaling::kNone) return problem.w.is_quantized() ? MainLoop::kDequant : MainLoop::kPlain;
  if (scaling == Scaling::kGroup || problem.w.block_rows) return MainLoop::kBlockwise;
  return problem.w.codes.kind == Kind::kFp8 ? MainLoop::kPromoted : MainLoop::kPlain;
}

// Dequantising hides the loads, so sharing them gains nothing, and that main loop lacks the handshake for it.
bool repays_cluster(const GemmProblem& problem, const Heuristics& tuned) {
  const MainLoop loop = main_loop_of(problem);
  if (loop == MainLoop::kDequant) return false;
  return problem.rows.per_expert >= (loop == MainLoop::kBlockwise ? tuned.cluster_rows_blockwise : tuned.cluster_rows);
}

int64_t input_row_bytes(const GemmProblem& problem) {
  return int64_t(problem.w.k) * (hopper_input_scaling(problem) == Scaling::kNone ? 2 : 1);
}

}  // namespace

Scaling hopper_input_scaling(const GemmProblem& problem) {
  const WeightSpec& w = problem.w;
  // The blockwise main loop takes one block's scale for 64 rows of each half, so the seam must not cut those.
  const bool cuts_blocks = problem.activation.has_halves() && w.n / 2 % 64 && w.block_rows && w.block_rows < w.n;
  const bool may_overflow = w.codes.kind == Kind::kInt8 && w.k > kMaxInt8K;
  return cuts_blocks || may_overflow ? Scaling::kNone : w.input_scaling;
}

// Here and below, an M tile of twice the largest size is divided by a cluster of two blocks.
BlockTiling hopper_dense_tiling(const GemmProblem& problem, const Target& target) {
  const bool may_split_k = sm90::may_split_k(main_loop_of(problem), problem.w.codes.kind == Kind::kFp8);
  BlockTiling tiling = dense_tiling(problem, may_split_k, target);
  if (tiling.block_m == kMaxBlockM && repays_cluster(problem, target.tuned)) tiling.block_m = 2 * kMaxBlockM;
  return tiling;
}

int hopper_block_m(const GemmProblem& first, const GemmProblem& second, const Target& target) {
  const Heuristics& tuned = target.tuned;
  const Rows& rows = first.rows;
  if (repays_cluster(first, tuned) && repays_cluster(second, tuned)) return 2 * kMaxBlockM;
  const double popular = std::min<double>(rows.tokens, tuned.popular_factor * rows.per_expert + tuned.popular_margin);
  int block_m = kMinBlockM;
  while (block_m < kMaxBlockM && block_m < popular) block_m *= 2;
  return block_m;
}

bool hopper_permutes_input(const GemmProblem& problem, const Heuristics& tuned) {
  return !problem.rows.is_sorted && main_loop_of(problem) != MainLoop::kDequant && problem.w.n >= tuned.permute_min_n &&
         problem.rows.per_expert > tuned.permute_min_rows;
}

// A gated tile yields exactly one group of the next GEMM's input. A token's scale would need all of its row.
bool hopper_quantizes_output(const GemmProblem& producer, const GemmProblem& consumer) {
  static_assert(kBlockN / 2 == kFp8Block);
  const bool is_fp8 = producer.w.codes.kind == Kind::kFp8 && consumer.w.codes.kind == Kind::kFp8;
  if (!is_fp8 || !producer.activation.is_gated || main_loop_of(producer) == MainLoop::kDequant) return false;
  const Scaling scaling = hopper_input_scaling(consumer);
  return scaling == Scaling::kStatic || (scaling == Scaling::kGroup && main_loop_of(producer) == MainLoop::kBlockwise);
}

Eviction hopper_input_eviction(const GemmProblem& problem, const Heuristics& tuned) {
  const Rows& rows = problem.rows;
  if (rows.layout != RowLayout::kGathered || hopper_permutes_input(problem, tuned)) return Eviction::kUnchanged;
  const bool fits = rows.tokens * input_row_bytes(problem) <= tuned.l2_kept_bytes;
  return rows.top_k > 1 && fits ? Eviction::kLast : Eviction::kUnchanged;
}

sm90::Config configure_hopper(const GemmProblem& problem, const TablePlan& table, const Target& target) {
  const int block_m = std::min(table.block_m, kMaxBlockM);
  const int cluster_size = table.block_m / block_m;
  const int n_tiles = ceil_div(problem.w.n, kBlockN);
  const int num_clusters = std::min<int64_t>(target.device.num_sms / cluster_size, int64_t(table.max_tiles) * n_tiles);
  const int tiles_in_l2 = target.tuned.l2_group_bytes / input_row_bytes(problem) / table.block_m;
  return {
      .main_loop = main_loop_of(problem),
      .num_blocks = num_clusters * cluster_size,
      .block_m = block_m,
      .cluster_size = cluster_size,
      .max_group_m = std::max({tiles_in_l2, num_clusters / n_tiles, 1}),
  };
}

}  // namespace moe::plan
