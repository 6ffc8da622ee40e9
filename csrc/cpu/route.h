// The router's top-k, as `route` defines it in docs/ops.md.
#pragma once
#include "gemm.h"

namespace moe::cpu {

struct Routing {
  int top_k;
  bool is_softmax;  // or else sigmoid
  bool renormalize;
  int num_groups, top_groups;
  float scale;
  Tensor selection_bias;
};

// Fills float32 weights and int32 ids, both [tokens, top_k].
void route(const Context& context, const Routing& routing, const Tensor& logits, const Tensor& weights,
           const Tensor& ids);

}  // namespace moe::cpu
