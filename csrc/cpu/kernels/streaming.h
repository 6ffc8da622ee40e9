// The main loop for few tokens, where reading the weights is all the work.
//
// A few rows are decoded in registers, a step at a time, and meet up to four tokens. Lanes run along K. A step's
// products are summed before their scale is applied, so a scale costs one FMA for 32 weights. More tokens take more
// passes over the tile, which is in cache by then. A sum's order does not depend on how many tokens share its pass.
#pragma once
#include "formats.h"

#ifndef SR
#define SR 4
#endif
#ifndef PD
#define PD 4096
#endif
#ifndef HINT
#define HINT 3
#endif
namespace moe::cpu {
namespace {

constexpr int kStreamingTokens = 4;

// The hardware's prefetcher stops at each page, and decoding leaves too few loads in flight without one. Rows follow
// each other in memory, so software prefetches run through them in order, at the pace of the loads and whole groups of
// rows ahead.
MOE_INLINE int64_t prefetch_distance(int64_t group_bytes) { return round_up(PD, group_bytes); }

template <int kBytes>
MOE_INLINE void prefetch_run(const char* base, int64_t offset) {
  MOE_UNROLL
  for (int line = 0; line < kBytes; line += kCacheLine) __builtin_prefetch(base + offset + line, 0, HINT);
}

// Past the tile's end its last row repeats, and those sums are dropped.
template <int kRows>
struct RowPointers {
  const char* rows[kRows];

  MOE_INLINE RowPointers(const Weight& weight, const Tile& tile, int first_row) {
    const char* first = weight.values.at(tile.expert, tile.first_n);
    MOE_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = first + smaller(first_row + r, tile.n - 1) * weight.values.stride[1];
  }
  MOE_INLINE const char* operator[](int r) const { return rows[r]; }
};

template <class Format>
MOE_INLINE Vec add_step(const Vec* w, const float* x, const Staged& staged, int64_t index, Vec sum) {
  constexpr int kRun = Format::kScalesPerStep == 2 ? kStepVectors / 2 : kStepVectors;
  MOE_UNROLL
  for (int first = 0; first < kStepVectors; first += kRun) {
    Vec products = w[first] * load(x + first * kLanes);
    MOE_UNROLL
    for (int v = first + 1; v < first + kRun; ++v) products = fma(w[v], load(x + v * kLanes), products);
    sum = Format::kScalesPerStep ? fma(products, scale_of<Format>(staged, index, first), sum) : sum + products;
  }
  return sum;
}

template <class Format, int kTokens>
void stream_tokens(const Weight& weight, const Tile& tile, int first_token, float* sums) {
  constexpr int kRows = kTokens == 1 ? SR : 2;
  const int64_t steps = steps_of(weight);
  const Staged staged(weight, tile);
  const float* x = tile.x + first_token * tile.x_stride;
  const int64_t x_stride = tile.x_stride;
  const int64_t ahead = prefetch_distance(kRows * steps * Format::kStepBytes);

  for (int first_row = 0; first_row < tile.n; first_row += kRows) {
    const RowPointers<kRows> rows(weight, tile, first_row);
    Vec accumulators[kTokens][4] = {};
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t first_index = staged.index_of(step) + first_row;
      prefetch_run<kRows * Format::kStepBytes>(rows[0], ahead + step * kRows * Format::kStepBytes);
      MOE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int64_t index = first_index + r;
        Vec w[kStepVectors];
        Format::decode(rows[r] + step * Format::kStepBytes, staged, index, w);
        MOE_UNROLL
        for (int m = 0; m < kTokens; ++m) {
          Vec& sum = accumulators[m][r];
          sum = add_step<Format>(w, x + m * x_stride + step * kStep, staged, index, sum);
        }
      }
    }
    MOE_UNROLL
    for (int m = 0; m < kTokens; ++m) {
      const Vec* of_token = accumulators[m];
      const Quad totals = sum_lanes(of_token[0], of_token[1], of_token[2], of_token[3]);
      std::memcpy(sums + (first_token + m) * kTileN + first_row, &totals, kRows * sizeof(float));
    }
  }
}

// Fills the rows of `sums`, [tile.m, kTileN], whose tokens are in float32.
template <class Format>
void multiply_streaming(const Weight& weight, const Tile& tile, float* sums) {
  constexpr decltype(&stream_tokens<Format, 1>) kPasses[kStreamingTokens] = {
      stream_tokens<Format, 1>, stream_tokens<Format, 2>, stream_tokens<Format, 3>, stream_tokens<Format, 4>};
  for (int token = 0; token < tile.m;) {
    int count = 0;
    while (count < kStreamingTokens && token + count < tile.m && !tile.inputs[token + count].is_fixed_point) ++count;
    if (count) kPasses[count - 1](weight, tile, token, sums);
    token += count ? count : 1;
  }
}

}  // namespace
}  // namespace moe::cpu
