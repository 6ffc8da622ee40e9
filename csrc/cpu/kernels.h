// What each instruction set provides. isa/*.cpp compile the same templates, from kernels/, around their own vectors.
//
// Sums are in float32. An output is computed by one thread, in an order that the main loop alone fixes.
#pragma once
#include "core/activations.h"
#include "tensors.h"

namespace moe::cpu {

constexpr int kStep = 32;   // inputs that are decoded at once: 16 bytes of 4-bit codes
constexpr int kSpan = 128;  // inputs that share a scale in the fixed-point loop
constexpr int kBandRows = 16;
constexpr int kBands = 4;
constexpr int kStagedRows = kBands * kBandRows;
constexpr int kTransposedBandRows = 1024;  // so that each k is a long run of memory
constexpr int kMaxTileM = 96;              // enough tokens to repay dequantising, and few enough to stay near L2

constexpr int64_t steps_of(const Weight& weight) { return uint64_t(weight.k + kStep - 1) / kStep; }

enum class MainLoop {
  kStreaming,   // few tokens: weights go from memory through registers
  kFixedPoint,  // kStreaming for 4-bit weights, with bfloat16 inputs as 16-bit integers where that is as exact
  kBlocked,     // many tokens: weights are dequantised into a panel in L1, which all tokens reuse
  kScalar,      // kBlocked with weights dequantised one by one, for any strides and any group size
  kTransposed,  // dense weights whose N axis is the contiguous one
};

constexpr int bands_of(MainLoop loop) {
  return loop == MainLoop::kStreaming || loop == MainLoop::kFixedPoint ? kBands : 1;
}

// What `pack` made of a row.
struct PackedInput {
  float scale;
  bool is_fixed_point;
};

// Neighbouring rows of a weight.
struct Band {
  int64_t first_n;
  int rows;
};

// For each n of the bands, out[m, n] = inputs[m].scale * dot(x[m], W[expert, n]) + bias[expert, n].
//
// The loops for few tokens take a row of each of four bands at once, and the next tile continues each band. The
// hardware prefetches four long streams a third faster than it does four neighbouring rows. The other loops take one
// band.
struct Tile {
  int64_t expert;
  Band bands[kBands];  // none has more rows than the one before it
  int m;
  const float* x;  // from `pack`
  int64_t x_stride;
  const PackedInput* inputs;
  float* out;
  int64_t out_stride;
  const int32_t* step_groups;  // the group in which each step starts, up to the end of the last span
  char* scratch;               // `tile_scratch_bytes`, on a cache line
};

constexpr int kTransposedSumsStride = kTransposedBandRows + 16;  // keeps the tokens' sums in different sets of L1

constexpr int64_t tile_scratch_bytes(MainLoop loop, int64_t k) {
  if (loop == MainLoop::kTransposed) return kMaxTileM * kTransposedSumsStride * sizeof(float);
  constexpr int kStagedBytes = 2 * sizeof(float) + 1;  // for each row and step: two scales, and the index of a table
  return round_up(ceil_div(k, kStep) * kStagedRows * kStagedBytes, 64);
}

struct Kernels {
  // Conversions of `count` values that are `stride` bytes apart.
  void (*load)(const char* source, DType dtype, int64_t stride, int64_t count, float* values);
  void (*store)(const float* values, int64_t count, char* target, DType dtype, int64_t stride);

  // Puts a row of x * factor in the order in which the main loop decodes weights.
  // Both rows have room for whole spans, and may be the same.
  PackedInput (*pack)(const Weight& weight, MainLoop loop, float* x, float factor, float* packed);
  void (*multiply)(const Weight& weight, MainLoop loop, const Tile& tile);

  // Reads and writes whole vectors, so both rows need kStep floats of slack.
  void (*activate)(const Activation& activation, const float* h, int64_t width, float* out);
  void (*add_scaled)(const float* values, float factor, int64_t count, float* total);

  bool has_fixed_point;
};

const Kernels& portable_kernels();
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();

}  // namespace moe::cpu
