// What the Ampere and Hopper kernels' plans share, and the little more that the Ampere kernel needs.
#include "plan/kernels.h"

namespace moe::plan {

// The rows are known, so this is the M tile whose waves end first.
int dense_block_m(const GemmProblem& problem, const Target& target) {
  auto cost = [&](int block_m) {
    const int64_t tiles = int64_t(ceil_div(problem.rows.tokens, block_m)) * ceil_div(problem.w.n, kBlockN);
    const int64_t waves = (tiles - 1) / target.device.num_sms + 1;
    return waves * (block_m + target.tuned.dense_tile_overhead);
  };
  int best = kMinBlockM;
  for (int block_m = 2 * kMinBlockM; block_m <= kMaxBlockM; block_m *= 2)
    if (cost(block_m) < cost(best)) best = block_m;
  return best;
}

// Its stages have one size, and a short tile costs only what it holds.
int ampere_block_m(const GemmProblem& problem, const Target& target) {
  return problem.rows.layout == RowLayout::kDense ? dense_block_m(problem, target) : kMaxBlockM;
}

sm80::Config configure_ampere(const TablePlan& table, const Heuristics& tuned) {
  return {.block_m = table.block_m, .max_group_m = tuned.ampere_group_m};
}

}  // namespace moe::plan
