// The prologue and the epilogue that the main loops share, and an instruction set's table of kernels.
#pragma once
#include "blocked.h"
#include "scalar.h"
#include "streaming.h"
#include "transposed.h"

#if MOE_FIXED_POINT
#include "fixed_point.h"
#endif

namespace moe::cpu {
namespace {

// Codes meet inputs before scales do, so a row near either end of float32's range is first moved away from it, by a
// power of two. Any other row is left as it is.
float range_factor(const float* x, int64_t count) {
  Vec largest = {};
  for (int64_t k = 0; k < count; k += kLanes) {
    const Vec magnitude = Vec(read<Bits>(x + k) & 0x7fffffff);
    largest = magnitude > largest ? magnitude : largest;
  }
  float peak = 0;
  for (int l = 0; l < kLanes; ++l) peak = largest[l] > peak ? largest[l] : peak;
  return peak > 0x1p96f ? 0x1p-32f : peak < 0x1p-96f ? 0x1p32f : 1;
}

template <class Format>
void reorder(const float* x, int64_t count, float factor, float* packed) {
  for (int64_t k = 0; k < count; k += kStep) {
    float step[kStep];
    MOE_UNROLL
    for (int i = 0; i < kStep; ++i) step[i] = x[k + Format::input_at(i)];
    MOE_UNROLL
    for (int i = 0; i < kStep; i += kLanes) write(packed + k + i, load(step + i) * factor);
  }
}

template <class Format>
PackedInput pack_for(const Weight& weight, MainLoop loop, float* x, float factor, float* packed) {
  const int64_t count = round_up(weight.k, kStep);
  std::memset(x + weight.k, 0, (round_up(weight.k, kSpan) - weight.k) * sizeof(float));
#if MOE_FIXED_POINT
  if constexpr (Format::kIsPacked) {
    const float scale = loop == MainLoop::kFixedPoint ? fixed_point::pack<Format>(weight, x, packed) : 0;
    if (scale) return {factor * scale, true};
  }
#endif
  const float shift = range_factor(x, count);
  reorder<Format>(x, count, shift, packed);
  return {factor / shift, false};
}

PackedInput pack(const Weight& weight, MainLoop loop, float* x, float factor, float* packed) {
  if (loop == MainLoop::kScalar || loop == MainLoop::kTransposed) {
    return pack_for<Policy>(weight, loop, x, factor, packed);
  }
  return with_format(weight, [&]<class Format>(Format) { return pack_for<Format>(weight, loop, x, factor, packed); });
}

// Applies what is the same along K to a band. `sums` is [tile.m, sums_stride], with whole vectors in each row.
template <int kWidth>
void finish(const Weight& weight, const Tile& tile, const Band& band, const float* sums, int64_t sums_stride) {
  const auto load_columns = [&](const Tensor& tensor, float absent, float* values) {
    for (int n = 0; n < kWidth; n += kLanes) write(values + n, splat(absent));
    if (!tensor) return;
    const char* first = tensor.at(tile.expert, band.first_n);
    prefetch(first, 2 * kCacheLine);
    load_row(first, tensor.dtype, tensor.stride[1], band.rows, values);
  };
  float row_scales[kWidth];
  float biases[kWidth];
  load_columns(weight.global_scale, 1, row_scales);
  load_columns(weight.bias, 0, biases);
  for (int m = 0; m < tile.m; ++m) {
    const float* row = sums + m * sums_stride;
    float* out = tile.out + m * tile.out_stride + band.first_n;
    for (int n = 0; n < band.rows; n += kLanes) {
      const Vec values = load(row + n) * load(row_scales + n) * tile.inputs[m].scale + load(biases + n);
      if (n + kLanes <= band.rows) {
        write(out + n, values);
      } else {
        for (int l = 0; n + l < band.rows; ++l) out[n + l] = values[l];
      }
    }
  }
}

void multiply_transposed_tile(const Weight& weight, const Tile& tile) {
  float* sums = reinterpret_cast<float*>(tile.scratch);
  std::memset(sums, 0, tile.m * kTransposedSumsStride * sizeof(float));
  switch (weight.values.dtype) {
    case DType::kBf16: multiply_transposed<DType::kBf16>(weight, tile, sums, kTransposedSumsStride); break;
    case DType::kFp16: multiply_transposed<DType::kFp16>(weight, tile, sums, kTransposedSumsStride); break;
    default: multiply_transposed<DType::kFp32>(weight, tile, sums, kTransposedSumsStride); break;
  }
  finish<kTransposedBandRows>(weight, tile, tile.bands[0], sums, kTransposedSumsStride);
}

template <class Format>
void multiply_steps(const Weight& weight, MainLoop loop, const Tile& tile, float* sums) {
#if MOE_FIXED_POINT
  if constexpr (Format::kIsPacked) {
    int fixed = 0;
    for (int m = 0; m < tile.m; ++m) fixed += tile.inputs[m].is_fixed_point;
    if (fixed) fixed_point::multiply<Format>(weight, tile, sums);
    if (fixed == tile.m) return;
  }
#endif
  stage_bands(weight, tile, bands_of(loop), Format::stage);
  if (loop != MainLoop::kBlocked) return multiply_streaming<Format>(weight, tile, sums);
  multiply_blocked(weight, tile, dequantise_steps<Format>, steps_of(weight) * Format::kStepBytes, sums);
}

void multiply(const Weight& weight, MainLoop loop, const Tile& tile) {
  if (loop == MainLoop::kTransposed) return multiply_transposed_tile(weight, tile);
  alignas(kCacheLine) float sums[kMaxTileM * kStagedRows];
  if (loop == MainLoop::kScalar) {
    multiply_blocked(weight, tile, dequantise_scalars, 0, sums);
  } else {
    with_format(weight, [&]<class Format>(Format) { multiply_steps<Format>(weight, loop, tile, sums); });
  }
  for (int band = 0; band < kBands && tile.bands[band].rows; ++band) {
    finish<kBandRows>(weight, tile, tile.bands[band], sums + band * kBandRows, kStagedRows);
  }
}

// The tables are filled on first use, not when the library loads: the CPU may lack this instruction set.
const Kernels& prepared_kernels() {
  static const Kernels kernels = [] {
    fill_nibble_tables();
    return Kernels{load_row, store_row, pack, multiply, activate, add_scaled, MOE_FIXED_POINT};
  }();
  return kernels;
}

}  // namespace
}  // namespace moe::cpu
