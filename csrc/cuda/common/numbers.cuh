// Pairs of 16-bit floats in a register, loads of a type known only at run time, and the activation functions.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "cuda/api.h"

namespace moe {

using bf16 = __nv_bfloat16;
using fp8 = __nv_fp8_e4m3;
constexpr unsigned kAllLanes = ~0u;
constexpr float kFp8Max = 448.f;
constexpr float kLog2E = 1.4426950409f;
constexpr float kLeastFastGate = -5.f;
constexpr float kLeastMaximum = 1e-30f;  // keeps the scale of an all-zero row, and its inverse, finite

template <class T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
template <class T>
using Two = std::conditional_t<kIsBf16<T>, __nv_bfloat162, __half2>;

template <class To, class From>
__device__ inline To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return reinterpret_cast<const To&>(from);
}

// Makes ptxas keep a value, where it would rather work it out again for every K tile.
__device__ inline uint32_t settled(uint32_t value) { return __shfl_sync(kAllLanes, value, threadIdx.x); }

template <class Value>
__device__ inline Value warp_sum(Value value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <class T>
__device__ inline uint32_t pack(float low, float high) {
  if constexpr (kIsBf16<T>) return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  else return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

template <class T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (kIsBf16<T>) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  else return __half22float2(bits_as<__half2>(pair));
}

template <class T>
__device__ inline void unpack(uint4 vector, float (&values)[8]) {
  const uint32_t pairs[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) values[2 * i] = unpack<T>(pairs[i]).x, values[2 * i + 1] = unpack<T>(pairs[i]).y;
}

__device__ inline uint32_t pack_fp8(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// The conversion to FP8 saturates, so an infinity must become a NaN first, or it would pass for 448.
__device__ inline float scale_for_fp8(float value, float factor) { return fmaf(value, factor, value * 0.f); }

// One half of a pair in both halves. The arithmetic that takes the result does this for free.
template <class T>
__device__ inline uint32_t spread(uint32_t pair, int half) {
  const Two<T> two = bits_as<Two<T>>(pair);
  if constexpr (kIsBf16<T>) return bits_as<uint32_t>(half ? __high2bfloat162(two) : __low2bfloat162(two));
  else return bits_as<uint32_t>(half ? __high2half2(two) : __low2half2(two));
}

template <class T>
__device__ inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  return bits_as<uint32_t>(__hfma2(bits_as<Two<T>>(a), bits_as<Two<T>>(b), bits_as<Two<T>>(c)));
}

template <class T>
__device__ inline uint32_t multiply(uint32_t a, uint32_t b) {
  return bits_as<uint32_t>(__hmul2_rn(bits_as<Two<T>>(a), bits_as<Two<T>>(b)));
}

// Reading in two steps lets several loads be in flight before the first is needed.
__device__ inline uint32_t read_bits(Floats floats, size_t index) {
  if (floats.dtype == DType::kFp32) return __ldcg(static_cast<const uint32_t*>(floats.data) + index);
  return __ldcg(static_cast<const uint16_t*>(floats.data) + index);
}

__device__ inline float widen(uint32_t bits, DType dtype) {
  return dtype == DType::kFp16 ? unpack<half>(bits).x : __uint_as_float(dtype == DType::kBf16 ? bits << 16 : bits);
}

__device__ inline float read(Floats floats, size_t index) { return widen(read_bits(floats, index), floats.dtype); }

// x * sigmoid(exponent * ln 2), to a few bits of float32 however small it is.
__device__ inline float times_sigmoid(float x, float exponent) {
  float power;
  float share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-exponent));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.f + power));
  return x * share;
}

// With one special-function instruction in place of two. But 1 + tanh cancels, so below kLeastFastGate its error
// would pass float16's rounding.
__device__ inline float fast_silu(float gate) {
  const float half = 0.5f * gate;
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(half));
  return fmaf(half, tanh, half);
}

// Has the bits of `fast_silu` wherever that is good enough.
__device__ inline float silu(float gate) {
  return gate < kLeastFastGate ? times_sigmoid(gate, gate * kLog2E) : fast_silu(gate);
}

// (1 + tanh(z)) / 2 is sigmoid(2z). Clamps are comparisons, not fminf, so that a NaN stays one.
__device__ inline float gate(const FittedActivation& a, float gate, float up) {
  gate = gate > a.gate_limit ? a.gate_limit : gate;
  up = fabsf(up) > a.limit ? copysignf(a.limit, up) : up;
  const float square = fminf(gate * gate, 49.f);  // past 7 the polynomial must not turn back
  const float slope = fmaf(fmaf(a.c2, square, a.c1), square, a.c0);
  return times_sigmoid(gate, gate * slope * (2 * kLog2E)) * (up + a.shift);
}

__device__ inline float relu2(float x) { return x < 0.f ? 0.f : x * x; }

// An activation's value, and its derivatives by the gate and by the up value.
struct Derivatives {
  float value;
  float by_gate;
  float by_up;
};

__device__ inline float fast_sigmoid(float x) { return __fdividef(1.f, 1.f + __expf(-x)); }

__device__ inline Derivatives differentiate_silu(float gate, float up) {
  const float share = fast_sigmoid(gate);
  const float silu = gate * share;
  return {silu * up, fmaf(silu, 1.f - share, share) * up, silu};
}

// That of `gate`, since (1 + tanh(z)) / 2 is sigmoid(2 z).
__device__ inline Derivatives differentiate_gate(const FittedActivation& a, float gate, float up) {
  const bool is_gate_clamped = gate > a.gate_limit;
  const bool is_up_clamped = fabsf(up) > a.limit;
  const float g = is_gate_clamped ? a.gate_limit : gate;
  const float u = (is_up_clamped ? copysignf(a.limit, up) : up) + a.shift;
  const float square = fminf(g * g, 49.f);
  const float share = fast_sigmoid(2.f * g * fmaf(fmaf(a.c2, square, a.c1), square, a.c0));
  const float inner_slope = 2.f * fmaf(fmaf(5.f * a.c2, square, 3.f * a.c1), square, a.c0);
  const float gated = g * share;
  const float slope = fmaf(gated * (1.f - share), inner_slope, share);
  return {gated * u, is_gate_clamped ? 0.f : slope * u, is_up_clamped ? 0.f : gated};
}

__device__ inline Derivatives differentiate_relu2(float x) {
  const float positive = x < 0.f ? 0.f : x;
  return {positive * positive, 2.f * positive, 0.f};
}

__host__ __device__ inline bool is_gated(const Gemm& gemm) { return gemm.epilogue.activation.is_gated; }

__host__ __device__ inline bool is_relu2(const Gemm& gemm) {
  return gemm.epilogue.activation.function == Function::kRelu2;
}
__host__ __device__ inline bool gathers(const Gemm& gemm) { return gemm.layout == RowLayout::kGathered; }
__host__ __device__ inline bool is_weighted(const Gemm& gemm) {
  return gemm.epilogue.router_weight != RouterWeight::kNone;
}
__host__ __device__ inline bool weights_bias(const Gemm& gemm) {
  return gemm.epilogue.router_weight == RouterWeight::kOnOutput;
}

// Whether the gate rows and the up rows are two separate halves of the weights.
__host__ __device__ inline bool has_halves(const Gemm& gemm) { return gemm.epilogue.activation.has_halves(); }
__host__ __device__ inline int output_width(const Gemm& gemm) { return gemm.w.n >> is_gated(gemm); }

}  // namespace moe
