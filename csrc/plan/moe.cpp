// A whole layer: the router's GEMM, top-k, the routed experts, and a shared expert as two dense GEMMs.
//
//   router GEMM - top-k ------ routed experts' first kernel - the rest of them, whose last adds the shared result
//              \ shared up  /\ shared down                 /
//
// All are on one stream. The shared GEMMs need nothing from the kernel before them, so they run beside it.
// A caller that has routed already gets the same without the router.
#include "plan/kernels.h"

namespace moe::plan {
namespace {

std::pair<GemmProblem, GemmProblem> shared_gemms(const MoeProblem& problem) {
  const int tokens = problem.experts.rows.tokens;
  const DType dtype = problem.experts.dtype;
  const Rows rows{
      .layout = RowLayout::kDense, .tokens = tokens, .top_k = 1, .per_expert = 1. * tokens, .is_sorted = true};
  return {{.rows = rows, .w = problem.shared->w1, .dtype = dtype, .activation = problem.shared->activation},
          {.rows = rows, .w = problem.shared->w2, .dtype = dtype}};
}

// The Hopper kernel takes whole SMs, so it cannot run beside another.
Family shared_family(const GemmProblem& problem, const Target& target) {
  const bool is_small = problem.rows.tokens <= target.tuned.shared_streaming_tokens;
  return is_small && !declines(Family::kStreaming, problem, target) ? Family::kStreaming
                                                                    : choose(problem, target).family;
}

// With `runs_beside`, the previous kernel is one of this call's, and does not write the input.
SingleGemmPlan plan_shared(GemmProblem problem, bool runs_beside, const Target& target, Workspace& workspace) {
  const Family family = shared_family(problem, target);
  if (family == Family::kStreaming && runs_beside) problem.dependency = Dependency::kNothing;
  return plan_gemm(family, problem, target, workspace);
}

Reason router_problem(const RouterProblem& router, const ExpertsProblem& experts, const Heuristics& tuned) {
  if (experts.rows.tokens > tuned.fused_router_tokens) return "cuBLAS is the faster router for so many tokens";
  if (router.dtype != experts.dtype) return "the router has another type than the hidden states";
  if (router.bias_dtype == DType::kFp64 || router.selection_bias_dtype == DType::kFp64) return "a bias is float64";
  if (router.num_columns() > router::kMaxColumns || router.rule.top_k > router::kMaxTopK ||
      router.rule.num_groups > router::kMaxGroups)
    return "one block cannot hold the router's experts, picks or groups";
  return {};
}

RouterPlan plan_router(const RouterProblem& problem, size_t tokens, const Target& target, Workspace& workspace) {
  const int num_columns = problem.num_columns();
  const int num_splits = ceil_div(problem.k, router::kSplitK);
  const int small_tiles = ceil_div(tokens, router::kSmallBlockM) * ceil_div(num_columns, router::kSmallBlockN);
  return {
      .problem = problem,
      .config = {.has_large_tiles =
                     small_tiles * num_splits > target.tuned.router_blocks_per_sm * target.device.num_sms},
      .partial_logits = workspace.reserve(sizeof(float) * num_splits * tokens * num_columns),
      .gates = workspace.reserve(sizeof(float) * tokens * problem.has_gate),
  };
}

}  // namespace

Reason declines(Family family, const MoeProblem& problem, const Target& target) {
  if (Reason reason = declines(family, problem.experts, target)) return reason;
  if (problem.router)
    if (Reason reason = router_problem(*problem.router, problem.experts, target.tuned)) return reason;
  if (!problem.shared) return {};
  const auto [up, down] = shared_gemms(problem);
  if (shared_family(up, target) == Family::kTriton || shared_family(down, target) == Family::kTriton)
    return "the shared expert needs Triton";
  return {};
}

MoePlan plan_moe(Family family, const MoeProblem& problem, const Target& target, Workspace& workspace) {
  const size_t tokens = problem.experts.rows.tokens;
  MoePlan plan{.experts = plan_experts(family, problem.experts, target, workspace)};
  if (problem.router) plan.router = plan_router(*problem.router, tokens, target, workspace);
  if (problem.shared) {
    const auto [up, down] = shared_gemms(problem);
    plan.shared = {
        .up = plan_shared(up, problem.router.has_value(), target, workspace),
        .down = plan_shared(down, true, target, workspace),
        .hidden = workspace.reserve(kValueBytes * tokens * down.w.k),
        .result = workspace.reserve(kValueBytes * tokens * down.w.n),
    };
  }
  return plan;
}

}  // namespace moe::plan
