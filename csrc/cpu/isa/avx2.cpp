// AVX2 with FMA and F16C: Haswell, Zen and later.
#include <immintrin.h>

#define MOE_LANES 8
#define MOE_FIXED_POINT true
#include "../kernels/vectors.h"
#include "x86.h"

namespace moe::cpu {
namespace {

constexpr int kMicroM = 3;  // 4 x 3 accumulators, 3 vectors of x and one of weights fill the 16 registers

MOE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

MOE_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) { return sum_eight_lanes(a, b, c, d); }

MOE_INLINE Ints extend_int8(const char* p) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
MOE_INLINE Vec widen_bf16(const char* p) { return Vec(Bits(_mm256_cvtepu16_epi32(read<__m128i>(p))) << 16); }
MOE_INLINE Vec widen_fp16(const char* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
MOE_INLINE void narrow_fp16(Vec values, char* p) { write(p, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

MOE_INLINE void widen_e4m3(const char* p, Vec* values) {
  const __m256i halves = e4m3_as_fp16(p);
  values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
}

MOE_INLINE void widen_e4m3_pairs(const char* p, Vec* values) {
  const auto [even, odd] = e4m3_pairs_as_fp16(p);
  // The upper halves go through memory, since extracting them would take the port that converts.
  __m256i stored[] = {even, odd};
  asm("" : "+m"(stored));
  values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(even));
  values[1] = _mm256_cvtph_ps(_mm256_castsi256_si128(odd));
  values[2] = widen_fp16(reinterpret_cast<const char*>(&stored[0]) + sizeof(__m128i));
  values[3] = widen_fp16(reinterpret_cast<const char*>(&stored[1]) + sizeof(__m128i));
}

// AVX2 looks up 16 entries only by the byte. Every table's values are exact in bfloat16, so two lookups do.
struct alignas(32) NibbleTable {
  uint8_t low[16], high[16];

  void set(int code, float value) {
    const uint32_t bits = read<uint32_t>(&value);
    low[code] = bits >> 16;
    high[code] = bits >> 24;
  }
};

MOE_INLINE void look_up_nibbles(const char* p, const NibbleTable& table, Vec* values) {
  const auto twice = [](const void* bytes) { return _mm256_broadcastsi128_si256(read<__m128i>(bytes)); };
  const Bits shifts = {0, 0, 0, 0, 4, 4, 4, 4};
  const __m256i codes = __m256i(Bits(twice(p)) >> shifts & 0x0f0f0f0f);
  const __m256i low = _mm256_shuffle_epi8(twice(table.low), codes);
  const __m256i high = _mm256_shuffle_epi8(twice(table.high), codes);
  const Bits first = Bits(_mm256_unpacklo_epi8(low, high));
  const Bits second = Bits(_mm256_unpackhi_epi8(low, high));
  values[0] = Vec(first << 16);
  values[1] = Vec(second << 16);
  values[2] = Vec(first & 0xffff0000);
  values[3] = Vec(second & 0xffff0000);
}

// The input of a step that `look_up_nibbles` leaves at `position`: bits 2 and 3 change places.
constexpr int nibble_input(int position) { return (position & 19) | (position & 4) << 1 | (position & 8) >> 1; }

}  // namespace
}  // namespace moe::cpu

#include "../kernels/table.h"

const moe::cpu::Kernels& moe::cpu::avx2_kernels() { return prepared_kernels(); }
