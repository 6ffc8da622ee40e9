// Dequantisation one weight at a time, for what the policies cannot read: any strides, and groups that cut a step.
#pragma once
#include "formats.h"

namespace moe::cpu {
namespace {

// Input 8r + 2t + p of a step is nibble 4p + r of word t.
MOE_INLINE int nibble_at(const Tensor& values, const char* row, uint64_t k) {
  const char* word = row + k / kStep * values.stride[2] + k % 8 / 2 * values.stride[3];
  const int nibble = 4 * (k % 2) + k % kStep / 8;
  return read<uint32_t>(word) >> 4 * nibble & 15;
}

MOE_INLINE float code_at(const Weight& weight, const char* row, int64_t k) {
  if (weight.kind == Kind::kInt8) return int8_t(row[k * weight.values.stride[2]]);
  if (weight.kind == Kind::kFp8) return e4m3_value(uint8_t(row[k * weight.values.stride[2]]));
  const int nibble = nibble_at(weight.values, row, k);
  return weight.kind == Kind::kInt4 ? nibble : kE2m1[nibble];
}

float scale_at(const Weight& weight, int64_t expert, int64_t n, int64_t group) {
  if (weight.block_rows) return read<float>(weight.scale.at(expert, n / weight.block_rows, group));
  const char* source = weight.scale.at(expert, group, n);
  if (weight.kind == Kind::kMxfp4) return e8m0_value(uint8_t(*source));
  if (weight.kind == Kind::kNvfp4) return e4m3_value(uint8_t(*source));
  float scale;
  load_row(source, weight.scale.dtype, 0, 1, &scale);
  return scale;
}

void dequantise_scalars(const Weight& weight, const Tile& tile, int row, int64_t first_k, int count, float* out) {
  const int64_t n = tile.bands[0].first_n + row;
  const char* codes = weight.values.at(tile.expert, n);
  for (int i = count; i % kStep; ++i) out[i] = 0;
  if (weight.kind == Kind::kDense) {
    const int64_t stride = weight.values.stride[2];
    return load_row(codes + first_k * stride, weight.values.dtype, stride, count, out);
  }
  const int default_zero = weight.kind == Kind::kInt4 ? kDefaultZero : 0;
  const int64_t end_k = first_k + count;
  for (int64_t k = first_k, group = k / weight.group_size; k < end_k; ++group) {
    const float scale = scale_at(weight, tile.expert, n, group);
    const float zero = weight.zp ? int8_t(*weight.zp.at(tile.expert, group, n)) : default_zero;
    for (const int64_t end = smaller(end_k, (group + 1) * weight.group_size); k < end; ++k) {
      out[k - first_k] = (code_at(weight, codes, k) - zero) * scale;
    }
  }
}

}  // namespace
}  // namespace moe::cpu
