// A whole layer: the router's GEMM, top-k, the routed experts, and a shared expert as two dense GEMMs.
//
//   router GEMM - top-k ------ routed experts' first kernel - the rest of them, whose last adds the shared result
//              \ shared up  /\ shared down                 /
//
// All are on one stream. The shared GEMMs need nothing from the kernel before them, so they run beside it.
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

SingleGemmPlan plan_shared(GemmProblem problem, const Target& target, Workspace& workspace) {
  const Family family = shared_family(problem, target);
  if (family == Family::kStreaming) problem.dependency = Dependency::kNothing;
  return plan_gemm(family, problem, target, workspace);
}

}  // namespace

Reason declines(Family family, const MoeProblem& problem, const Target& target) {
  const RouterProblem& router = problem.router;
  if (Reason reason = declines(family, problem.experts, target)) return reason;
  if (problem.experts.rows.tokens > target.tuned.fused_router_tokens)
    return "cuBLAS is the faster router for so many tokens";
  if (router.dtype != problem.experts.dtype) return "the router has another type than the hidden states";
  if (router.bias_dtype == DType::kFp64 || router.selection_bias_dtype == DType::kFp64) return "a bias is float64";
  if (router.num_columns() > router::kMaxColumns || router.rule.top_k > router::kMaxTopK ||
      router.rule.num_groups > router::kMaxGroups)
    return "one block cannot hold the router's experts, picks or groups";
  if (!problem.shared) return {};
  const auto [up, down] = shared_gemms(problem);
  if (shared_family(up, target) == Family::kTriton || shared_family(down, target) == Family::kTriton)
    return "the shared expert needs Triton";
  return {};
}

MoePlan plan_moe(Family family, const MoeProblem& problem, const Target& target, Workspace& workspace) {
  const size_t tokens = problem.experts.rows.tokens;
  const int hidden = problem.experts.w1.k;
  const int num_columns = problem.router.num_columns();
  const int num_splits = ceil_div(hidden, router::kSplitK);
  const int small_tiles = ceil_div(tokens, router::kSmallBlockM) * ceil_div(num_columns, router::kSmallBlockN);

  MoePlan plan{.router = problem.router, .experts = plan_experts(family, problem.experts, target, workspace)};
  plan.router_config.has_large_tiles =
      small_tiles * num_splits > target.tuned.router_blocks_per_sm * target.device.num_sms;
  plan.partial_logits = workspace.reserve(sizeof(float) * num_splits * tokens * num_columns);
  if (problem.shared) {
    const auto [up, down] = shared_gemms(problem);
    plan.shared = {
        .up = plan_shared(up, target, workspace),
        .down = plan_shared(down, target, workspace),
        .hidden = workspace.reserve(kValueBytes * tokens * down.w.k),
        .result = workspace.reserve(kValueBytes * tokens * hidden),
        .gates = workspace.reserve(sizeof(float) * tokens),
    };
  }
  return plan;
}

}  // namespace moe::plan
