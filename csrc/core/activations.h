// The activations, by their properties. A gated one is
//
//   function(min(gate, gate_limit)) * (clamp(up, -limit, limit) + shift)
#pragma once
#include <limits>
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/types.h"

namespace moe {

// kSwish is x * sigmoid(alpha * x).
enum class Function { kIdentity, kRelu2, kSwish, kGelu, kGeluTanh };

constexpr float kNoLimit = std::numeric_limits<float>::infinity();

struct Activation {
  Function function = Function::kIdentity;
  bool is_gated = false;
  bool interleaved = false;  // the weight's rows alternate gate and up, where otherwise all gate rows come first
  float alpha = 1.f;
  float gate_limit = kNoLimit;
  float limit = kNoLimit;
  float shift = 0.f;

  MOE_HOST_DEVICE bool has_halves() const { return is_gated && !interleaved; }
};

inline Function function_named(std::string_view name) {
  if (name == "silu") return Function::kSwish;
  if (name == "gelu") return Function::kGelu;
  if (name == "gelu_tanh") return Function::kGeluTanh;
  if (name == "relu2") return Function::kRelu2;
  throw std::invalid_argument("csrc/core/activations.h has no function '" + std::string(name) + "'");
}

}  // namespace moe
