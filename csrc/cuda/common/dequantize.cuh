// Weight formats, as policies that turn codes into 16-bit floats (T) for a tensor core:
//
//   weight = (code - zero point) * group scale * row scale
//
// A lane works on two neighbouring rows, so one load fetches a group's scales for both. `prepare` turns what was loaded
// into pairs of T, with a half for each row. A word of codes then yields two neighbouring inputs of one row at a time:
// at 4 bits, pair r of word t is inputs 8r + 2t and 8r + 2t + 1 of the packed layout; at 8 bits it is bytes 2r, 2r + 1.
//
// A main loop applies the group scale in one of two ways:
//   to the weights   `dequantize` multiplies by it in T, which is right only for scales that T has the range for;
//   to the sums      `decode` leaves it out, and the group's float32 partial sums are multiplied by `sum_scales`.
// Either way, the epilogue multiplies the accumulators by kSumScale and by the row scale.
#pragma once
#include "cuda/common/numbers.cuh"

namespace moe {

// Of one group, for a lane's two rows.
struct QuantParams {
  uint32_t scales;
  uint32_t zeros;
};

constexpr uint32_t kBothHalves = 0x00010001;
constexpr uint32_t kHalfSigns = 0x80008000;
constexpr uint32_t kByteSigns = 0x80808080;

// 2^exponent in both halves.
template <class T>
__host__ __device__ constexpr uint32_t powers_of_two(int exponent) {
  return kBothHalves * (kIsBf16<T> ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

__device__ inline uint32_t permute(uint32_t word, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(selector));
  return result;
}

// Bytes 2i and 2i + 1, each sign-extended to a half.
__device__ inline uint32_t signed_halves(uint32_t word, int i) { return permute(word, 0x9180 + 0x2222 * i); }

// Bytes 0 and 1, each zero-extended to a half.
__device__ inline uint32_t unsigned_halves(uint32_t word) { return permute(word, 0x4140); }

// (bits & mask) ^ flip. Left to the compiler, two constants take two instructions.
__device__ inline uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flip));
  return bits;
}

// (chosen & mask) | (other & ~mask), likewise.
__device__ inline uint32_t select_bits(uint32_t chosen, uint32_t other, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(chosen) : "r"(other), "r"(mask));
  return chosen;
}

template <class Type, int kCodeBits, int kBytesOfScale>
struct FormatBase {
  using T = Type;
  static constexpr int kBits = kCodeBits;
  static constexpr int kScaleBytes = kBytesOfScale;
  static constexpr int kGroupInputs = 32;  // the fewest that share a scale
  static constexpr bool kHasZeros = false;
  static constexpr bool kHasBlocks = false;
  static constexpr bool kHidesNan = false;  // a NaN code comes out as a number, so a main loop needs a NanWatch
  static constexpr float kSumScale = 1.f;

  // Whether there are scales that `dequantize` cannot take. `misfits` is then nonzero for a word of stored scales that
  // holds one, and a main loop must scale the sums there.
  static constexpr bool kHasMisfits = false;

  // Whether the mma.sync kernels always scale the sums, because for them that is no more work.
  static constexpr bool kScalesSums = false;

  // What stands for scales and zero points that a weight does not have.
  __device__ static QuantParams absent(const Weights&) { return {}; }
};

template <class T>
struct Dense : FormatBase<T, 16, 0> {
  __device__ static QuantParams prepare(QuantParams loaded, const Weights&) { return loaded; }
  __device__ static uint32_t dequantize(uint32_t word, int, QuantParams, int) { return word; }
};

// An integer in the low byte of a float is a subnormal number, or one of the first normal ones, which continue in the
// same steps. One exact multiply-add lifts it and takes off the zero point, for the high nibble as for the low one.
// T has no power of two that lifts it all the way, so the result is still too small by 2^kStillLow.
template <class T, int kBits, int kLeastGroup>
struct Integer : FormatBase<T, kBits, 2> {
  using Other = std::conditional_t<kIsBf16<T>, half, bf16>;
  static constexpr int kGroupInputs = kLeastGroup;
  static constexpr bool kHasZeros = true;
  static constexpr bool kHasMisfits = !kIsBf16<T>;
  static constexpr bool kScalesSums = kLeastGroup >= 128 || kHasMisfits;
  static constexpr int kLift = kIsBf16<T> ? 127 : 15;
  static constexpr int kStillLow = kIsBf16<T> ? 6 : 9;

