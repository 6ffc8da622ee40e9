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
  if (rows.layout == RowLayout::kMasked && rows.capacity > streaming_block_m(rows, first, target)) return true;
  return (waves + later_waves) * first.bits() >= tuned.hopper_min_wave_bits;
}

// The Ampere and Hopper kernels take a second launch to split K, which a small GEMM does not repay.
bool dense_fills_sms(const GemmProblem& problem, const Target& target) {
  const int tokens = problem.rows.tokens;
  const double tiles = double(ceil_div(tokens, kMinBlockM)) * ceil_div(problem.w.n, kBlockN);
  return tokens > target.tuned.dense_streaming_tokens &&
         tiles > target.tuned.dense_streaming_waves * target.device.num_sms;
}

// Where Triton reaches tensor cores that are at least twice as fast as the Ampere kernel's.
Reason why_triton(const WeightSpec& w, const Device& device) {
  const int first_with_8_bits = w.codes.is_integer ? 80 : 89;
  if (w.input_scaling != Scaling::kNone && device.capability >= first_with_8_bits)
    return "Triton multiplies this format in 8 bits";
  if (!w.is_quantized() && device.capability >= 90 && device.capability < 120)
    return "Triton uses this GPU's own matrix instructions";
  return {};
}

template <class Problem>
Choice choose_family(const Problem& problem, const WeightSpec& w, bool has_many_rows, const Target& target) {
  const Family tiled = target.device.has_hopper_kernels ? Family::kHopper : Family::kAmpere;
  const Reason no_streaming = declines(Family::kStreaming, problem, target);
  if (!no_streaming && !has_many_rows)
    return {Family::kStreaming, "each expert has few tokens, so reading the weights is all the work"};

  const std::string cause = no_streaming ? "the streaming kernel declines: " + *no_streaming : "there are many tokens";
  if (const Reason no_tiled = declines(tiled, problem, target))
    return {Family::kTriton,
            no_tiled == no_streaming ? "the CUDA kernels decline: " + *no_tiled : cause + ", and " + *no_tiled};
  if (const Reason reason = why_triton(w, target.device); reason && tiled == Family::kAmpere)
    return {Family::kTriton, cause + ", and " + *reason};
  return {tiled, cause};
}

bool has_many_rows(const Rows& rows, const WeightSpec& first, double later_waves, bool is_gemv, const Target& target) {
  if (target.device.has_hopper_kernels) return repays_hopper(rows, first, later_waves, is_gemv, target);
  const Heuristics& tuned = target.tuned;
  return rows.per_expert > (first.is_quantized() ? tuned.max_streaming_rows : tuned.max_streaming_rows_16_bits);
}

}  // namespace

Choice choose(const GemmProblem& problem, const Target& target) {
  const bool is_dense = problem.rows.layout == RowLayout::kDense;
  const bool is_large =
      is_dense ? dense_fills_sms(problem, target) : has_many_rows(problem.rows, problem.w, 0, false, target);
  return choose_family(problem, problem.w, is_large, target);
}

Choice choose(const ExpertsProblem& problem, const Target& target) {
  const double later_waves = hopper_waves(problem.rows, problem.w2, target.device);
  const bool is_large = has_many_rows(problem.rows, problem.w1, later_waves, prefers_gemv(problem, target), target);
  return choose_family(problem, problem.w1, is_large, target);
}

}  // namespace moe::plan
