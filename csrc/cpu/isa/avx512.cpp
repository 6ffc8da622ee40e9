// AVX-512 F, BW, DQ and VL: Skylake servers, Zen 4 and later.
#include <immintrin.h>

#define MOE_LANES 16
#define MOE_FIXED_POINT true
#include "../kernels/vectors.h"
#include "x86.h"

namespace moe::cpu {
namespace {

constexpr int kMicroM = 6;  // 4 x 6 accumulators, 6 vectors of x and one of weights, in 32 registers

MOE_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

MOE_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const auto fold = [](Vec v) { return _mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1); };
  return sum_eight_lanes(fold(a), fold(b), fold(c), fold(d));
}

MOE_INLINE Ints extend_int8(const char* p) { return Ints(_mm512_cvtepi8_epi32(read<__m128i>(p))); }
MOE_INLINE Vec widen_bf16(const char* p) { return Vec(Bits(_mm512_cvtepu16_epi32(read<__m256i>(p))) << 16); }
MOE_INLINE Vec widen_fp16(const char* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
MOE_INLINE void narrow_fp16(Vec values, char* p) { write(p, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }
MOE_INLINE void widen_e4m3(const char* p, Vec* values) { values[0] = _mm512_cvtph_ps(e4m3_as_fp16(p)); }

MOE_INLINE void widen_e4m3_pairs(const char* p, Vec* values) {
  const auto [even, odd] = e4m3_pairs_as_fp16(p);
  values[0] = _mm512_cvtph_ps(even);
  values[1] = _mm512_cvtph_ps(odd);
}

struct NibbleTable {
  Vec values;

  void set(int code, float value) { values[code] = value; }
};

// A permutation reads the low four bits of each index, so the codes need no mask.
MOE_INLINE void look_up_nibbles(const char* p, const NibbleTable& table, Vec* values) {
  const Bits words = Bits(_mm512_broadcast_i32x4(read<__m128i>(p)));
  const Bits shifts = {0, 0, 0, 0, 16, 16, 16, 16, 4, 4, 4, 4, 20, 20, 20, 20};
  values[0] = _mm512_permutexvar_ps(__m512i(words >> shifts), table.values);
  values[1] = _mm512_permutexvar_ps(__m512i(words >> (shifts + 8)), table.values);
}

// The input of a step that `look_up_nibbles` leaves at `position`: of each eight, the even ones come first.
constexpr int nibble_input(int position) { return (position & 24) | (position & 3) << 1 | (position & 4) >> 2; }

}  // namespace
}  // namespace moe::cpu

#include "../kernels/table.h"

const moe::cpu::Kernels& moe::cpu::avx512_kernels() { return prepared_kernels(); }
