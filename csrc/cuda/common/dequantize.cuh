// Weight formats, as policies that turn codes into 16-bit floats for a tensor core. Both kernel families use them.
//
// A lane works on two neighbouring rows, so one load fetches the scales of both. `factors` turns what was loaded into
// pairs of T, one half for each row, and `expand` gives two neighbouring inputs of one row:
//   4 bits: expand(word, r, ...) is inputs 8r + 2t and 8r + 2t + 1, from word t of the packed layout;
//   8 bits: expand(signed_halves, ...) takes two bytes, each sign-extended to 16 bits.
// The real weight is the expanded one times kSumScale and the row's scale, which the kernels apply to fp32 sums.
#pragma once
#include "cuda/common/numbers.cuh"

namespace moe {

struct Factors {
  uint32_t scales, zeros;
};

template <class T>
__host__ __device__ constexpr uint32_t powers_of_two(int exponent) {
  return 0x10001u * (kIsBf16<T> ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The selector with which `permute` sign-extends bytes 2i and 2i + 1.
__host__ __device__ constexpr uint32_t signed_halves(int i) { return 0x9180 + 0x2222 * i; }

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
  static constexpr int kBits = kCodeBits, kScaleBytes = kBytesOfScale;
  static constexpr int kGroupInputs = 32;  // the fewest that share a scale
  static constexpr bool kHasZeros = false, kHasBlocks = false;
  static constexpr bool kScalesSums = false;  // whether it is less work to take `centre`, and scale a group's sums
  static constexpr float kSumScale = 1.f;

  // What stands for scales and zero points that a weight does not have.
  __device__ static Factors absent(const Weights&) { return {}; }
};

template <class T>
struct Dense : FormatBase<T, 16, 0> {
  __device__ static Factors factors(Factors loaded, const Weights&) { return loaded; }
};

// An integer in the low byte of a float is a subnormal number, or the first normal ones, which continue in the same
// steps. One exact multiply-add lifts it and takes off the zero point, for the high nibble as for the low one.
template <class T, int kBits, int kLeastGroup>
struct Integer : FormatBase<T, kBits, 2> {
  using Other = std::conditional_t<kIsBf16<T>, half, bf16>;
  static constexpr int kGroupInputs = kLeastGroup;
  static constexpr bool kHasZeros = true, kScalesSums = kLeastGroup >= 128;
  static constexpr int kLift = kIsBf16<T> ? 127 : 15, kStillLow = kIsBf16<T> ? 6 : 9;  // exponents

  __device__ static Factors absent(const Weights&) { return {powers_of_two<T>(0), kBits == 4 ? 0x0808 : 0}; }
  __device__ static uint32_t unsigned_bytes(uint32_t halves) {
    return mask_and_flip(halves, 0x00ff00ff, kBits == 8 ? 0x00800080 : 0);
  }
  __device__ static bool has_other_scales(const Weights& w) {
    return w.scale_dtype == (kIsBf16<T> ? DType::kFp16 : DType::kBf16);
  }

  __device__ static Factors factors(Factors loaded, const Weights& w) {
    if (has_other_scales(w)) loaded.scales = pack<T>(unpack<Other>(loaded.scales).x, unpack<Other>(loaded.scales).y);
    const uint32_t zeros =
        kBits == 4 ? permute(loaded.zeros, 0, 0x4140) : unsigned_bytes(permute(loaded.zeros, 0, signed_halves(0)));
    return {multiply<T>(loaded.scales, powers_of_two<T>(kStillLow)),
            multiply<T>(zeros, powers_of_two<T>(kLift) | 0x80008000)};
  }

  // The code less its zero point, for a kernel that would rather scale its sums.
  __device__ static uint32_t centre(uint32_t word, int r, Factors f, int row) {
    return multiply_add<T>(word >> r / 2 * 8 & 0x000f000f << r % 2 * 4, powers_of_two<T>(kLift - r % 2 * 4),
                           spread<T>(f.zeros, row));
  }
  __device__ static float2 scales_of_centred(Factors loaded, const Weights& w) {
    const float2 scales = has_other_scales(w) ? unpack<Other>(loaded.scales) : unpack<T>(loaded.scales);
    return {scales.x * (1 << kStillLow), scales.y * (1 << kStillLow)};
  }

  __device__ static uint32_t expand(uint32_t word, int r, Factors f, int row) {
    return multiply<T>(centre(word, r, f, row), spread<T>(f.scales, row));
  }
  __device__ static uint32_t expand(uint32_t halves, Factors f, int row) {
    return multiply<T>(multiply_add<T>(unsigned_bytes(halves), powers_of_two<T>(kLift), spread<T>(f.zeros, row)),
                       spread<T>(f.scales, row));
  }
};

// The small floats' bits are moved to where T keeps its sign, its lowest exponent bits and its highest mantissa bits.
// That is the value times a power of two, which the scale takes out again. kSumScale keeps that scale finite in T.
template <class T>
struct Fp8 : FormatBase<T, 8, 4> {
  static constexpr bool kHasBlocks = true;
  static constexpr int kGroupInputs = 128;
  static constexpr float kSumScale = kIsBf16<T> ? 0x1p16f : 1.f;

  __device__ static Factors absent(const Weights&) { return {__float_as_uint(1.f)}; }
  __device__ static Factors factors(Factors loaded, const Weights&) {
    const float scale = __uint_as_float(loaded.scales) * ((kIsBf16<T> ? 0x1p120f : 0x1p8f) / kSumScale);
    return {pack<T>(scale, scale)};
  }
  __device__ static uint32_t expand(uint32_t halves, Factors f, int) {
    return multiply<T>(kIsBf16<T> ? halves << 4 & 0x87f087f0 : halves << 7 & 0xbf80bf80, f.scales);
  }
};

template <class T>
struct Fp4 : FormatBase<T, 4, 1> {
  static constexpr int kLostExponent = kIsBf16<T> ? 126 : 14;

  // Two codes of each half have their signs and magnitudes moved apart together. These are neighbours in bf16, and
  // a byte apart in fp16: other pairs would overlap.
  __device__ static uint32_t expand(uint32_t word, int r, Factors f, int row) {
    constexpr int kGap = kIsBf16<T> ? 6 : 3, kApart = kIsBf16<T> ? 4 : 8;
    constexpr uint32_t kSigns = 0x80008000, kMagnitudes = 0x70007000 >> kGap;
    const int later = 12 - 4 * r & kApart, first = 12 - 4 * r - later;
    const uint32_t magnitudes = first ? word << first - kGap : word >> kGap;
    const uint32_t both = select_bits(word << first, magnitudes, kSigns | kSigns >> kApart);
    return multiply<T>(both << later & (kSigns | kMagnitudes), spread<T>(f.scales, row));
  }
};

template <class T>
struct Mxfp4 : Fp4<T> {  // scales are at most 1: the row's scale holds the rest
  __device__ static Factors factors(Factors loaded, const Weights&) {
    const uint32_t exponents = permute(loaded.scales, 0, 0x4140) + 0x10001 * Fp4<T>::kLostExponent;
    if constexpr (kIsBf16<T>) return {exponents << 7};
    else return {pack<T>(__uint_as_float(exponents << 23), __uint_as_float(exponents >> 16 << 23))};
  }
};

template <class T>
struct Nvfp4 : Fp4<T> {
  static constexpr int kGroupInputs = 16;
  static constexpr float kSumScale = 0x1p8f;  // scales reach 448

  __device__ static Factors factors(Factors loaded, const Weights&) {
    const uint32_t codes = permute(loaded.scales, 0, signed_halves(0));
    const uint32_t scales = Fp8<T>::expand(codes, {powers_of_two<T>(kIsBf16<T> ? 120 : 8)}, 0);
    return {multiply<T>(scales, powers_of_two<T>(Fp4<T>::kLostExponent - 8))};
  }
};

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
