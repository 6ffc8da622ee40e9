// `fused_experts` and `fused_moe`, from the grouped GEMM.
#pragma once
#include <optional>

#include "gemm.h"
#include "route.h"

namespace moe::cpu {

struct Mlp {
  Weight w1, w2;
  Activation activation;
};

struct Experts {
  Tensor x;
  Mlp mlp;
  Tensor topk_weights, topk_ids, expert_map;
  bool weight_on_input;
  double rows_per_expert;  // as the shapes predict
};

struct Moe {
  Experts experts;  // whose topk_weights and topk_ids are outputs
  Weight router;
  Routing routing;
  std::optional<Mlp> shared;
  std::optional<Weight> shared_gate;
};

// `out` may be x. `saved`, if given, takes the pre-activations of each pair, numbered token * top_k + j.
void fused_experts(const Context& context, const Experts& experts, const Tensor& out, const Tensor& saved);

void fused_moe(const Context& context, const Moe& moe, const Tensor& out, const Tensor& logits);

}  // namespace moe::cpu
