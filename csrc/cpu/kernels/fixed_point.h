// The main loop for few bfloat16 tokens and 4-bit weights, on x86. Turning such codes into floats takes twice as long
// as reading them from memory, so here the inputs become integers instead.
//
// Each span of 128 inputs gets a power-of-two scale and 16-bit integers, which hold a bfloat16 exactly unless it is
// over 2^7 times smaller than the span's largest. They are split in two bytes, for `vpmaddubsw`, and the sum over a
// group is exact. A row that this would blur, through outliers or extreme values, stays in float32: see `row_unit`.
//
// A vector holds a pair of steps of one weight row, a step in each 128-bit half. It is 256 bits wide under AVX-512
// too, since that nearly keeps up with memory.
#pragma once
#include <immintrin.h>

#include "streaming.h"

namespace moe::cpu {
namespace {
namespace fixed_point {

constexpr int kPairs = kSpan / (2 * kStep);
constexpr int kSpanBytes = kSpan / 2;

// The inputs of a span.
struct Span {
  __m256i bytes[kPairs][2][2];  // [pair][for the codes' low or high nibbles][the integers' low or high bytes]
  __m256 sums[kPairs];          // of the integers that each lane takes, times the zero point if all groups share it
  __m256 scale;
};
static_assert(sizeof(Span) <= kSpan * sizeof(float), "a row is packed in place");

// Where a span lies within one group, its pairs are summed as integers, and sums[0] covers both.
MOE_INLINE bool has_wide_groups(const Weight& weight) {
  return weight.kind == Kind::kInt4 && (weight.group_size % kSpan == 0 || weight.group_size == weight.k);
}

// 16-bit sums of codes times the inputs' low bytes, and times their high bytes.
struct Products {
  __m256i low, high;

  MOE_INLINE Products operator+(Products other) const {
    return {_mm256_add_epi16(low, other.low), _mm256_add_epi16(high, other.high)};
  }

