// Turns a thread's quad of weight rows in a pipeline stage into wgmma's A operands, for the weight-only main loop.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace moe {

constexpr int kParts = 4;  // of a K tile, each of 32 inputs

// The A operands of one part, by slice of 16 inputs and by pair of rows.
using Fragments = uint32_t[2][2][4];

template <class Format>
struct WeightReader {
  static constexpr int kBlockK = 32 * kParts;
  static constexpr int kRowBytes = kBlockK * Format::kBits / 8;
  static constexpr int kGroupInputs = Format::kGroupInputs;
  static constexpr bool kHasBlocks = Format::kHasBlocks;
  static constexpr int kScaleBytes = kHasBlocks ? 0 : Format::kScaleBytes;
  static_assert(kBlockK % kGroupInputs == 0);

  const Params& params;
  const unsigned lane;
  const unsigned warp;
  unsigned first_scale[2] = {};  // by pair, in bytes from a stage's start
  unsigned first_zero[2] = {};   // likewise
  unsigned first_checked;        // among a stage's scales
  int checked_groups;            // the tensor's groups from the one that this lane checks first
  uint32_t words[kParts][4];     // of 4-bit codes, by row
  uint32_t first_code;           // of 8 bits: the address of this lane's in the stage
  QuantParams next[2];           // as loaded, a group ahead
  QuantParams current[2];
  float2 sum_scales[2];
  NanWatch<Format> nans[2][2];

  // A lane checks this many of the warpgroup's 128 rows, in one load.
  static constexpr int kCheckedRows = kScaleBytes == 1 ? 16 : 4;
  static constexpr int kLanesOfGroup = 128 / kCheckedRows;

  __device__ WeightReader(const Params& params, unsigned warpgroup, int n_tile)
      : params(params), lane(threadIdx.x % 32), warp(4 * warpgroup + threadIdx.x / 32 % 4) {
    const bool halves = has_halves(params.gemm);
    const unsigned quad = 8 * warp + lane / 4;
    for (int pair = 0; pair < 2; ++pair) {
      const unsigned index = halves ? pair * kBlockN / 2 + 2 * quad : 4 * quad + 2 * pair;
      if constexpr (kScaleBytes > 0) first_scale[pair] = settled(params.scales_offset + index * kScaleBytes);
      if constexpr (Format::kHasZeros) first_zero[pair] = settled(params.zeros_offset + index);
    }

    const unsigned own = lane % kLanesOfGroup * kCheckedRows;
    const unsigned group = lane / kLanesOfGroup;
    const unsigned row = halves ? 64 * warpgroup + own % 64 : 128 * warpgroup + own;  // in its half, if any
    first_checked = group * kBlockN + row + (halves ? own / 64 * kBlockN / 2 : 0);
    const bool has_rows = (n_tile * kBlockN >> halves) + row < params.gemm.w.n >> halves;
    checked_groups = has_rows ? params.gemm.w.num_groups - group : 0;
  }

  // Whether `dequantize` can take all of the warpgroup's scales in a stage. Its four warps find the same.
  __device__ bool scales_fit(const PipelineState& pipe, int k_tile) const {
    if constexpr (!Format::kHasMisfits) {
      return true;
    } else {
      const Weights& w = params.gemm.w;
      const char* scales = pipe.data() + params.scales_offset + first_checked * kScaleBytes;
      uint32_t misfits = 0;
      if constexpr (kHasBlocks) {
        misfits = Format::misfits(__float_as_uint(pipe.block_scales().weights[lane / 8 % 2][lane % 8]), w);
      } else if constexpr (kScaleBytes == 1) {
        static_assert(kBlockK / kGroupInputs * kLanesOfGroup == 32);
        const uint4 bytes = *reinterpret_cast<const uint4*>(scales);
        for (uint32_t word : {bytes.x, bytes.y, bytes.z, bytes.w}) misfits |= Format::misfits(word, w);
        // Past the tensor's rows and groups TMA gives the byte 0, which may be a misfit.
        if (Format::kLeastByte > 0 && k_tile * (kBlockK / kGroupInputs) >= checked_groups) misfits = 0;
      } else if (w.group_scales) {
#pragma unroll
        for (int group = 0; group < kBlockK / kGroupInputs; ++group) {
          if (group > 0 && group >= params.groups_per_k_tile) break;
          const uint2 four = *reinterpret_cast<const uint2*>(scales + group * kBlockN * kScaleBytes);
          misfits |= Format::misfits(four.x, w) | Format::misfits(four.y, w);
        }
      }
      return !__any_sync(kAllLanes, misfits);
    }
  }

