// The main loop for few bfloat16 tokens and 4-bit weights, on x86. Turning such codes into floats takes twice as long
// as reading them from memory, so here the inputs become integers instead.
//
// Each step of 32 inputs gets a power-of-two scale and 16-bit integers, which hold a bfloat16 exactly unless it is
// over 2^7 times smaller than the step's largest. They are split in two bytes, for `vpmaddubsw`, and the sum over a
// step is exact. A row that this would blur, through outliers or extreme values, stays in float32: see `pack`.
//
// A vector holds two steps of one weight row, a step in each 128-bit half. It is 256 bits wide under AVX-512 too,
// since that already keeps up with memory.
#pragma once
#include <immintrin.h>

#include "streaming.h"

namespace moe::cpu {
namespace {
namespace fixed_point {

constexpr int kChunk = 2 * kStep;
constexpr int kRows = 4;  // whose scales fill half a vector

// The inputs of two steps.
struct Chunk {
  __m256i bytes[2][2];  // [for the low or the high nibbles of the codes][the integers' low or high bytes]
  __m256 sums;          // of the integers that each lane takes, times the zero point if all groups have the same
  __m256 scales;
};
static_assert(sizeof(Chunk) <= kChunk * sizeof(float), "a row is packed in place");

// Lane by lane, the sum of eight codes times their inputs. Codes are below 25, so no 16-bit sum saturates.
MOE_INLINE __m256 dot(__m256i low_codes, __m256i high_codes, const Chunk& x) {
  const auto with_byte = [&](int byte, int16_t weight) {
    const __m256i sums = _mm256_add_epi16(_mm256_maddubs_epi16(low_codes, x.bytes[0][byte]),
                                          _mm256_maddubs_epi16(high_codes, x.bytes[1][byte]));
    return _mm256_madd_epi16(sums, _mm256_set1_epi16(weight));
  };
  return _mm256_cvtepi32_ps(_mm256_add_epi32(with_byte(0, 1), with_byte(1, 256)));
}

// The multiplier takes unsigned codes, so an E2M1 value v becomes 2v + 12.
constexpr int kE2m1Zero = 12;

MOE_INLINE __m256i e2m1_as_integers(__m256i codes) {
  const __m128i table = _mm_setr_epi8(12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0);
  return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), codes);
}

// A step's first 16 inputs are in its even bytes. Where they have a scale of their own, they need lanes of their own.
template <class Format>
MOE_INLINE __m256i separate_groups(__m256i bytes) {
  const __m128i evens_first = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  return Format::kScalesPerStep == 2 ? _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(evens_first)) : bytes;
}

MOE_INLINE __m256i magnitudes(const float* x) { return read<__m256i>(x) & _mm256_set1_epi32(0x7fffffff); }

// Compared as integers, so that NaN is the largest.
MOE_INLINE uint32_t step_peak_bits(const float* x) {
  const __m256i eight = _mm256_max_epi32(_mm256_max_epi32(magnitudes(x), magnitudes(x + 8)),
                                         _mm256_max_epi32(magnitudes(x + 16), magnitudes(x + 24)));
  const __m128i four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256(eight, 1));
  const __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
  return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

MOE_INLINE float as_float(uint32_t bits) { return read<float>(&bits); }

int64_t count_above(const float* x, int64_t count, float threshold) {
  __m256i negated = {};
  for (int64_t k = 0; k < count; k += 8) {
    const __m256i is_above = _mm256_cmpgt_epi32(magnitudes(x + k), _mm256_castps_si256(_mm256_set1_ps(threshold)));
    negated = _mm256_add_epi32(negated, is_above);
  }
  int64_t total = 0;
  for (int l = 0; l < 8; ++l) total -= __v8si(negated)[l];
  return total;
}

