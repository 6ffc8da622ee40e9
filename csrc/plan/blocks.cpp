// What the Ampere and Hopper kernels' plans share, and the little more that the Ampere kernel needs.
#include <algorithm>

#include "plan/kernels.h"

namespace moe::plan {
namespace {

// Each split must be a weight of its own, with whole groups and no scale that it shares with another split.
bool can_split(const GemmProblem& problem, int split_k) {
  const WeightSpec& w = problem.w;
  const bool shares_terms = w.block_rows || (w.has_zeros && !w.group_size);
  return !problem.batch_invariant && !shares_terms && w.k % (split_k * std::max(kSplitGrain, w.group_size)) == 0;
}

}  // namespace

// The rows are known, so this is the tiling whose waves end first.
BlockTiling dense_tiling(const GemmProblem& problem, bool may_split_k, const Target& target) {
  const Heuristics& tuned = target.tuned;
  auto cost = [&](BlockTiling tiling) {
    const auto [block_m, split_k] = tiling;
    const int64_t tiles = int64_t(ceil_div(problem.rows.tokens, block_m)) * ceil_div(problem.w.n, kBlockN) * split_k;
    const int64_t waves = (tiles - 1) / target.device.num_sms + 1;
    const double tile_cost = double(problem.w.k) / kSplitGrain / split_k * (block_m + tuned.dense_tile_overhead);
    if (split_k == 1) return waves * tile_cost;
    return waves * (tile_cost + block_m * tuned.dense_split_token_cost) + tuned.dense_split_overhead;
  };
  BlockTiling best{kMinBlockM, 1};
  for (int split_k = 1; split_k <= kMaxSplitK; ++split_k) {
    if (split_k > 1 && !(may_split_k && can_split(problem, split_k))) continue;
    for (int block_m = kMinBlockM; block_m <= kMaxBlockM; block_m *= 2)
      if (cost({block_m, split_k}) < cost(best)) best = {block_m, split_k};
  }
  return best;
}

sm80::Config configure_ampere(const TablePlan& table, const Heuristics& tuned) {
  return {.block_m = table.block_m, .max_group_m = tuned.ampere_group_m};
}

}  // namespace moe::plan