  MOE_INLINE __m256i total() const {
    const __m256i lows = _mm256_madd_epi16(low, _mm256_set1_epi16(1));
    return _mm256_add_epi32(lows, _mm256_madd_epi16(high, _mm256_set1_epi16(256)));
  }
};

MOE_INLINE Products multiply_bytes(__m256i codes, const __m256i* x) {
  return {_mm256_maddubs_epi16(codes, x[0]), _mm256_maddubs_epi16(codes, x[1])};
}

// The multiplier takes unsigned codes, so an E2M1 value v becomes 2v + 12.
constexpr int kE2m1Zero = 12;
constexpr int kLargestCode = 2 * kE2m1Zero;
static_assert(4 * kPairs * kLargestCode * 128 <= INT16_MAX, "a span's 16-bit sums must not saturate");

MOE_INLINE __m256i e2m1_as_integers(__m256i codes) {
  const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes);
}

MOE_INLINE __m256i even_bytes_first(__m256i bytes) {
  const __m128i order = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(order));
}

// A step's first 16 inputs are in its even bytes. Where they have a scale of their own, they need lanes of their own.
template <class Format>
MOE_INLINE __m256i separate_groups(__m256i bytes) {
  return Format::kScalesPerStep == 2 ? even_bytes_first(bytes) : bytes;
}

MOE_INLINE __m256i magnitudes(const float* x) { return read<__m256i>(x) & _mm256_set1_epi32(0x7fffffff); }
MOE_INLINE float as_float(uint32_t bits) { return read<float>(&bits); }

// Compared as integers, so that NaN is the largest.
MOE_INLINE uint32_t span_peak_bits(const float* x) {
  __m256i eight = {};
  MOE_UNROLL
  for (int k = 0; k < kSpan; k += 8) eight = _mm256_max_epi32(eight, magnitudes(x + k));
  const __m128i four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  const __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

int64_t count_above(const float* x, int64_t count, float threshold) {
  const Ints limit = Ints(splat(threshold));
  Ints counts = {};
  for (int64_t k = 0; k < count; k += kLanes) counts -= (read<Ints>(x + k) & 0x7fffffff) > limit;
  int64_t total = 0;
  for (int l = 0; l < kLanes; ++l) total += counts[l];
  return total;
}

// The row's leading power of two, or 0 if it must stay in float32.
//
// Rounding errs by about 2^-16 of a span's peak. Most inputs must be within 2^7 of the peaks' root mean square: the
// noise is then below bfloat16's own rounding of those inputs, even if the large ones meet weights of zero.
float row_unit(const float* x, int64_t spans) {
  uint32_t peak_bits = 0;
  float squares = 0;
  for (int64_t span = 0; span < spans; ++span) {
    const uint32_t bits = span_peak_bits(x + span * kSpan);
    peak_bits = bits > peak_bits ? bits : peak_bits;
    squares += as_float(bits) * as_float(bits);
  }
  const float unit = as_float(peak_bits & 0x7f800000);
  if (unit < 0x1p-50f || unit > 0x1p50f) return 0;
  const float threshold = __builtin_sqrtf(squares / spans) * 0x1p-7f;
  return 8 * count_above(x, spans * kSpan, threshold) >= 5 * count_above(x, spans * kSpan, 0) ? unit : 0;
}

// The 16 low bytes and then the 16 high bytes of the inputs that one nibble of a step's codes takes.
// Byte 2i of the codes holds inputs i and 8 + i, and byte 2i + 1 holds inputs 16 + i and 24 + i.
MOE_INLINE __m256i round_inputs(const float* step, int nibble, float factor) {
  const auto split = [&](int first) {
    const __m256i integers = _mm256_cvtps_epi32(read<__m256>(step + first) * factor);
    const __m256i half = _mm256_set1_epi32(128);
    return _mm256_add_epi32(integers, half) ^ half;  // the high byte makes up for a low byte that is negative
  };
  const __m256i words = _mm256_blend_epi16(split(8 * nibble), _mm256_slli_epi32(split(16 + 8 * nibble), 16), 0xaa);
  return _mm256_permute4x64_epi64(even_bytes_first(words), 0xd8);
}

// Returns the row's scale, or 0 and writes nothing. x has zeros up to the end of its last span.
template <class Format>
float pack(const Weight& weight, const float* x, float* packed) {
  const int64_t spans = ceil_div(weight.k, kSpan);
  const float unit = row_unit(x, spans);
  if (!unit) return 0;
  const __m256i zero = _mm256_set1_epi8(Format::kIsE2m1 ? kE2m1Zero : weight.zp ? 1 : kDefaultZero);
  for (int64_t index = 0; index < spans; ++index, x += kSpan) {
    // Two signed bytes reach 32,639, so a peak just below a power of two counts as that power.
    const float leading = as_float((span_peak_bits(x) + 0x20000) & 0x7f800000);
    const float scale = (leading > 0x1p-100f ? leading : 0x1p-100f) * 0x1p-14f;
    Span span;
    MOE_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      auto& bytes = span.bytes[pair];
      MOE_UNROLL
      for (int nibble = 0; nibble < 2; ++nibble) {
        const __m256i first = separate_groups<Format>(round_inputs(x + 2 * pair * kStep, nibble, 1 / scale));
        const __m256i second = separate_groups<Format>(round_inputs(x + (2 * pair + 1) * kStep, nibble, 1 / scale));
        bytes[nibble][0] = _mm256_permute2x128_si256(first, second, 0x20);
        bytes[nibble][1] = _mm256_permute2x128_si256(first, second, 0x31);
      }
      span.sums[pair] = _mm256_cvtepi32_ps((multiply_bytes(zero, bytes[0]) + multiply_bytes(zero, bytes[1])).total());
    }
    if (has_wide_groups(weight)) span.sums[0] += span.sums[1];
    span.scale = _mm256_set1_ps(scale / unit);
    write(packed + index * sizeof(Span) / sizeof(float), span);
  }
  return Format::kIsE2m1 ? unit / 2 : unit;
}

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

// Where a row has its staged entries, and the groups of the span at hand.
struct Entries {
  const float* scales;
  const float* zeros;
  const int32_t* groups;
};

// In both of these, codes, zero points and inputs give integers below 2^24, so a zero point cancels exactly.
template <class Format, bool kHasZeros>
MOE_INLINE void add_wide_span(const BandRows& rows, int64_t offset, const Span& x, Entries entries, __m256* sums) {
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
    const int64_t index = int64_t(entries.groups[0]) * kStagedRows + band * kBandRows;
    const __m256 raw = _mm256_cvtepi32_ps(products[band].total());
    const __m256 centred =
        kHasZeros ? _mm256_fnmadd_ps(_mm256_set1_ps(entries.zeros[index]), x.sums[0], raw) : raw - x.sums[0];
    sums[band] = pinned(_mm256_fmadd_ps(centred * entries.scales[index], x.scale, sums[band]));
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

// The entries are interleaved, so that one load gives a step's for all four bands.
template <class Format, bool kHasZeros>
MOE_INLINE void add_span(const BandRows& rows, int64_t offset, const Span& x, Entries entries, __m256* sums) {
  MOE_UNROLL
  for (int pair = 0; pair < kPairs; ++pair) {
    __m256i totals[kBands];
    multiply_pair<Format>(rows, offset, x, pair,
                          [&](int band, Products of_band) { totals[band] = pinned(of_band.total()); });
    const auto of_pair = [&](const float* staged) {
      const auto of_step = [&](int step) { return staged + int64_t(entries.groups[2 * pair + step]) * kStagedRows; };
      return _mm256_loadu2_m128(of_step(1), of_step(0));
    };
    const __m256 early_scales = of_pair(entries.scales) * x.scale;
    const __m256 late_scales =
        Format::kScalesPerStep == 2 ? of_pair(entries.scales + kStagedRows) * x.scale : early_scales;
    const __m256 zeros = kHasZeros ? of_pair(entries.zeros) : __m256{};
    MOE_UNROLL
    for (int band = 0; band < kBands; ++band) {
      const __m256 raw = _mm256_cvtepi32_ps(totals[band]);
      const __m256 centred =
          kHasZeros ? _mm256_fnmadd_ps(spread(zeros, zeros, band), x.sums[pair], raw) : raw - x.sums[pair];
      sums[band] = pinned(_mm256_fmadd_ps(centred, spread(early_scales, late_scales, band), sums[band]));
    }
  }
}

// Transposes each group's [bands, rows] within the halves of vectors, which leaves a row's entries side by side.
void interleave_bands(float* staged, int64_t groups) {
  static_assert(kBands == 4 && kBandRows == 16);
  for (int64_t group = 0; group < groups; ++group, staged += kStagedRows) {
    MOE_UNROLL
    for (int first = 0; first < kBandRows; first += 8) {
      const auto of_band = [&](int band) { return read<__m256>(staged + band * kBandRows + first); };
      const __m256 early[] = {_mm256_unpacklo_ps(of_band(0), of_band(1)), _mm256_unpackhi_ps(of_band(0), of_band(1))};
      const __m256 late[] = {_mm256_unpacklo_ps(of_band(2), of_band(3)), _mm256_unpackhi_ps(of_band(2), of_band(3))};
      MOE_UNROLL
      for (int i = 0; i < 2; ++i) {
        write(staged + 2 * i * kBandRows + first, _mm256_shuffle_ps(early[i], late[i], 0x44));
        write(staged + (2 * i + 1) * kBandRows + first, _mm256_shuffle_ps(early[i], late[i], 0xee));
      }
    }
  }
}

constexpr int interleaved_index(int row) { return row % 4 * kBandRows + row / 4 * 4; }

template <class Format, bool kHasZeros, bool kIsWide>
MOE_INLINE Quad dot_spans(BandRows rows, int64_t bytes, const Span* x, Entries entries) {
  __m256 sums[kBands] = {};
  for (int64_t offset = 0; offset < bytes; offset += kSpanBytes, ++x, entries.groups += kSpan / kStep) {
    if constexpr (kIsWide) {
      add_wide_span<Format, kHasZeros>(rows, offset, *x, entries, sums);
    } else {
      add_span<Format, kHasZeros>(rows, offset, *x, entries, sums);
    }
  }
  return sum_eight_lanes(sums[0], sums[1], sums[2], sums[3]);
}

// A short last span is copied, so that nothing is read past a row.
template <class Format, bool kHasZeros, bool kIsWide>
[[gnu::noinline]] Quad dot_last_span(BandRows rows, int64_t row_bytes, const Span* x, Entries entries) {
  const int64_t span = row_bytes / kSpanBytes;
  char padded[kBands][kSpanBytes] = {};
  for (int band = 0; band < kBands; ++band) {
    for (int offset = 0; offset < row_bytes % kSpanBytes; offset += Format::kStepBytes) {
      std::memcpy(padded[band] + offset, rows[band] + span * kSpanBytes + offset, Format::kStepBytes);
    }
  }
  entries.groups += span * kSpan / kStep;
  return dot_spans<Format, kHasZeros, kIsWide>({padded[0], padded[1], padded[2], padded[3]}, kSpanBytes, x + span,
                                               entries);
}

// Decoding is so small a part of the work that tokens do not share it.
template <class Format, bool kHasZeros, bool kIsWide>
void multiply_rows(const Weight& weight, const Tile& tile, float* __restrict sums) {
  const Staged staged(weight, tile);
  if (!kIsWide) interleave_bands(staged.scales, weight.scale.shape[1]);
  if (!kIsWide && kHasZeros) interleave_bands(staged.zeros, weight.scale.shape[1]);

  const int64_t row_bytes = steps_of(weight) * Format::kStepBytes;
  const int64_t whole_bytes = row_bytes / kSpanBytes * kSpanBytes;
  BandRows rows = first_rows(weight, tile);
  for (int row = 0; row < tile.bands[0].rows; rows.advance(weight, tile, ++row)) {
    const int entry = kIsWide ? row : interleaved_index(row);
    const Entries entries{staged.scales + entry, staged.zeros + entry, staged.step_groups};
    for (int token = 0; token < tile.m; ++token) {
      if (!tile.inputs[token].is_fixed_point) continue;
      const Span* x = reinterpret_cast<const Span*>(tile.x + token * tile.x_stride);
      Quad totals = dot_spans<Format, kHasZeros, kIsWide>(rows, whole_bytes, x, entries);
      if (whole_bytes < row_bytes) totals += dot_last_span<Format, kHasZeros, kIsWide>(rows, row_bytes, x, entries);
      MOE_UNROLL
      for (int band = 0; band < kBands; ++band) sums[token * kStagedRows + band * kBandRows + row] = totals[band];
    }
  }
}

// Fills the rows of `sums`, [tile.m, kStagedRows], whose tokens are in fixed point.
template <class Format>
void multiply(const Weight& weight, const Tile& tile, float* sums) {
  stage_bands(weight, tile, kBands, Format::stage_floats);
  if constexpr (Format::kIsE2m1) {
    multiply_rows<Format, false, false>(weight, tile, sums);
  } else if (has_wide_groups(weight)) {
    (weight.zp ? multiply_rows<Format, true, true> : multiply_rows<Format, false, true>)(weight, tile, sums);
  } else {
    (weight.zp ? multiply_rows<Format, true, false> : multiply_rows<Format, false, false>)(weight, tile, sums);
  }
}

}  // namespace fixed_point
}  // namespace
}  // namespace moe::cpu