// The row's leading power of two, or 0 if it must stay in float32.
//
// Rounding errs by about 2^-16 of a step's peak. Most inputs must be within 2^7 of the peaks' root mean square: the
// noise is then below bfloat16's own rounding of those inputs, even if the large ones meet weights of zero.
float row_unit(const float* x, int64_t count) {
  uint32_t peak_bits = 0;
  float squares = 0;
  for (int64_t k = 0; k < count; k += kStep) {
    const uint32_t bits = step_peak_bits(x + k);
    peak_bits = bits > peak_bits ? bits : peak_bits;
    squares += as_float(bits) * as_float(bits);
  }
  const float unit = as_float(peak_bits & 0x7f800000);
  if (unit < 0x1p-50f || unit > 0x1p50f) return 0;
  const float threshold = __builtin_sqrtf(squares / (count / kStep)) * 0x1p-7f;
  return 8 * count_above(x, count, threshold) >= 5 * count_above(x, count, 0) ? unit : 0;
}

// Returns the step's scale. bytes[nibble] gets the 16 low bytes and then the 16 high bytes that go with that nibble.
template <class Format>
MOE_INLINE float round_step(const float* x, __m256i* bytes) {
  // Two signed bytes reach 32,639, so a peak just below a power of two counts as that power.
  const float leading = as_float((step_peak_bits(x) + 0x20000) & 0x7f800000);
  const float scale = (leading > 0x1p-100f ? leading : 0x1p-100f) * 0x1p-14f;
  const float inverse = 1 / scale;
  const auto split = [&](int first) {
    const __m256i integers = _mm256_cvtps_epi32(read<__m256>(x + first) * inverse);
    const __m256i half = _mm256_set1_epi32(128);
    return _mm256_add_epi32(integers, half) ^ half;  // the high byte makes up for a low byte that is negative
  };
  // Byte 2i of the codes holds inputs i and 8 + i, and byte 2i + 1 holds inputs 16 + i and 24 + i.
  const __m128i lows_first = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
  for (int nibble = 0; nibble < 2; ++nibble) {
    const __m256i words = _mm256_blend_epi16(split(8 * nibble), _mm256_slli_epi32(split(16 + 8 * nibble), 16), 0xaa);
    const __m256i quarters = _mm256_shuffle_epi8(words, _mm256_broadcastsi128_si256(lows_first));
    bytes[nibble] = separate_groups<Format>(_mm256_permute4x64_epi64(quarters, 0xd8));
  }
  return scale;
}

// Returns the row's scale, or 0 and writes nothing. x has zeros up to the end of its last chunk.
template <class Format>
float pack(const Weight& weight, const float* x, float* packed) {
  const int64_t k = weight.k;
  const float unit = row_unit(x, round_up(k, kStep));
  if (!unit) return 0;
  const __m256i zero = _mm256_set1_epi8(Format::kIsE2m1 ? kE2m1Zero : weight.zp ? 1 : kDefaultZero);
  for (int64_t index = 0; index < ceil_div(k, kChunk); ++index) {
    __m256i first[2];
    __m256i second[2];
    const float first_scale = round_step<Format>(x + index * kChunk, first);
    const float second_scale = round_step<Format>(x + index * kChunk + kStep, second);
    Chunk chunk;
    for (int nibble = 0; nibble < 2; ++nibble) {
      chunk.bytes[nibble][0] = _mm256_permute2x128_si256(first[nibble], second[nibble], 0x20);
      chunk.bytes[nibble][1] = _mm256_permute2x128_si256(first[nibble], second[nibble], 0x31);
    }
    chunk.sums = dot(zero, zero, chunk);
    chunk.scales = _mm256_setr_m128(_mm_set1_ps(first_scale), _mm_set1_ps(second_scale)) * (1 / unit);
    write(packed + index * sizeof(Chunk) / sizeof(float), chunk);
  }
  return Format::kIsE2m1 ? unit / 2 : unit;
}

