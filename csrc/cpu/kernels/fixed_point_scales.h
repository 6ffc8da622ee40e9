// How the fixed-point loop gets the scales of a row of each band. Each way stages a tile, and is then a cursor that
// moves along a row, a span at a time.
#pragma once
#include <cmath>
#include <type_traits>

#include "../isa/x86.h"
#include "scales.h"

namespace moe::cpu {
namespace {
namespace fixed_point {

constexpr int kSpanSteps = kSpan / kStep;

// Staging returns what it did to the scales, for a row's sum to undo.
struct AsStored {
  AsStored() = default;
  AsStored(uint8_t*, int64_t) {}
  MOE_INLINE float undo(float sum, int) const { return sum; }
};

template <bool kWithZeros>
struct FloatScales {
  static constexpr bool kHasZeros = kWithZeros;
  const float* scales;
  const float* zeros;
  const int32_t* groups;  // of the span's steps

  MOE_INLINE FloatScales(const Staged& staged, int entry)
      : scales(staged.scales + entry), zeros(staged.zeros + entry), groups(staged.step_groups) {}

  static AsStored stage(const Weight& weight, const Tile& tile) {
    stage_bands(weight, tile, kBands, [](const Weight& weight, const Columns& band, const Staged& staged) {
      stage_float_scales(weight, band, staged.scales, 1);
      if (kHasZeros) stage_float_zeros(weight, band, staged.zeros);
    });
    return {};
  }

  MOE_INLINE void skip(int64_t spans) { groups += spans * kSpanSteps; }
  MOE_INLINE int64_t index_of(int step) const { return int64_t(groups[step]) * kStagedRows; }
};

// int4 with a span inside each group.
template <bool kWithZeros>
struct WideScales : FloatScales<kWithZeros> {
  using FloatScales<kWithZeros>::FloatScales;

  MOE_INLINE __m256 scale(int band) const { return _mm256_set1_ps(this->scales[this->index_of(0) + band * kBandRows]); }
  MOE_INLINE __m256 zero(int band) const { return _mm256_set1_ps(this->zeros[this->index_of(0) + band * kBandRows]); }
};

// Each half has a step's entries for the four bands. `late` is for the step's last 16 inputs.
struct PairScales {
  __m256 early, late, zeros;
};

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

// int4 with smaller groups.
template <bool kWithZeros>
struct NarrowScales : FloatScales<kWithZeros> {
  MOE_INLINE NarrowScales(const Staged& staged, int row)
      : FloatScales<kWithZeros>(staged, row % 4 * kBandRows + row / 4 * kBands) {}

  static AsStored stage(const Weight& weight, const Tile& tile) {
    FloatScales<kWithZeros>::stage(weight, tile);
    const Staged staged(weight, tile);
    interleave_bands(staged.scales, weight.scale.shape[1]);
    if (kWithZeros) interleave_bands(staged.zeros, weight.scale.shape[1]);
    return {};
  }

  MOE_INLINE PairScales of_pair(int pair) const {
    const auto of_steps = [&](const float* staged) {
      return _mm256_loadu2_m128(staged + this->index_of(2 * pair + 1), staged + this->index_of(2 * pair));
    };
    const __m256 scales = of_steps(this->scales);
    return {scales, scales, kWithZeros ? of_steps(this->zeros) : __m256{}};
  }
};

// Raises each row's exponents, [groups, kStagedRows], until its largest scale is at least 1. Smaller ones would
// underflow when they meet the inputs' scales. The quantiser's rows are like that already, but a caller's need not be.
struct RaisedExponents {
  static constexpr uint8_t kOne = 127;
  uint8_t amounts[kStagedRows];

