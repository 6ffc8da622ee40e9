// The main loop for few bfloat16 tokens and 4-bit weights, on x86. Turning such codes into floats takes twice as long
// as reading them from memory, so here the inputs become integers instead (fixed_point_inputs.h).
//
// A vector holds a pair of steps of one weight row, a step in each 128-bit half. It is 256 bits wide under AVX-512
// too, since that nearly keeps up with memory. Codes, zero points and inputs give integers below 2^24, so a zero point
// cancels exactly in float32.
#pragma once
#include "fixed_point_inputs.h"
#include "fixed_point_scales.h"
#include "streaming.h"

namespace moe::cpu {
namespace {
namespace fixed_point {

// Keeps a vector in a register, and its computation in the order of the source. Left alone, the compiler loads codes
// and inputs again for each use, and loads are what this loop runs out of first.
template <class Vector>
MOE_INLINE Vector pinned(Vector vector) {
  asm volatile("" : "+x"(vector));
  return vector;
}

// Calls take(band, products) for one pair of steps of each band.
template <class Format, class Take>
MOE_INLINE void multiply_pair(const BandRows& rows, int64_t offset, const Span& x, int pair, Take take) {
  const __m256i for_low[] = {pinned(x.bytes[pair][0][0]), pinned(x.bytes[pair][0][1])};
  const __m256i for_high[] = {pinned(x.bytes[pair][1][0]), pinned(x.bytes[pair][1][1])};
  MOE_UNROLL
  for (int band = 0; band < kBands; ++band) {
    const char* codes = rows[band] + offset + pair * sizeof(__m256i);
    if (pair == 0) prefetch(codes, kPrefetchBytes);
    const __m256i stored = separate_groups<Format>(pinned(read<__m256i>(codes)));
    __m256i low = stored & _mm256_set1_epi8(15);
    __m256i high = _mm256_srli_epi16(stored, 4) & _mm256_set1_epi8(15);
    if (Format::kIsE2m1) {
      low = e2m1_as_integers(low);
      high = e2m1_as_integers(high);
    }
    take(band, multiply_bytes(low, for_low) + multiply_bytes(high, for_high));
  }
}

template <class Format, bool kHasZeros>
MOE_INLINE void add_span(const BandRows& rows, int64_t offset, const Span& x, WideScales<kHasZeros> scales,
                         __m256* sums) {
  Products products[kBands];
  MOE_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    multiply_pair<Format>(rows, offset, x, pair, [&](int band, Products more) {
      if (pair) more = products[band] + more;
      products[band] = {pinned(more.low), pinned(more.high)};
    });
  }
  MOE_UNROLL
  for (int band = 0; band < kBands; ++band) {
    const __m256 raw = _mm256_cvtepi32_ps(products[band].total());
    const __m256 centred = kHasZeros ? _mm256_fnmadd_ps(scales.zero(band), x.sums[0], raw) : raw - x.sums[0];
    sums[band] = pinned(_mm256_fmadd_ps(centred * scales.scale(band), x.scale, sums[band]));
  }
}

// In each half: a's entry for the band twice, and then b's.
MOE_INLINE __m256 spread(__m256 a, __m256 b, int band) {
  switch (band) {
    case 0: return _mm256_shuffle_ps(a, b, 0x00);
    case 1: return _mm256_shuffle_ps(a, b, 0x55);
    case 2: return _mm256_shuffle_ps(a, b, 0xaa);
    default: return _mm256_shuffle_ps(a, b, 0xff);
  }
}

template <class Format, class Scales>
MOE_INLINE void add_span(const BandRows& rows, int64_t offset, const Span& x, Scales scales, __m256* sums) {
  MOE_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    __m256i totals[kBands];
    multiply_pair<Format>(rows, offset, x, pair,
                          [&](int band, Products products) { totals[band] = pinned(products.total()); });
    const PairScales of_pair = scales.of_pair(pair);
    const __m256 early = of_pair.early * x.scale;
    const __m256 late = of_pair.late * x.scale;
    MOE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const __m256 raw = _mm256_cvtepi32_ps(totals[band]);
      const __m256 zeros = spread(of_pair.zeros, of_pair.zeros, band);
      const __m256 centred = Scales::kHasZeros ? _mm256_fnmadd_ps(zeros, x.sums[pair], raw) : raw - x.sums[pair];
      sums[band] = pinned(_mm256_fmadd_ps(centred, spread(early, late, band), sums[band]));
    }
  }
}

