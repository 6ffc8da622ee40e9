// The rules for each family of kernels, from which the planner builds a call.
#pragma once
#include "plan/plan.h"

namespace moe::plan {

constexpr size_t kValueBytes = 2;  // of an activation

// streaming.cpp
bool prefers_gemv(const ExpertsProblem& problem, const Target& target);
gemv::Config configure_gemv(const GemmProblem& problem, const Target& target);
int streaming_block_m(const Rows& rows, const WeightSpec& w, const Target& target);
streaming::Config configure_streaming(const GemmProblem& problem, const TablePlan& table, const Target& target);

// blocks.cpp
struct BlockTiling {
  int block_m;
  int split_k;  // among blocks
};
BlockTiling dense_tiling(const GemmProblem& problem, bool may_split_k, const Target& target);
sm80::Config configure_ampere(const TablePlan& table, const Heuristics& tuned);

// hopper.cpp
Scaling hopper_input_scaling(const GemmProblem& problem);
BlockTiling hopper_dense_tiling(const GemmProblem& problem, const Target& target);
int hopper_block_m(const GemmProblem& first, const GemmProblem& second, const Target& target);
bool hopper_permutes_input(const GemmProblem& problem, const Heuristics& tuned);
bool hopper_quantizes_output(const GemmProblem& producer, const GemmProblem& consumer);
Eviction hopper_input_eviction(const GemmProblem& problem, const Heuristics& tuned);
sm90::Config configure_hopper(const GemmProblem& problem, const TablePlan& table, const Target& target);

}  // namespace moe::plan