  RaisedExponents(uint8_t* exponents, int64_t groups) {
    for (int first = 0; first < kStagedRows; first += sizeof(__m256i)) {
      uint8_t* const column = exponents + first;
      __m256i largest{};
      for (int64_t group = 0; group < groups; ++group)
        largest = _mm256_max_epu8(largest, read<__m256i>(column + group * kStagedRows));
      const __m256i amount = _mm256_subs_epu8(_mm256_set1_epi8(kOne), largest);
      write(amounts + first, amount);
      if (_mm256_testz_si256(amount, amount)) continue;
      for (int64_t group = 0; group < groups; ++group)
        write(column + group * kStagedRows, _mm256_add_epi8(read<__m256i>(column + group * kStagedRows), amount));
    }
  }

  MOE_INLINE float undo(float sum, int row) const { return amounts[row] ? std::ldexp(sum, -amounts[row]) : sum; }
};

// MXFP4's exponents or NVFP4's e4m3 values. There are so many that they stay bytes, [pairs, rows, groups, bands].
template <bool kIsE4m3>
struct ByteScales {
  static constexpr bool kHasZeros = false;
  static constexpr int kPairGroups = kIsE4m3 ? 4 : 2;
  static constexpr int kEntryBytes = kPairGroups * kBands;
  static constexpr int kPairBytes = kEntryBytes * kBandRows;
  const char* entry;

  MOE_INLINE ByteScales(const Staged& staged, int row)
      : entry(reinterpret_cast<const char*>(staged.scales) + row * kEntryBytes) {}

  static auto stage(const Weight& weight, const Tile& tile) {
    uint8_t* bytes = reinterpret_cast<uint8_t*>(tile.scratch);
    for (int band = 0; band < kBands; ++band)
      stage_bytes(weight.scale, columns_of(tile, band), bytes + band * kBandRows);
    const std::conditional_t<kIsE4m3, AsStored, RaisedExponents> change(bytes, weight.scale.shape[1]);
    const int64_t filled = weight.scale.shape[1] * kStagedRows;
    const int64_t end = round_up(filled, kSpanSteps / 2 * kPairBytes);
    std::memset(bytes + filled, 0, end - filled);
    for (int64_t pair = 0; pair < end; pair += kPairBytes) transpose(bytes + pair);
    return change;
  }

  // From [groups, bands, rows]. Each round of unpacking moves one bit of a byte's index from its front to its end.
  MOE_INLINE static void transpose(uint8_t* pair) {
    __m128i vectors[kEntryBytes];
    MOE_UNROLL
    for (int i = 0; i < kEntryBytes; ++i) {
      const int group = i / kBands;
      const int source = kIsE4m3 ? group % 2 * 2 + group / 2 : group;  // both steps' early groups come first
      vectors[i] = read<__m128i>(pair + source * kStagedRows + i % kBands * kBandRows);
    }
    MOE_UNROLL
    for (int moved = 1; moved < kEntryBytes; moved *= 2) {
      __m128i next[kEntryBytes];
      MOE_UNROLL
      for (int i = 0; i < kEntryBytes / 2; ++i) {
        next[2 * i] = _mm_unpacklo_epi8(vectors[i], vectors[i + kEntryBytes / 2]);
        next[2 * i + 1] = _mm_unpackhi_epi8(vectors[i], vectors[i + kEntryBytes / 2]);
      }
      MOE_UNROLL
      for (int i = 0; i < kEntryBytes; ++i) vectors[i] = next[i];
    }
    MOE_UNROLL
    for (int i = 0; i < kEntryBytes; ++i) write(pair + i * sizeof(__m128i), vectors[i]);
  }

  MOE_INLINE void skip(int64_t spans) { entry += spans * kSpanSteps / 2 * kPairBytes; }

  // An exponent of 0 gives 0 for 2^-127: a row's largest scale is at least 1. e4m3 comes out kE4m3Factor times too
  // small.
  MOE_INLINE PairScales of_pair(int pair) const {
    const char* bytes = entry + pair * kPairBytes;
    if (kIsE4m3) {
      const __m256i halves = e4m3_as_fp16(bytes);
      return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)),
              __m256{}};
    }
    const __m256 powers = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)), 23));
    return {powers, powers, __m256{}};
  }
};

}  // namespace fixed_point
}  // namespace
}  // namespace moe::cpu
