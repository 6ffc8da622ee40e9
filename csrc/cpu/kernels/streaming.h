// The main loop for few tokens, where reading the weights is all the work.
//
// A row of each band is decoded in registers, a step at a time, and meets up to four tokens. Lanes run along K. A
// step's products are summed before their scale is applied, so a scale costs one FMA for 32 weights. More tokens take
// more passes over the rows, which are in L1 by then. A sum's order does not depend on how many tokens share its pass.
#pragma once
#include "formats.h"

namespace moe::cpu {
namespace {

constexpr int kStreamingTokens = 4;

// The hardware brings a band's rows to L2. This covers the rest of the way, and the start of each page.
constexpr int kPrefetchBytes = 512;

// A row of each band. A band that has run out of rows repeats one, and that sum is dropped.
struct BandRows {
  const char* rows[kBands];

  MOE_INLINE const char* operator[](int band) const { return rows[band]; }

  MOE_INLINE void advance(const Weight& weight, const Tile& tile, int next_row) {
    MOE_UNROLL
    for (int band = 0; band < kBands; ++band)
      rows[band] += (next_row < tile.bands[band].rows) * weight.values.stride[1];
  }
};

MOE_INLINE BandRows first_rows(const Weight& weight, const Tile& tile) {
  BandRows first;
  MOE_UNROLL
  for (int band = 0; band < kBands; ++band) {
    first.rows[band] = weight.values.at(tile.expert, tile.bands[tile.bands[band].rows ? band : 0].first_n);
  }
  return first;
}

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

// One row of every band. `sums` starts at the first token's sum for that row of band 0.
template <class Format, int kTokens>
void stream_rows(const Weight& weight, const Tile& tile, const BandRows& rows, int row, const float* x, float* sums) {
  constexpr int kAtOnce = kTokens == 1 ? kBands : kBands / 2;  // as many as the registers hold
  const int64_t steps = steps_of(weight);
  const int64_t x_stride = tile.x_stride;
  const Staged staged(weight, tile);

  for (int first_band = 0; first_band < kBands && row < tile.bands[first_band].rows; first_band += kAtOnce) {
    Vec accumulators[kTokens][kBands] = {};
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t first_index = staged.index_of(step) + first_band * kBandRows + row;
      MOE_UNROLL
      for (int b = 0; b < kAtOnce; ++b) {
        const char* codes = rows[first_band + b] + step * Format::kStepBytes;
        const int64_t index = first_index + b * kBandRows;
        MOE_UNROLL
        for (int line = 0; line < Format::kStepBytes; line += kCacheLine) prefetch(codes, kPrefetchBytes + line);
        Vec w[kStepVectors];
        Format::decode(codes, staged, index, w);
        MOE_UNROLL
        for (int m = 0; m < kTokens; ++m) {
          accumulators[m][b] = add_step<Format>(w, x + m * x_stride + step * kStep, staged, index, accumulators[m][b]);
        }
      }
    }
    MOE_UNROLL
    for (int m = 0; m < kTokens; ++m) {
      const Vec* of_token = accumulators[m];
      const Quad totals = sum_lanes(of_token[0], of_token[1], of_token[2], of_token[3]);
      MOE_UNROLL
      for (int b = 0; b < kAtOnce; ++b) sums[m * kStagedRows + (first_band + b) * kBandRows] = totals[b];
    }
  }
}

// Fills the rows of `sums`, [tile.m, kStagedRows], whose tokens are in float32.
template <class Format>
void multiply_streaming(const Weight& weight, const Tile& tile, float* sums) {
  constexpr decltype(&stream_rows<Format, 1>) kPasses[kStreamingTokens] = {
      stream_rows<Format, 1>, stream_rows<Format, 2>, stream_rows<Format, 3>, stream_rows<Format, 4>};
  BandRows rows = first_rows(weight, tile);
  for (int row = 0; row < tile.bands[0].rows; rows.advance(weight, tile, ++row)) {
    for (int token = 0; token < tile.m;) {
      int count = 0;
      while (count < kStreamingTokens && token + count < tile.m && !tile.inputs[token + count].is_fixed_point) ++count;
      if (count)
        kPasses[count - 1](weight, tile, rows, row, tile.x + token * tile.x_stride, sums + token * kStagedRows + row);
      token += count ? count : 1;
    }
  }
}

}  // namespace
}  // namespace moe::cpu