  __device__ static QuantParams absent(const Weights&) { return {powers_of_two<T>(0), kBits == 4 ? 0x0808 : 0}; }

  __device__ static bool has_other_scales(const Weights& w) {
    return w.scale_dtype == (kIsBf16<T> ? DType::kFp16 : DType::kBf16);
  }

  // Two signed bytes plus 128. Codes and zero points both get it, so it cancels.
  __device__ static uint32_t biased_halves(uint32_t word, int i) {
    return mask_and_flip(signed_halves(word, i), 0x00ff00ff, 0x00800080);
  }

  __device__ static QuantParams prepare(QuantParams loaded, const Weights& w) {
    if (has_other_scales(w)) {
      const float2 scales = unpack<Other>(loaded.scales);
      loaded.scales = pack<T>(scales.x, scales.y);
    }
    const uint32_t zeros = kBits == 4 ? unsigned_halves(loaded.zeros) : biased_halves(loaded.zeros, 0);
    return {multiply<T>(loaded.scales, powers_of_two<T>(kStillLow)),
            multiply<T>(zeros, powers_of_two<T>(kLift) | kHalfSigns)};
  }

  __device__ static uint32_t decode(uint32_t word, int r, QuantParams params, int row) {
    const int shift = kBits == 4 ? r % 2 * 4 : 0;  // of a high nibble, which stays where it is
    const uint32_t codes = kBits == 4 ? (word >> r / 2 * 8) & (0x000f000f << shift) : biased_halves(word, r);
    return multiply_add<T>(codes, powers_of_two<T>(kLift - shift), spread<T>(params.zeros, row));
  }

  __device__ static float2 sum_scales(QuantParams loaded, const Weights& w) {
    const float2 scales = has_other_scales(w) ? unpack<Other>(loaded.scales) : unpack<T>(loaded.scales);
    return {scales.x * (1 << kStillLow), scales.y * (1 << kStillLow)};
  }

  __device__ static uint32_t dequantize(uint32_t word, int r, QuantParams params, int row) {
    return multiply<T>(decode(word, r, params, row), spread<T>(params.scales, row));
  }

  // In float16, `prepare` overflows from 2^7, and below 2^-17 it rounds a bfloat16 scale. Sizes order as their bits do.
  __device__ static uint32_t misfits(uint32_t scales, const Weights& w) {
    const uint32_t sizes = scales & ~kHalfSigns;
    auto at_least = [&](uint32_t bounds) { return (sizes + (kHalfSigns - bounds)) & kHalfSigns; };
    if (!has_other_scales(w)) return at_least(powers_of_two<half>(7));
    const uint32_t too_small = at_least(kBothHalves) & ~at_least(powers_of_two<bf16>(-17));
    return at_least(powers_of_two<bf16>(7)) | too_small;
  }
};

// A small float's bits are moved to where T keeps its sign, its lowest exponent bits and its highest mantissa bits.
// That is its value, too small by a power of two that the scale makes up for.
template <class T>
__device__ inline uint32_t fp8_bits_as(uint32_t word, int i) {
  const uint32_t halves = signed_halves(word, i);
  return kIsBf16<T> ? (halves << 4) & 0x87f087f0 : (halves << 7) & 0xbf80bf80;
}

#ifdef __CUDA_ARCH__
constexpr bool kConvertsFp8 = __CUDA_ARCH__ >= 10 * kConvertsFp8From;
#else
constexpr bool kConvertsFp8 = false;
#endif

// Bytes 2i and 2i + 1. After a mov, either half of the word is a free operand. A shift would take an instruction.
__device__ inline uint32_t convert_fp8(uint32_t word, int i) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  return bits_as<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(halves[i], __NV_E4M3));
}

// Both rows are in one block, and share a float32 scale.
template <class T>
struct Fp8 : FormatBase<T, 8, 4> {
  static constexpr int kGroupInputs = 128;
  static constexpr bool kHasBlocks = true;
  static constexpr bool kIsConverted = kConvertsFp8 && !kIsBf16<T>;
  static constexpr bool kHidesNan = !kIsConverted;
  static constexpr bool kHasMisfits = true;
  static constexpr bool kScalesSums = true;

  // Float16 weights are held 2^7 times too large. That centres the scales that fit on those of real models, and still
  // leaves room for the scale 1 of a weight without blocks.
  static constexpr float kSumScale = kIsBf16<T> ? 1.f : 0x1p-7f;
  static constexpr float kLost = kIsBf16<T> ? 0x1p120f : kIsConverted ? 1.f : 0x1p8f;
  static constexpr float kLeastScale = kIsBf16<T> ? 0x1p-117f : 0x1p-18f;
  static constexpr float kLargestScale = kIsBf16<T> ? 0x1p7f : 1.f;

