// The main loop for many tokens, where arithmetic is all the work.
//
// A panel of 8 rows by 512 inputs is dequantised into L1, and a micro-kernel multiplies 4 of its rows by kMicroM
// tokens. Lanes run along K, as in the streaming loop. That costs a sum across lanes for each panel, but nothing is
// transposed, and an expert's tokens need no padding. A sum's order does not depend on the number of tokens.
#pragma once
#include "formats.h"

namespace moe::cpu {
namespace {

constexpr int kMicroN = 4;
constexpr int kPanelRows = 8;
constexpr int kPanelK = 512;
constexpr int kPanelStride = kPanelK + kCacheLine / sizeof(float);  // keeps its rows in different sets of L1
static_assert(kBandRows % kPanelRows == 0 && kPanelRows % kMicroN == 0 && kPanelK % kStep == 0);

// Writes `count` weights of a tile's row from `first_k` on, and finite values up to the end of their last step.
using Dequantise = void (*)(const Weight& weight, const Tile& tile, int row, int64_t first_k, int count, float* out);

template <class Format>
void dequantise_steps(const Weight& weight, const Tile& tile, int row, int64_t first_k, int count, float* out) {
  const Staged staged(weight, tile);
  const char* codes = weight.values.at(tile.expert, tile.bands[0].first_n + row);
  const auto dequantise = [&](const char* p, int64_t step) __attribute__((always_inline)) {
    const int64_t index = staged.index_of(step) + row;
    Vec w[kStepVectors];
    Format::decode(p, staged, index, w);
    MOE_UNROLL
    for (int v = 0; v < kStepVectors; ++v) {
      if (Format::kScalesPerStep) w[v] *= scale_of<Format>(staged, index, v);
    }
    MOE_UNROLL
    for (int v = 0; v < kStepVectors; ++v) write(out + v * kLanes, w[v]);
    out += kStep;
  };
  const int rest = Format::kIsPacked ? 0 : count % kStep;
  const int64_t end = ceil_div(first_k + count - rest, kStep);
  for (int64_t step = first_k / kStep; step < end; ++step) dequantise(codes + step * Format::kStepBytes, step);
  if (rest) {
    char padded[Format::kStepBytes] = {};
    std::memcpy(padded, codes + end * Format::kStepBytes, rest * Format::kStepBytes / kStep);
    dequantise(padded, end);
  }
}

template <int kTokens>
void multiply_panel(const float* panel, const float* x, int64_t x_stride, int count, float* sums) {
  Vec accumulators[kTokens][kMicroN] = {};
#pragma GCC unroll 2
  for (int k = 0; k < count; k += kLanes) {
    Vec inputs[kTokens];
    MOE_UNROLL
    for (int m = 0; m < kTokens; ++m) inputs[m] = load(x + m * x_stride + k);
    MOE_UNROLL
    for (int r = 0; r < kMicroN; ++r) {
      const Vec w = load(panel + r * kPanelStride + k);
      MOE_UNROLL
      for (int m = 0; m < kTokens; ++m) accumulators[m][r] = fma(w, inputs[m], accumulators[m][r]);
    }
  }
  MOE_UNROLL
  for (int m = 0; m < kTokens; ++m) {
    const Vec* of_token = accumulators[m];
    float* target = sums + m * kStagedRows;
    write(target, read<Quad>(target) + sum_lanes(of_token[0], of_token[1], of_token[2], of_token[3]));
  }
}

template <int kTokens = kMicroM>
MOE_INLINE void multiply_panel(int tokens, const float* panel, const float* x, int64_t x_stride, int count,
                               float* sums) {
  if constexpr (kTokens > 1) {
    if (tokens < kTokens) return multiply_panel<kTokens - 1>(tokens, panel, x, x_stride, count, sums);
  }
  multiply_panel<kTokens>(panel, x, x_stride, count, sums);
}

// sums is [tile.m, kStagedRows]. `row_bytes` of each row of the next tile are prefetched, a little before each
// call of the micro-kernel, so that memory works while the FMAs do.
void multiply_blocked(const Weight& weight, const Tile& tile, Dequantise dequantise, int64_t row_bytes, float* sums) {
  const char* first = weight.values.at(tile.expert, tile.bands[0].first_n);
  const int64_t calls = kBandRows / kMicroN * ceil_div(weight.k, kPanelK) * ceil_div(tile.m, kMicroM);
  const int64_t bytes_per_call = round_up(ceil_div(kBandRows * row_bytes, calls), kCacheLine);
  int64_t ahead = kBandRows * row_bytes;

  std::memset(sums, 0, tile.m * kStagedRows * sizeof(float));
  alignas(kCacheLine) float panel[kPanelRows * kPanelStride];
  for (int64_t first_k = 0; first_k < weight.k; first_k += kPanelK) {
    const int count = smaller(kPanelK, weight.k - first_k);
    for (int first_row = 0; first_row < tile.bands[0].rows; first_row += kPanelRows) {
      const int rows = smaller(kPanelRows, round_up(tile.bands[0].rows - first_row, kMicroN));
      for (int r = 0; r < rows; ++r) {
        dequantise(weight, tile, smaller(first_row + r, tile.bands[0].rows - 1), first_k, count,
                   panel + r * kPanelStride);
      }
      for (int token = 0; token < tile.m; token += kMicroM) {
        for (int r = 0; r < rows; r += kMicroN) {
          const int64_t end = smaller(ahead + bytes_per_call, 2 * kBandRows * row_bytes);
          for (; ahead < end; ahead += kCacheLine) prefetch(first, ahead);
          multiply_panel(tile.m - token, panel + r * kPanelStride, tile.x + token * tile.x_stride + first_k,
                         tile.x_stride, round_up(count, kStep), sums + token * kStagedRows + first_row + r);
        }
      }
    }
  }
}

}  // namespace
}  // namespace moe::cpu