template <class Format, class Scales>
MOE_INLINE Quad dot_spans(BandRows rows, int64_t bytes, const Span* x, Scales scales) {
  __m256 sums[kBands] = {};
  for (int64_t offset = 0; offset < bytes; offset += kSpanBytes) {
    add_span<Format>(rows, offset, *x++, scales, sums);
    scales.skip(1);
  }
  return sum_eight_lanes(sums[0], sums[1], sums[2], sums[3]);
}

// A short last span is copied, so that nothing is read past a row.
template <class Format, class Scales>
[[gnu::noinline]] Quad dot_last_span(BandRows rows, int64_t row_bytes, const Span* x, Scales scales) {
  const int64_t span = row_bytes / kSpanBytes;
  char padded[kBands][kSpanBytes] = {};
  for (int band = 0; band < kBands; ++band) {
    for (int offset = 0; offset < row_bytes % kSpanBytes; offset += Format::kStepBytes) {
      std::memcpy(padded[band] + offset, rows[band] + span * kSpanBytes + offset, Format::kStepBytes);
    }
  }
  scales.skip(span);
  return dot_spans<Format>({padded[0], padded[1], padded[2], padded[3]}, kSpanBytes, x + span, scales);
}

// Decoding is so small a part of the work that tokens do not share it.
template <class Format, class Scales>
void multiply_rows(const Weight& weight, const Tile& tile, float* __restrict sums) {
  const auto change = Scales::stage(weight, tile);
  const Staged staged(weight, tile);
  const int64_t row_bytes = steps_of(weight) * Format::kStepBytes;
  const int64_t whole_bytes = row_bytes / kSpanBytes * kSpanBytes;
  BandRows rows = first_rows(weight, tile);
  for (int row = 0; row < tile.bands[0].rows; rows.advance(weight, tile, ++row)) {
    const Scales scales(staged, row);
    for (int token = 0; token < tile.m; ++token) {
      if (!tile.inputs[token].is_fixed_point) continue;
      const Span* x = reinterpret_cast<const Span*>(tile.x + token * tile.x_stride);
      Quad totals = dot_spans<Format>(rows, whole_bytes, x, scales);
      if (whole_bytes < row_bytes) totals += dot_last_span<Format>(rows, row_bytes, x, scales);
      MOE_UNROLL
      for (int band = 0; band < kBands; ++band) {
        const int staged_row = band * kBandRows + row;
        sums[token * kStagedRows + staged_row] = change.undo(totals[band], staged_row);
      }
    }
  }
}

// Fills the rows of `sums`, [tile.m, kStagedRows], whose tokens are in fixed point.
template <class Format>
void multiply(const Weight& weight, const Tile& tile, float* sums) {
  if constexpr (Format::kIsE2m1) {
    multiply_rows<Format, ByteScales<Format::kScalesPerStep == 2>>(weight, tile, sums);
  } else if (has_wide_groups(weight)) {
    (weight.zp ? multiply_rows<Format, WideScales<true>> : multiply_rows<Format, WideScales<false>>)(weight, tile,
                                                                                                     sums);
  } else {
    (weight.zp ? multiply_rows<Format, NarrowScales<true>> : multiply_rows<Format, NarrowScales<false>>)(weight, tile,
                                                                                                         sums);
  }
}

}  // namespace fixed_point
}  // namespace
}  // namespace moe::cpu
