// Weight formats, and a stack of weights [experts, N, K] as the planner and the kernels see it. docs/formats.md gives
// each format's tensors.
#pragma once
#include <stdexcept>
#include <string>
#include <string_view>

#include "core/types.h"

namespace moe {

enum class Kind { kDense, kInt4, kInt8, kFp8, kMxfp4, kNvfp4 };

// How a GEMM's input may be quantised to 8 bits: with a stored scale, or one for each token or each group of K.
enum class Scaling { kNone, kStatic, kToken, kGroup };

constexpr int kFp8Block = 128;  // the block of block FP8 that the CUDA kernels take, and the group of Scaling::kGroup

// From this architecture one instruction turns two FP8 codes into float16, NaN included. Ada has it too, but runs the
// PTX of sm_80.
constexpr int kConvertsFp8From = 90;

struct CodeType {
  std::string_view name;
  Kind kind;
  int bits;         // 0: those of the activations
  bool is_integer;  // such codes may have zero points, and groups of any size
};

constexpr CodeType kCodeTypes[] = {
    {"dense", Kind::kDense, 0, false}, {"int4", Kind::kInt4, 4, true},    {"int8", Kind::kInt8, 8, true},
    {"fp8", Kind::kFp8, 8, false},     {"mxfp4", Kind::kMxfp4, 4, false}, {"nvfp4", Kind::kNvfp4, 4, false},
};

inline CodeType code_type(std::string_view name) {
  for (const CodeType& type : kCodeTypes)
    if (type.name == name) return type;
  throw std::invalid_argument("csrc/core/formats.h has no format '" + std::string(name) + "'");
}

inline Scaling scaling_named(std::string_view name) {
  if (name.empty()) return Scaling::kNone;
  if (name == "static") return Scaling::kStatic;
  if (name == "token" || name == "tensor") return Scaling::kToken;  // a scale for each token does no worse than one
  if (name == "group") return Scaling::kGroup;
  throw std::invalid_argument("csrc/core/formats.h has no activation scaling '" + std::string(name) + "'");
}

// Everything about a weight but its addresses.
struct WeightSpec {
  CodeType codes;
  int num_experts;
  int n;
  int k;
  int group_size;  // of K; 0 if a scale covers a whole row
  int block_rows;  // rows that share a scale in block FP8, and 0 otherwise
  Scaling input_scaling;
  DType scale_dtype;
  DType bias_dtype;
  int64_t expert_stride;  // in bytes, as are the next two
  int64_t row_stride;
  int64_t column_stride;  // between stored elements; 0 if the words of a packed row are not evenly spaced
  int alignment;          // of the first value, in bytes, up to 16
  bool has_zeros;
  bool has_bias;
  int perm_parts;        // blocks of rows that have an act-order of their own; 0 without one
  bool has_dense_terms;  // scales, zero points and bias are contiguous, and those that come by group are aligned

  bool is_quantized() const { return codes.bits != 0; }
  int bits() const { return is_quantized() ? codes.bits : 16; }  // beside 16-bit activations
};

// A weight's tensors. Those that it lacks are null.
struct WeightData {
  const char* values;
  const char* scale;
  const char* zp;
  const float* global_scale;
  const int32_t* perm;
  const float* input_scale;
  const char* bias;
};

}  // namespace moe
