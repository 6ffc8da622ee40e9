// Work on single rows: conversions, the activation, and the weighted sum of experts' outputs.
#pragma once
#include "vectors.h"

namespace moe::cpu {
namespace {

MOE_INLINE int bytes_of(DType dtype) { return dtype == DType::kFp32 ? 4 : 2; }

MOE_INLINE Vec widen_int8(const char* p) { return __builtin_convertvector(extend_int8(p), Vec); }

MOE_INLINE Vec widen(const char* p, DType dtype) {
  return dtype == DType::kBf16 ? widen_bf16(p) : dtype == DType::kFp16 ? widen_fp16(p) : load(p);
}

MOE_INLINE void narrow(Vec values, char* p, DType dtype) {
  if (dtype == DType::kFp32) return write(p, values);
  if (dtype == DType::kFp16) return narrow_fp16(values, p);
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  const Bits bits = Bits(values);
  const Bits nearest = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(p, __builtin_convertvector(values == values ? nearest : Bits{} + 0x7fc0, Halves));
}

MOE_INLINE void copy_element(char* target, const char* source, int bytes) {
  if (bytes == 4) return write(target, read<uint32_t>(source));
  write(target, read<uint16_t>(source));
}

void load_row(const char* source, DType dtype, int64_t stride, int64_t count, float* values) {
  if (dtype == DType::kFp64) {  // a bias or router weights may be
    for (int64_t i = 0; i < count; ++i) values[i] = read<double>(source + i * stride);
    return;
  }
  const int bytes = bytes_of(dtype);
  int64_t i = 0;
  for (; stride == bytes && i + kLanes <= count; i += kLanes) write(values + i, widen(source + i * bytes, dtype));
  for (; i < count; i += kLanes) {
    const int lanes = smaller(kLanes, count - i);
    char gathered[sizeof(Vec)] = {};
    for (int l = 0; l < lanes; ++l) copy_element(gathered + l * bytes, source + (i + l) * stride, bytes);
    const Vec widened = widen(gathered, dtype);
    for (int l = 0; l < lanes; ++l) values[i + l] = widened[l];
  }
}

void store_row(const float* values, int64_t count, char* target, DType dtype, int64_t stride) {
  const int bytes = bytes_of(dtype);
  int64_t i = 0;
  for (; stride == bytes && i + kLanes <= count; i += kLanes) narrow(load(values + i), target + i * bytes, dtype);
  for (; i < count; i += kLanes) {
    const int lanes = smaller(kLanes, count - i);
    Vec part = {};
    for (int l = 0; l < lanes; ++l) part[l] = values[i + l];
    char narrowed[sizeof(Vec)];
    narrow(part, narrowed, dtype);
    for (int l = 0; l < lanes; ++l) copy_element(target + (i + l) * stride, narrowed + l * bytes, bytes);
  }
}

void add_scaled(const float* values, float factor, int64_t count, float* total) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) write(total + i, load(total + i) + load(values + i) * factor);
  for (; i < count; ++i) total[i] += values[i] * factor;
}

// Comparisons with NaN are false, so these pass it on.
MOE_INLINE Vec at_most(Vec x, float limit) { return x > limit ? splat(limit) : x; }
MOE_INLINE Vec at_least(Vec x, float limit) { return x < limit ? splat(limit) : x; }

// e^x = 2^n e^r with |r| <= ln(2) / 2, where a Taylor series of degree 7 is good to the last bit.
// It is infinite from 88.4, and never below e^-87, which is all that a sigmoid needs.
MOE_INLINE Vec exponential(Vec x) {
  constexpr float kLog2E = 1.44269504f;
  constexpr float kLn2High = 0.693359375f;  // has few bits, so that its multiples are exact
  constexpr float kLn2Low = -2.12194440e-4f;
  constexpr float kRounder = 0x1.8p23f;  // a sum with it holds the nearest integer in its low bits
  x = at_most(at_least(x, -87), 89);
  const Vec rounded = x * kLog2E + kRounder;
  const Vec n = rounded - kRounder;
  const Vec r = (x - n * kLn2High) - n * kLn2Low;
  Vec series = splat(1.0f / 5040);
  constexpr float kCoefficients[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
  MOE_UNROLL
  for (const float coefficient : kCoefficients) series = fma(series, r, splat(coefficient));
  return series * Vec((Bits(rounded) + 127) << 23);
}

MOE_INLINE Vec times_sigmoid(Vec value, Vec of) { return value / (1.0f + exponential(-of)); }

MOE_INLINE Vec apply_function(const Activation& activation, Vec g) {
  switch (activation.function) {
    case Function::kIdentity: return g;
    case Function::kRelu2: return at_least(g, 0) * at_least(g, 0);
    case Function::kSwish: return times_sigmoid(g, activation.alpha * g);
    case Function::kGeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
      return times_sigmoid(g, 2 * 0.79788456f * g * (1.0f + 0.044715f * g * g));
    case Function::kGelu:
      for (int l = 0; l < kLanes; ++l) g[l] = 0.5f * g[l] * __builtin_erfcf(g[l] * -0.70710678f);
      return g;
  }
  __builtin_unreachable();
}

void activate(const Activation& activation, const float* h, int64_t width, float* out) {
  for (int64_t i = 0; i < width; i += kLanes) {
    if (!activation.is_gated) {
      write(out + i, apply_function(activation, load(h + i)));
      continue;
    }
    Vec gate = load(h + i);
    Vec up = load(h + width + i);
    if (activation.interleaved) {
      MOE_UNROLL
      for (int l = 0; l < kLanes; ++l) {
        gate[l] = h[2 * (i + l)];
        up[l] = h[2 * (i + l) + 1];
      }
    }
    gate = at_most(gate, activation.gate_limit);
    up = at_most(at_least(up, -activation.limit), activation.limit);
    write(out + i, apply_function(activation, gate) * (up + activation.shift));
  }
}

}  // namespace
}  // namespace moe::cpu
