// Which family of kernels serves a call. Near each bound the two sides take the same time, so neither has a cliff.
#include <cmath>

#include "plan/kernels.h"

namespace moe::plan {
namespace {

// The Hopper kernel's tiles for each SM, if every expert that is likely to have a row has one M tile.
double hopper_waves(const Rows& rows, const WeightSpec& w, const Device& device) {
  const double busy_experts = w.num_experts * -std::expm1(-rows.per_expert);
  return busy_experts * ceil_div(w.n, kBlockN) / device.num_sms;
}

bool repays_hopper(const Rows& rows, const WeightSpec& first, double later_waves, bool is_gemv, const Target& target) {
  const Heuristics& tuned = target.tuned;
  const double waves = hopper_waves(rows, first, target.device);
  if (rows.per_expert > (waves >= 1 ? tuned.hopper_rows_if_full : tuned.hopper_rows_if_sparse)) return true;
  if (waves < tuned.hopper_min_waves || is_gemv) return false;
  // The streaming kernel would launch blocks for all the empty room.
  if (rows.layout == RowLayout::kMasked && rows.capacity > streaming_block_m(rows, tuned)) return true;
  return (waves + later_waves) * first.bits() >= tuned.hopper_min_wave_bits;
}

// The Hopper kernel does not split K, so a small GEMM would leave most SMs idle.
bool dense_repays_hopper(const GemmProblem& problem, const Target& target) {
  const int tokens = problem.rows.tokens;
  const double tiles = double(ceil_div(tokens, kMinBlockM)) * ceil_div(problem.w.n, kBlockN);
  return tokens > target.tuned.dense_streaming_tokens &&
         tiles > target.tuned.dense_streaming_waves * target.device.num_sms;
}

template <class Problem>
Choice choose_family(const Problem& problem, bool is_worth_hopper, const Target& target) {
  const Reason no_streaming = declines(Family::kStreaming, problem, target);
  const Reason no_hopper = declines(Family::kHopper, problem, target);
  if (no_streaming && no_hopper) {
    const bool is_one_cause = no_streaming == no_hopper;
    return {Family::kTriton,
            "the CUDA kernels decline: " +
                (is_one_cause ? *no_hopper : *no_streaming + " (streaming), and " + *no_hopper + " (Hopper)")};
  }
  if (no_streaming) return {Family::kHopper, "the streaming kernel declines: " + *no_streaming};
  if (no_hopper && problem.rows.per_expert > target.tuned.max_streaming_rows)
    return {Family::kTriton, "each expert has many tokens, and " + *no_hopper};
  if (no_hopper) return {Family::kStreaming, "each expert has few tokens, so reading the weights is all the work"};
  if (is_worth_hopper) return {Family::kHopper, "there is enough work to keep its pipeline full"};
  return {Family::kStreaming, "there is so little work that the Hopper kernel would not repay its start"};
}

}  // namespace

Choice choose(const GemmProblem& problem, const Target& target) {
  const bool is_worth_hopper = problem.rows.layout == RowLayout::kDense
                                   ? dense_repays_hopper(problem, target)
                                   : repays_hopper(problem.rows, problem.w, 0, false, target);
  return choose_family(problem, is_worth_hopper, target);
}

Choice choose(const ExpertsProblem& problem, const Target& target) {
  const double later_waves = hopper_waves(problem.rows, problem.w2, target.device);
  const bool is_worth_hopper =
      repays_hopper(problem.rows, problem.w1, later_waves, prefers_gemv(problem, target), target);
  return choose_family(problem, is_worth_hopper, target);
}

}  // namespace moe::plan
