// The main loop for dense weights that are stored [K, N], as gpt-oss's and Llama 4's are in transformers.
//
// Lanes run along N, and inputs are broadcast. A slice of 16 values of k is swept across the tile, with the sums kept
// in the output between slices. Each sum takes its terms in the order of k, whatever the number of tokens.
#pragma once
#include "rows.h"

namespace moe::cpu {
namespace {

constexpr int kSliceK = 16;
constexpr int kStripN = 2 * kLanes;
constexpr int kStripM = 6;  // 12 accumulators, two vectors of weights and one input

struct Strip {
  const char* w;
  int64_t w_stride;
  int k;
  const float* x;
  int64_t x_stride;
  float* sums;
  int64_t sums_stride;
};

template <DType kDType, int kTokens = kStripM>
void multiply_strip(const Strip& strip, int tokens) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_strip<kDType, kTokens - 1>(strip, tokens);
  }
  const auto [w, w_stride, count, x, x_stride, sums, sums_stride] = strip;
  Vec left[kTokens];
  Vec right[kTokens];
  MOE_UNROLL
  for (int m = 0; m < kTokens; ++m) {
    left[m] = load(sums + m * sums_stride);
    right[m] = load(sums + m * sums_stride + kLanes);
  }
  for (int k = 0; k < count; ++k) {
    prefetch(w, (k + kSliceK) * w_stride);
    const Vec left_weights = widen(w + k * w_stride, kDType);
    const Vec right_weights = widen(w + k * w_stride + kLanes * bytes_of(kDType), kDType);
    MOE_UNROLL
    for (int m = 0; m < kTokens; ++m) {
      const Vec input = splat(x[m * x_stride + k]);
      left[m] = fma(left_weights, input, left[m]);
      right[m] = fma(right_weights, input, right[m]);
    }
  }
  MOE_UNROLL
  for (int m = 0; m < kTokens; ++m) {
    write(sums + m * sums_stride, left[m]);
    write(sums + m * sums_stride + kLanes, right[m]);
  }
}

// sums is [tile.m, sums_stride], and zero.
template <DType kDType>
void multiply_transposed(const Weight& weight, const Tile& tile, float* sums, int64_t sums_stride) {
  const int bytes = bytes_of(kDType);
  for (int64_t first_k = 0; first_k < weight.k; first_k += kSliceK) {
    const int count = smaller(kSliceK, weight.k - first_k);
    for (int n = 0; n < tile.bands[0].rows; n += kStripN) {
      const char* w = weight.values.at(tile.expert, tile.bands[0].first_n + n, first_k);
      int64_t w_stride = weight.values.stride[2];
      char padded[kSliceK][kStripN * sizeof(float)];
      if (tile.bands[0].rows - n < kStripN) {
        std::memset(padded, 0, sizeof padded);
        for (int k = 0; k < count; ++k) std::memcpy(padded[k], w + k * w_stride, (tile.bands[0].rows - n) * bytes);
        w = padded[0];
        w_stride = sizeof padded[0];
      }
      for (int token = 0; token < tile.m; token += kStripM) {
        const float* x = tile.x + token * tile.x_stride + first_k;
        float* strip_sums = sums + token * sums_stride + n;
        multiply_strip<kDType>({w, w_stride, count, x, tile.x_stride, strip_sums, sums_stride}, tile.m - token);
      }
    }
  }
}

}  // namespace
}  // namespace moe::cpu