  __device__ static QuantParams absent(const Weights&) { return {__float_as_uint(1.f)}; }

  __device__ static QuantParams prepare(QuantParams loaded, const Weights&) {
    const float scale = __uint_as_float(loaded.scales) * (kLost / kSumScale);
    return {pack<T>(scale, scale)};
  }

  // The codes over kLost.
  __device__ static uint32_t bits_of(uint32_t word, int r) {
    if constexpr (kIsConverted) return convert_fp8(word, r);
    else return fp8_bits_as<T>(word, r);
  }

  __device__ static uint32_t dequantize(uint32_t word, int r, QuantParams params, int) {
    return multiply<T>(bits_of(word, r), params.scales);
  }

  // The codes times 2^-8, unless the hardware converts them.
  __device__ static uint32_t decode(uint32_t word, int r, QuantParams, int) {
    const uint32_t bits = bits_of(word, r);
    return kIsBf16<T> ? multiply<T>(bits, powers_of_two<bf16>(112)) : bits;
  }

  __device__ static float2 sum_scales(QuantParams loaded, const Weights&) {
    const float scale = __uint_as_float(loaded.scales) * ((kIsConverted ? 1.f : 0x1p8f) / kSumScale);
    return {scale, scale};
  }

  __device__ static uint32_t misfits(uint32_t scale, const Weights&) {
    const float size = fabsf(__uint_as_float(scale));
    return !(size == 0.f || (size >= kLeastScale && size <= kLargestScale));
  }
};

// Moved into T bit by bit, FP8's NaN would be the number 480. So a lane watches the codes of a row as they pass, and
// makes one of its operands a NaN if it has seen any, which the tensor core then spreads to the row's sums.
template <class Format>
struct NanWatch {
  uint32_t seen = 0;

#if __CUDA_ARCH__ >= 900
  static constexpr uint32_t kNans = kBothHalves * (0x7f << 4);  // as bfloat16, the only T that hides them here

  // NaN is the largest code. With their bits compared as float16, two pairs take one instruction.
  __device__ void see(uint32_t word, int r) {
    if constexpr (Format::kHidesNan)
      seen = bits_as<uint32_t>(__hmax2(bits_as<__half2>(seen), __habs2(bits_as<__half2>(Format::bits_of(word, r)))));
  }

  __device__ bool has_nan() const { return (seen + kHalfSigns - kNans) & kHalfSigns; }
#else
  // Adding 1 flips the sign only of 0x7f and 0xff.
  __device__ void see(uint32_t word, int r) {
    if (Format::kHidesNan && r == 0) seen |= (word + 0x01010101) ^ word;
  }

  __device__ bool has_nan() const { return seen & kByteSigns; }
#endif

  __device__ uint32_t spoil(uint32_t operand) const { return has_nan() ? ~0u : operand; }
};

template <class T>
struct Fp4 : FormatBase<T, 4, 1> {
  static constexpr int kLostExponent = kIsBf16<T> ? 126 : 14;

  // Two codes of each half have their signs and magnitudes moved apart together. These are neighbours in bfloat16, and
  // a byte apart in float16: other pairs would overlap.
  __device__ static uint32_t bits_of(uint32_t word, int r) {
    constexpr int kGap = kIsBf16<T> ? 6 : 3;  // between T's sign and the place of a code's magnitude
    constexpr int kApart = kIsBf16<T> ? 4 : 8;
    constexpr uint32_t kMagnitudes = 0x70007000 >> kGap;
    const int sign_shift = 12 - 4 * r;
    const int own_shift = sign_shift & kApart;
    const int shared_shift = sign_shift - own_shift;
    const uint32_t magnitudes = shared_shift ? word << (shared_shift - kGap) : word >> kGap;
    const uint32_t both = select_bits(word << shared_shift, magnitudes, kHalfSigns | kHalfSigns >> kApart);
    return (both << own_shift) & (kHalfSigns | kMagnitudes);
  }

  __device__ static uint32_t dequantize(uint32_t word, int r, QuantParams params, int row) {
    return multiply<T>(bits_of(word, r), spread<T>(params.scales, row));
  }
};