  __device__ QuantParams read_quant(const PipelineState& pipe, int k, int pair) const {
    const Weights& w = params.gemm.w;
    const unsigned skipped = (Format::kHasZeros ? k >> w.group_shift : k / kGroupInputs) * kBlockN;
    const uint32_t scales = address_of(pipe.data()) + first_scale[pair] + skipped * kScaleBytes;
    const uint32_t zeros = address_of(pipe.data()) + first_zero[pair] + skipped;
    QuantParams quant = Format::absent(w);
    if (kHasBlocks) quant.scales = __float_as_uint(pipe.block_scales().weights[pair][warp]);
    if (kScaleBytes == 1) quant.scales = shared_at<uint16_t>(scales);
    if (kScaleBytes == 2 && w.group_scales) quant.scales = shared_at<uint32_t>(scales);
    if (Format::kHasZeros && w.zeros) quant.zeros = shared_at<uint16_t>(zeros);
    return quant;
  }

  // Starts on a stage. TMA has swizzled its rows in units of 16 bytes.
  __device__ void load(const PipelineState& pipe) {
    const uint32_t stage = address_of(pipe.data());
    if constexpr (Format::kBits == 4) {
      const unsigned row = lane / 16 * 128 + 16 * warp + lane % 16;
      const uint32_t start = stage + row * kRowBytes + lane % 8 / 2 * 16;
#pragma unroll
      for (int part = 0; part < kParts; ++part) load_matrices(words[part], start ^ (part * 16));
    } else {
      first_code = stage + (16 * warp + lane / 4) * kRowBytes + lane / 4 * 16 + lane % 4 * 2;
    }
    for (int pair = 0; pair < 2; ++pair) next[pair] = read_quant(pipe, 0, pair);
  }

  // The parts of a stage must be taken in order.
  template <bool kScalesSums = false>
  __device__ void dequantize(const PipelineState& pipe, int part, Fragments& a) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const int slice = j / 4;
      const int pair = j / 2 % 2;
      const int h = j % 2;
      const int k = 32 * part + 16 * slice;
      if (k % kGroupInputs == 0 && h == 0) {
        current[pair] = Format::prepare(next[pair], params.gemm.w);
        if constexpr (kScalesSums) sum_scales[pair] = Format::sum_scales(next[pair], params.gemm.w);
        if (k + kGroupInputs < kBlockK) next[pair] = read_quant(pipe, k + kGroupInputs, pair);
      }
      uint32_t& low = a[slice][pair][h];
      uint32_t& high = a[slice][pair][2 + h];
      if constexpr (Format::kBits == 4) {
        low = weight_pair<Format, kScalesSums>(words[part][j % 4], 2 * slice, current[pair], h);
        high = weight_pair<Format, kScalesSums>(words[part][j % 4], 2 * slice + 1, current[pair], h);
      } else {
        const uint32_t from = (first_code ^ k) + (128 * pair + 8 * h) * kRowBytes;
        const uint32_t codes[] = {shared_at<uint16_t>(from), shared_at<uint16_t>(from + 8)};
        low = weight_pair<Format, kScalesSums>(codes[0], 0, current[pair], h);
        high = weight_pair<Format, kScalesSums>(codes[1], 0, current[pair], h);
        for (uint32_t two : codes) nans[pair][h].see(two, 0);
      }
    }
    pin_registers<16>(a[0][0]);
  }

  // After the last K tile, makes NaNs of the sums of each row that had a NaN code. Four lanes have read a row.
  template <int kWidth>
  __device__ void spoil(float (&acc)[2][64]) const {
    if constexpr (Format::kHidesNan) {
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int pair = row / 2;
        const int h = row % 2;
        const unsigned lanes = __ballot_sync(kAllLanes, nans[pair][h].has_nan());
        if (__builtin_expect(!lanes, true)) continue;
        const float term = (lanes >> lane / 4 * 4) % 16 ? NAN : 0.f;
#pragma unroll
        for (int i = 0; i < kWidth / 4; ++i) acc[pair][i / 2 * 4 + 2 * h + i % 2] += term;
      }
    }
  }
};

}  // namespace moe
