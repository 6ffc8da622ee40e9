// What AVX2 and AVX-512 do alike.
#pragma once
#include <immintrin.h>

#include "../kernels/vectors.h"

namespace moe::cpu {
namespace {

// Unpacks and adds, because hadd is slow on Zen.
MOE_INLINE Quad sum_eight_lanes(__m256 a, __m256 b, __m256 c, __m256 d) {
  const __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
  const __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
  const __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
  return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
}

// 16 codes. Sign extension leaves a copy of the sign in the exponent's top bit, which must be set for NaN alone.
// Adding one to the code flips that copy just where the seven bits below are all ones.
MOE_INLINE __m256i e4m3_as_fp16(const char* p) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(read<__m128i>(p)), 7);
  const __m256i carried = _mm256_add_epi16(shifted, _mm256_set1_epi16(0x0080));
  return shifted ^ (carried & _mm256_set1_epi16(0x4000));
}

// The same for 16 pairs of codes, in fewer operations. A NaN may come out in its pair's other place, which makes no
// difference to a dot product.
struct Fp16Pairs {
  __m256i even, odd;
};

MOE_INLINE Fp16Pairs e4m3_pairs_as_fp16(const char* p) {
  const __m256i codes = read<__m256i>(p);
  const __m256i fields = _mm256_set1_epi16(0xbf80);
  const __m256i past_largest = _mm256_subs_epu8(_mm256_add_epi8(codes, codes), _mm256_set1_epi8(0xfd));
  const __m256i nans = _mm256_cmpgt_epi16(past_largest, __m256i{});
  return {_mm256_maddubs_epi16(_mm256_set1_epi16(0x0080), codes) & fields,
          (_mm256_srai_epi16(codes, 1) & fields) | nans};
}

}  // namespace
}  // namespace moe::cpu
