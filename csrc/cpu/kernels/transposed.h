// The main loop for dense weights that are stored [K, N], as gpt-oss's and Llama 4's are in transformers.
//
// Lanes run along N, and inputs are broadcast. A slice of K is swept across the band in strips, and the sums wait in
// memory between slices. Each sum takes its terms in the order of k, whatever the number of tokens.
#pragma once
#include "rows.h"

namespace moe::cpu {
namespace {

constexpr int kShortSliceK = 16;  // for few tokens: the next slice is prefetched into L1
constexpr int kLongSliceK = 64;   // for many: it repays loading and storing the sums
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
  int64_t ahead;  // of the weights to prefetch, or 0
};

template <DType kDType, int kTokens = kStripM>
void multiply_strip(const Strip& strip, int tokens) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_strip<kDType, kTokens - 1>(strip, tokens);
  }
  const auto [w, w_stride, count, x, x_stride, sums, sums_stride, ahead] = strip;
  Vec left[kTokens];
  Vec right[kTokens];
  MOE_UNROLL
  for (int m = 0; m < kTokens; ++m) {
    left[m] = load(sums + m * sums_stride);
    right[m] = load(sums + m * sums_stride + kLanes);
  }
  for (int k = 0; k < count; ++k) {
    if (ahead) prefetch(w, k * w_stride + ahead);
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

// Copies a strip of `columns` as floats, with zeros for the columns past them.
template <DType kDType>
void widen_strip(const char* w, int64_t w_stride, int count, int columns, float* panel) {
  for (int k = 0; k < count; ++k, w += w_stride, panel += kStripN) {
    prefetch(w, 2 * kCacheLine);
    if (columns >= kStripN) {
      write(panel, widen(w, kDType));
      write(panel + kLanes, widen(w + kLanes * bytes_of(kDType), kDType));
    } else {
      std::memset(panel, 0, kStripN * sizeof(float));
      load_row(w, kDType, bytes_of(kDType), columns, panel);
    }
  }
}

// sums is [tile.m, sums_stride], and zero.
template <DType kDType>
void multiply_transposed(const Weight& weight, const Tile& tile, float* sums, int64_t sums_stride) {
  const Band& band = tile.bands[0];
  const bool is_few = tile.m <= kStripM;
  const int slice_k = is_few ? kShortSliceK : kLongSliceK;
  alignas(kCacheLine) float panel[kLongSliceK * kStripN];
  for (int64_t first_k = 0; first_k < weight.k; first_k += slice_k) {
    for (int n = 0; n < band.rows; n += kStripN) {
      Strip strip{.w = weight.values.at(tile.expert, band.first_n + n, first_k),
                  .w_stride = weight.values.stride[2],
                  .k = int(smaller(slice_k, weight.k - first_k)),
                  .x = tile.x + first_k,
                  .x_stride = tile.x_stride,
                  .sums = sums + n,
                  .sums_stride = sums_stride};
      if (is_few && n + kStripN <= band.rows) {
        strip.ahead = kShortSliceK * strip.w_stride;
        multiply_strip<kDType>(strip, tile.m);
        continue;
      }
      widen_strip<kDType>(strip.w, strip.w_stride, strip.k, band.rows - n, panel);
      strip.w = reinterpret_cast<const char*>(panel);
      strip.w_stride = kStripN * sizeof(float);
      for (int token = 0; token < tile.m; token += kStripM) {
        multiply_strip<DType::kFp32>(strip, tile.m - token);
        strip.x += kStripM * tile.x_stride;
        strip.sums += kStripM * sums_stride;
      }
    }
  }
}

}  // namespace
}  // namespace moe::cpu
