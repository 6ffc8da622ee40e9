// No intrinsics: the compiler turns vectors of four floats into SSE2, NEON or scalar code.
#define MOE_LANES 4
#define MOE_FIXED_POINT false
#include "../kernels/vectors.h"

namespace moe::cpu {
namespace {

constexpr int kMicroM = 3;

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

MOE_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }

MOE_INLINE Quad sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  const auto sum = [](Vec v) { return (v[0] + v[2]) + (v[1] + v[3]); };
  return Quad{sum(a), sum(b), sum(c), sum(d)};
}

MOE_INLINE Ints extend_int8(const char* p) {
  const Bits word = Bits{} + read<uint32_t>(p);
  return Ints(word * Bits{1 << 24, 1 << 16, 1 << 8, 1}) >> 24;
}

MOE_INLINE Vec widen_bf16(const char* p) { return Vec(__builtin_convertvector(read<Halves>(p), Bits) << 16); }

MOE_INLINE Vec widen_fp16(const char* p) {
  const Bits half = __builtin_convertvector(read<Halves>(p), Bits);
  const Ints magnitude = Ints(half & 0x7fff);
  const Ints normal = (magnitude << 13) + ((127 - 15) << 23);
  const Ints subnormal = Ints(__builtin_convertvector(magnitude, Vec) * 0x1p-24f);
  const Ints finite = magnitude < 0x0400 ? subnormal : normal;
  const Ints value = magnitude < 0x7c00 ? finite : normal | 0x7f800000;
  return Vec(Bits(value) | (half & 0x8000) << 16);
}

MOE_INLINE void narrow_fp16(Vec values, char* p) {
  const Ints magnitude = Ints(Bits(values) & 0x7fffffff);
  const Ints rebased = magnitude - ((127 - 15) << 23);
  const Ints normal = (rebased + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5 a float's last bit is 2^-24, as in a subnormal float16, so the addition does the rounding.
  const Ints subnormal = Ints(Vec(magnitude) + 0.5f) - Ints(splat(0.5f));
  const Ints finite = magnitude < Ints(splat(0x1p-14f)) ? subnormal : normal;
  const Ints special = magnitude > 0x7f800000 ? Ints{} + 0x7e00 : Ints{} + 0x7c00;
  const Ints half = magnitude < Ints(splat(0x1p16f)) ? finite : special;
  write(p, __builtin_convertvector(Bits(half) | (Bits(values) >> 16 & 0x8000), Halves));
}

constexpr struct E4m3Table {
  float values[256];

  constexpr E4m3Table() : values() {
    for (int code = 0; code < 256; ++code) {
      values[code] = (code & 127) == 127 ? e4m3_value(code) : e4m3_value(code) / kE4m3Factor;
    }
  }
} kE4m3;

MOE_INLINE void widen_e4m3(const char* p, Vec* values) {
  const auto at = [p](int i) { return kE4m3.values[uint8_t(p[i])]; };
  MOE_UNROLL
  for (int v = 0; v < 4; ++v) values[v] = Vec{at(4 * v), at(4 * v + 1), at(4 * v + 2), at(4 * v + 3)};
}

MOE_INLINE void widen_e4m3_pairs(const char* p, Vec* values) {
  MOE_UNROLL
  for (int v = 0; v < kStepVectors; ++v) {
    const auto at = [&](int pair) { return kE4m3.values[uint8_t(p[2 * (v / 2 * kLanes + pair) + v % 2])]; };
    values[v] = Vec{at(0), at(1), at(2), at(3)};
  }
}

struct NibbleTable {
  float values[16];

  void set(int code, float value) { values[code] = value; }
};

// Vector 2r + p holds nibble 4p + r of the four words.
MOE_INLINE void look_up_nibbles(const char* p, const NibbleTable& table, Vec* values) {
  MOE_UNROLL
  for (int v = 0; v < kStepVectors; ++v) {
    const int shift = 16 * (v % 2) + 4 * (v / 2);
    const auto at = [&](int word) { return table.values[read<uint32_t>(p + 4 * word) >> shift & 15]; };
    values[v] = Vec{at(0), at(1), at(2), at(3)};
  }
}

// The input of a step that `look_up_nibbles` leaves at `position`: of each eight, the even ones come first.
constexpr int nibble_input(int position) { return (position & 24) | (position & 3) << 1 | (position & 4) >> 2; }

}  // namespace
}  // namespace moe::cpu

#include "../kernels/table.h"

const moe::cpu::Kernels& moe::cpu::portable_kernels() { return prepared_kernels(); }