template <class Format, bool kHasZeros>
void multiply_token(const Weight& weight, const Tile& tile, int token, float* sums) {
  const int64_t steps = steps_of(weight);
  const Staged staged(weight, tile);
  const Chunk* chunks = reinterpret_cast<const Chunk*>(tile.x + token * tile.x_stride);
  const int64_t ahead = prefetch_distance(kRows * steps * Format::kStepBytes);

  for (int first_row = 0; first_row < tile.n; first_row += kRows) {
    const RowPointers<kRows> rows(weight, tile, first_row);
    __m256 accumulators[kRows] = {};
    // Without `has_second`, the row ends after this step. The upper halves repeat it, and meet inputs of zero.
    const auto add_chunk = [&](const Chunk& x, int64_t step, bool has_second) __attribute__((always_inline)) {
      const int64_t first_index = staged.index_of(step) + first_row;
      const int64_t second_index = staged.index_of(step + has_second) + first_row;
      const auto of_rows = [&](const float* values) {
        return _mm256_loadu2_m128(values + second_index, values + first_index);
      };
      const __m256 early_scales = of_rows(staged.scales) * x.scales;
      const __m256 late_scales = of_rows(staged.scales + (Format::kScalesPerStep == 2 ? kTileN : 0)) * x.scales;
      const __m256 zeros = kHasZeros ? of_rows(staged.zeros) : __m256{};
      prefetch_run<2 * kRows * Format::kStepBytes>(rows[0], ahead + step * kRows * Format::kStepBytes);

      const auto add_row = [&]<int kRow>() __attribute__((always_inline)) {
        constexpr int kSpread = kRow * 0x55;  // a shuffle that takes this row's entry four times
        const char* p = rows[kRow] + step * Format::kStepBytes;
        const __m256i stored = has_second ? read<__m256i>(p) : _mm256_broadcastsi128_si256(read<__m128i>(p));
        const __m256i codes = separate_groups<Format>(stored);
        const __m256i low = codes & _mm256_set1_epi8(15);
        const __m256i high = _mm256_srli_epi16(codes, 4) & _mm256_set1_epi8(15);
        const __m256 raw = Format::kIsE2m1 ? dot(e2m1_as_integers(low), e2m1_as_integers(high), x) : dot(low, high, x);
        // All of these are integers below 2^24, so the zero point cancels exactly.
        const __m256 centred =
            kHasZeros ? _mm256_fnmadd_ps(_mm256_shuffle_ps(zeros, zeros, kSpread), x.sums, raw) : raw - x.sums;
        const __m256 scales = _mm256_shuffle_ps(early_scales, late_scales, kSpread);
        accumulators[kRow] = _mm256_fmadd_ps(centred, scales, accumulators[kRow]);
      };
      add_row.template operator()<0>();
      add_row.template operator()<1>();
      add_row.template operator()<2>();
      add_row.template operator()<3>();
    };
    const Chunk* chunk = chunks;
    for (int64_t step = 0; step + 1 < steps; step += 2) add_chunk(*chunk++, step, true);
    if (steps % 2) add_chunk(*chunk, steps - 1, false);
    write(sums + first_row, sum_eight_lanes(accumulators[0], accumulators[1], accumulators[2], accumulators[3]));
  }
}

// Fills the rows of `sums`, [tile.m, kTileN], whose tokens are in fixed point. Decoding is so small a part of the work
// that tokens do not share it.
template <class Format>
void multiply(const Weight& weight, const Tile& tile, float* sums) {
  Format::stage_floats(weight, tile, Staged(weight, tile));
  for (int token = 0; token < tile.m; ++token) {
    if (!tile.inputs[token].is_fixed_point) continue;
    if constexpr (!Format::kIsE2m1) {
      if (weight.zp) {
        multiply_token<Format, true>(weight, tile, token, sums + token * kTileN);
        continue;
      }
    }
    multiply_token<Format, false>(weight, tile, token, sums + token * kTileN);
  }
}

}  // namespace fixed_point
}  // namespace
}  // namespace moe::cpu
