// Runs a plan on one call's addresses.
#pragma once
#include "cuda/api.h"
#include "plan/plan.h"

namespace moe {

struct Context {
  char* workspace;
  Stream stream;

  template <class Value = char>
  Value* at(plan::Buffer buffer) const {
    return reinterpret_cast<Value*>(workspace + buffer);
  }
};

struct GemmArguments {
  const char* x;
  WeightData w;
  const int* offsets;
  const int* order;
  char* out;
};

struct ExpertsArguments {
  const char* x;
  WeightData w1;
  WeightData w2;
  TopK topk;          // in the gathered layout
  MaskedRows masked;  // in the masked one
  bool clears_padding;
  char* saved;
  Addend addend;
  char* out;
};

struct MoeArguments {
  ExpertsArguments experts;  // whose ids and weights the router writes first
  const char* router;
  const char* router_bias;
  const char* selection_bias;
  WeightData shared_w1;
  WeightData shared_w2;
  const char* shared_gate;
  char* logits;
  const float* gates;  // of the shared expert, if the caller has routed
};

void run_moe(const plan::MoePlan& plan, const MoeArguments& arguments, const Context& context);
FittedActivation fit(const Activation& activation);

void run_gemm(const plan::SingleGemmPlan& plan, const GemmArguments& arguments, const Context& context);
void run_experts(const plan::ExpertsPlan& plan, const ExpertsArguments& arguments, const Context& context);

}  // namespace moe
