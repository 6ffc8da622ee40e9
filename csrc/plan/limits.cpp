// What the CUDA kernels need of a call. They check nothing themselves.
#include <algorithm>
#include <bit>

#include "plan/plan.h"

namespace moe::plan {
namespace {

constexpr int kSizeMultiple = 32;                       // of N and K: the packed layout's run of codes
constexpr int64_t kMaxRowStride = 1 << 22;              // the streaming kernel steps over rows in 32 bits
constexpr int kMaxN = 1 << 20;                          // N tiles are a grid's last axis, and are divided in float32
constexpr int64_t kMaxInputVectors = int64_t(1) << 32;  // of 16 bytes, which the tiled kernels' gathers count

using std::to_string;

Reason format_problem(const WeightSpec& w) {
  if (w.perm_parts) return "has its inputs reordered";
  if (w.has_bias && w.bias_dtype == DType::kFp64) return "has a float64 bias";
  if (w.block_rows && (w.block_rows != kFp8Block || w.group_size != kFp8Block))
    return "has blocks of " + to_string(w.block_rows) + "x" + to_string(w.group_size) + ", not 128x128";
  if (w.codes.is_integer && w.group_size) {
    if (w.group_size < kSizeMultiple || !std::has_single_bit(unsigned(w.group_size)))
      return "has groups of " + to_string(w.group_size) + ", which is not a power of two from 32";
    if (!is_16_bit(w.scale_dtype)) return "has group scales in torch.float32, not in 16 bits";
  }
  return {};
}

Reason layout_problem(const WeightSpec& w) {
  const int element_bytes = w.bits() == 4 ? sizeof(int32_t) : w.bits() / 8;
  if (w.column_stride != element_bytes) return "is transposed or strided: its rows are not contiguous";
  if (w.alignment < 16 || !w.expert_stride || w.expert_stride % 16 || !w.row_stride || w.row_stride % 16)
    return "has rows that do not start at distinct multiples of 16 bytes";
  if (w.row_stride >= kMaxRowStride || w.n >= kMaxN) return "has rows that lie 4 MiB apart, or a million of them";
  if (!w.has_dense_terms) return "has a scale, zero point or bias that is not contiguous and aligned";
  return {};
}

Reason family_problem(Family family, DType dtype, bool batch_invariant, const Device& device) {
  if (!is_16_bit(dtype)) return std::string("activations are torch.") + (dtype == DType::kFp32 ? "float32" : "float64");
  if (dtype == DType::kBf16 && device.architecture < 80)
    return "the kernels that run here are for Turing, which has no bfloat16 instructions";
  if (Reason reason = lacks(family, device)) return reason;
  if (family == Family::kStreaming && batch_invariant) return "the order of its sums depends on the batch";
  return {};
}

Reason size_problem(int num_experts, int first, int second, int64_t input_values) {
  if (first % kSizeMultiple || second % kSizeMultiple)
    return "sizes " + to_string(first) + " and " + to_string(second) + " are not both multiples of 32";
  if (num_experts > kMaxExperts) return "there are more than " + to_string(kMaxExperts) + " experts";
  if (input_values / 8 >= kMaxInputVectors) return "a GEMM's input has 64 GiB or more";
  return {};
}

}  // namespace

Reason lacks(Family family, const Device& device) {
  if (family == Family::kHopper && !device.has_hopper_kernels)
    return device.capability == 90 ? "the extension was built without sm_90a" : "the GPU is not a Hopper";
  if (family == Family::kAmpere && device.architecture < 80) return "the kernels that run here are for Turing";
  return {};
}

Reason weight_problem(const WeightSpec& w) {
  const Reason reason = format_problem(w);
  return reason ? reason : layout_problem(w);
}

Reason declines(Family family, const GemmProblem& problem, const Target& target) {
  const WeightSpec& w = problem.w;
  if (Reason reason = family_problem(family, problem.dtype, problem.batch_invariant, target.device)) return reason;
  if (Reason reason = size_problem(w.num_experts, w.n, w.k, int64_t(problem.rows.tokens) * w.k)) return reason;
  if (Reason reason = weight_problem(w)) return "the weight " + *reason;
  return {};
}

Reason declines(Family family, const ExpertsProblem& problem, const Target& target) {
  const WeightSpec& w1 = problem.w1;
  const WeightSpec& w2 = problem.w2;
  if (Reason reason = family_problem(family, problem.dtype, problem.batch_invariant, target.device)) return reason;
  const int64_t input_values = std::max(int64_t(problem.rows.tokens) * w1.k, int64_t(problem.rows.count()) * w2.k);
  if (Reason reason = size_problem(w1.num_experts, w1.k, w2.k, input_values)) return reason;
  if (Reason reason = weight_problem(w1)) return "w1 " + *reason;
  if (Reason reason = weight_problem(w2)) return "w2 " + *reason;
  if (family == Family::kStreaming && problem.saves) return "it cannot save what gradients need";
  return {};
}

}  // namespace moe::plan
