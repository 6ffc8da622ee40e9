// The inputs of the fixed-point loop.
//
// Each span of 128 inputs gets a power-of-two scale and 16-bit integers, which hold a bfloat16 exactly unless it is
// over 2^7 times smaller than the span's largest. They are split in two bytes, for `vpmaddubsw`, and the sum over a
// group is exact. A row that this would blur, through outliers or extreme values, stays in float32: see `row_unit`.
#pragma once
#include <immintrin.h>

#include "formats.h"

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

// Whether a run of 16 inputs, the smallest group, is not zero but stays below `floor`.
bool has_faint_group(const float* span, float floor) {
  const __m256i limit = _mm256_castps_si256(_mm256_set1_ps(floor));
  bool is_found = false;
  MOE_UNROLL
  for (int k = 0; k < kSpan; k += 16) {
    const __m256i eight = _mm256_max_epi32(magnitudes(span + k), magnitudes(span + k + 8));
    is_found |= !_mm256_movemask_epi8(_mm256_cmpgt_epi32(eight, limit)) & !_mm256_testz_si256(eight, eight);
  }
  return is_found;
}

// The row's leading power of two, or 0 if it must stay in float32.
//
// Rounding errs by about 2^-16 of a span's peak. That is within bfloat16's own rounding of what counts, provided that
// - each group reaches 2^-6 of its span's peak, since a faint group may have a large scale, and
// - most inputs reach 2^-7 of the peaks' root mean square, since the outliers may meet weights of zero.
float row_unit(const float* x, int64_t spans) {
  uint32_t peak_bits = 0;
  float faintest = __builtin_inff();
  float squares = 0;
  for (int64_t span = 0; span < spans; ++span) {
    const uint32_t bits = span_peak_bits(x + span * kSpan);
    const float peak = as_float(bits);
    if (has_faint_group(x + span * kSpan, peak * 0x1p-6f)) return 0;
    peak_bits = bits > peak_bits ? bits : peak_bits;
    faintest = bits && peak < faintest ? peak : faintest;
    squares += peak * peak;
  }
  const float unit = as_float(peak_bits & 0x7f800000);
  if (unit < 0x1p-50f || unit > 0x1p50f || faintest < unit * 0x1p-40f) return 0;  // so that no scale leaves the range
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
  return unit * (Format::kIsE2m1 ? 0.5f : 1) * (Format::kScalesPerStep == 2 ? kE4m3Factor : 1);
}

}  // namespace fixed_point
}  // namespace
}  // namespace moe::cpu
