// Vectors of MOE_LANES floats, in the compiler's own notation.
//
// Everything in kernels/ and isa/ has internal linkage, and calls no template of the standard library. Otherwise the
// linker could keep the AVX-512 copy of a function for all three instruction sets.
#pragma once
#include "../kernels.h"

#define MOE_INLINE [[gnu::always_inline]] inline
#define MOE_UNROLL _Pragma("GCC unroll 32")

namespace moe::cpu {
namespace {

constexpr int kLanes = MOE_LANES;
constexpr int kStepVectors = kStep / kLanes;
constexpr int kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Quad = float __attribute__((vector_size(16)));

MOE_INLINE Vec load(const void* address) { return read<Vec>(address); }
MOE_INLINE Vec splat(float value) { return value - Vec{}; }
MOE_INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// The address may lie past the end of a tensor, so it is not formed as a pointer.
MOE_INLINE void prefetch(const char* base, int64_t offset) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

constexpr float e4m3_value(int code) {
  const int exponent = code >> 3 & 15;
  const int mantissa = code & 7;
  if (exponent == 15 && mantissa == 7) return __builtin_nanf("");
  const float magnitude = (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) / 512.0f;
  return code & 128 ? -magnitude : magnitude;
}

// Decoded e4m3 values are this many times too small, since x86 reads the codes' bits as float16.
constexpr float kE4m3Factor = 256;

}  // namespace
}  // namespace moe::cpu