// A scale is a byte b that stands for 2^(b - 127). The quantiser and the checkpoint readers move each row's largest
// exponent to the row scale, so that it takes other tensors, or a spread past 2^23 in float16, to make a misfit.
template <class T>
struct Mxfp4 : Fp4<T> {
  using Fp4<T>::kLostExponent;
  static constexpr bool kHasMisfits = true;
  static constexpr bool kScalesSums = !kIsBf16<T>;  // where `decode` needs no multiplication
  static constexpr int kLeastByte = kIsBf16<T> ? 0 : 104;

  __device__ static QuantParams prepare(QuantParams loaded, const Weights&) {
    const uint32_t exponents = unsigned_halves(loaded.scales) + kBothHalves * kLostExponent;
    if constexpr (kIsBf16<T>) return {exponents << 7};
    else return {pack<T>(__uint_as_float(exponents << 23), __uint_as_float(exponents >> 16 << 23))};
  }

  __device__ static uint32_t decode(uint32_t word, int r, QuantParams, int) {
    const uint32_t bits = Fp4<T>::bits_of(word, r);
    return kIsBf16<T> ? multiply<T>(bits, powers_of_two<T>(kLostExponent)) : bits;
  }

  // In float32 the byte 0 is a subnormal number, and 255 (a NaN) is infinite.
  __device__ static float2 sum_scales(QuantParams loaded, const Weights&) {
    constexpr float kLost = kIsBf16<T> ? 1.f : 0x1p14f;
    auto scale = [](uint32_t byte) { return __uint_as_float(max(byte << 23, 1u << 22)) * kLost; };
    return {scale(loaded.scales & 0xff), scale(loaded.scales >> 8)};
  }

  // Bytes from kLeastByte to 127 fit.
  __device__ static uint32_t misfits(uint32_t bytes, const Weights&) {
    const uint32_t too_small = kLeastByte ? ~(bytes + 0x01010101u * (128 - kLeastByte)) : 0;
    return (bytes | too_small) & kByteSigns;
  }
};

// Scales are FP8, and each times each code is exact in T.
template <class T>
struct Nvfp4 : Fp4<T> {
  static constexpr int kGroupInputs = 16;
  static constexpr float kSumScale = 0x1p8f;  // scales reach 448

  __device__ static QuantParams prepare(QuantParams loaded, const Weights&) {
    const uint32_t scales = multiply<T>(fp8_bits_as<T>(loaded.scales, 0), powers_of_two<T>(kIsBf16<T> ? 120 : 8));
    const uint32_t lifted = multiply<T>(scales, powers_of_two<T>(Fp4<T>::kLostExponent - 8));
    // The NaN has become 480. Of all scales only that one overflows here, and infinity times 0 is a NaN again.
    constexpr uint32_t kOverflows = kBothHalves * (kIsBf16<T> ? 0x7b0c : 0x5860);  // 1.09375 times 2^119 or 2^7
    return {multiply_add<T>(multiply<T>(scales, kOverflows), 0, lifted)};
  }
};

// One register of an mma's A operand: pair r of a word of codes, with or without the group scale.
template <class Format, bool kScalesSums>
__device__ inline uint32_t weight_pair(uint32_t word, int r, QuantParams params, int row) {
  if constexpr (kScalesSums) return Format::decode(word, r, params, row);
  else return Format::dequantize(word, r, params, row);
}

// Adds the partial sums of one mma tile, whose first two are of the lane's first row.
__device__ inline void add_scaled(float* sums, const float (&partial_sums)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(partial_sums[i], i < 2 ? scales.x : scales.y, sums[i]);
}

// Calls `use` with the policy of some weights. Only at 4 bits does it pay to know that groups are large.
template <class T, class Use>
void with_format(const Weights& w, Use use) {
  switch (w.kind) {
    case Kind::kDense: return use(Dense<T>{});
    case Kind::kInt4: return w.group_shift < 7 ? use(Integer<T, 4, 32>{}) : use(Integer<T, 4, 128>{});
    case Kind::kInt8: return use(Integer<T, 8, 32>{});
    case Kind::kFp8: return use(Fp8<T>{});
    case Kind::kMxfp4: return use(Mxfp4<T>{});
    case Kind::kNvfp4: return use(Nvfp4<T>{});
  }
}

template <class Use>
void with_format(const Gemm& gemm, Use use) {
  gemm.dtype == DType::kBf16 ? with_format<bf16>(gemm.w, use) : with_format<half>(gemm.w, use);
}

}  // namespace moe
