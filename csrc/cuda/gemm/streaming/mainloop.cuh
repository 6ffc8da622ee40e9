// The grouped kernel's main loop. A strip is the M side of mma.sync, and tokens are its N side, in columns of 8.
// Lane 4g + t multiplies rows 2g and 2g + 1.
//
// Every warp has its own ring of two steps in shared memory, which it refills as it goes, from one strip into its next.
// Warps therefore do not wait for each other, and short rows keep as many bytes in flight as long ones. A deeper ring
// leaves room for fewer warps, and is slower.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/mma.cuh"
#include "scheduler.cuh"

namespace moe::streaming {

// A staged token's vectors of 16 bytes change places by this, which puts 8 tokens' reads into different banks.
__device__ inline unsigned swizzle_of(unsigned token) { return (token % 4 * 2 + token / 4 % 2) * 16; }

template <class Format>
struct MainLoop {
  static constexpr int kTileK = 8 * kTileBytes / Format::kBits, kSlices = kTileK / 16;
  static constexpr int kGroups = Format::kScaleBytes ? kTileK / Format::kGroupInputs : 0;
  static constexpr int kHalfBytes = Format::kScaleBytes * (Format::kHasBlocks ? 1 : 8);  // the scales of half a strip
  using HalfScales = std::conditional_t<kHalfBytes == 16, uint4, std::conditional_t<kHalfBytes == 8, uint2, float>>;

  // A stage has the rows, then the scales and then the zero points, both by group and by half of the strip.
  static constexpr int kScalesAt = kWarpN * kTileBytes, kZerosAt = kScalesAt + 2 * kGroups * kHalfBytes;
  static constexpr int kStageBytes = ceil_div(kZerosAt + Format::kHasZeros * 16 * kGroups, 128) * 128;

  const Params& params;
  const unsigned lane = lane_id();
  const uint32_t to_write = settled(lane / 8 * 4 * kTileBytes + (lane % 8 ^ lane / 8 * 2) * 16);
  const uint32_t to_read = settled((lane % 8 * 2 + lane / 8 % 2) * kTileBytes + (lane / 16 ^ lane % 8) * 16);
  uint32_t stage, both_stages;  // the sum of the two addresses

  // The step that is to be loaded next. `input` counts from the warp's first step, as does `inside` to the row's end.
  const char* values;
  int n_tiles_left, input = 0, inside;
  unsigned first_input, scale_row;

  __device__ MainLoop(const Params& params, int expert, int first_n_tile, int end, uint32_t memory)
      : params(params),
        stage(memory),
        both_stages(settled(2 * memory + kStageBytes)),
        n_tiles_left(end - first_n_tile) {
    const Weights& w = params.gemm.w;
    const unsigned first = threadIdx.z * kTileK, own = first + lane % 8 * (kTileK / 8);
    values = w.values + unsigned(expert) * w.expert_stride + own * Format::kBits / 8;
    values = row_at(values, params.warp_tiles.row(first_n_tile, lane / 8 * 4), w.row_stride);
    inside = settled(w.k - own);
    first_input = settled(first + lane / 2 * Format::kGroupInputs);
    const unsigned row = params.warp_tiles.row(first_n_tile, lane % 2 * 8);
    scale_row =
        expert * params.expert_scales * (Format::kHasBlocks ? kFp8Block : 1) + (Format::kHasBlocks ? row : row / 8);
  }

  __device__ void wait_for_stage() const {
    wait_for_copies<1>();
    __syncwarp();
  }

  // Starts to load the next step into the current stage, and moves on. Codes past the end of a row are zeros.
  __device__ void refill() {
    if (n_tiles_left > 0) {
      const char* from = values;
#pragma unroll
      for (int i = 0; i < 4; ++i, from += params.gemm.w.row_stride)
        copy_vector((stage + to_write ^ i / 2 * 16) + i * kTileBytes, from, input < inside);
      if constexpr (kGroups > 0) refill_factors();
      const bool ends = (input += params.k_stride) > params.last_k;
      values += ends ? params.round_bytes : params.k_stride_bytes;
      if (ends)
        input = 0, n_tiles_left -= blockDim.y,
        scale_row += Format::kHasBlocks ? params.round_rows : params.round_rows / 8;
    }
    commit_copies();
    stage = both_stages - stage;
  }

  __device__ void refill_factors() const {
    const Weights& w = params.gemm.w;
    const unsigned group = min(first_input + input, params.last_input) >> w.group_shift;
    const unsigned index =
        Format::kHasBlocks ? scale_row / kFp8Block * w.num_groups + group : group * params.group_stride + scale_row;
    const bool is_used = lane < 2 * kGroups;
    if (is_used && params.has_scales)
      copy<HalfScales>(stage + kScalesAt + lane * kHalfBytes, row_at(w.group_scales, index, kHalfBytes));
    if (Format::kHasZeros && is_used && params.has_zeros)
      copy<uint2>(stage + kZerosAt + lane * 8, row_at(w.zeros, index, 8));
  }

  __device__ Factors read_factors(int group) const {
    const uint32_t scales = stage + kScalesAt + 2 * kHalfBytes * group, g = lane / 4;
    Factors f = Format::absent(params.gemm.w);
    if (Format::kScaleBytes == 1) f.scales = shared_at<uint16_t>(scales + 2 * g);
    else if (params.has_scales) f.scales = shared_at<uint32_t>(scales + 4 * (Format::kHasBlocks ? g / 4 : g));
    if (Format::kHasZeros && params.has_zeros) f.zeros = shared_at<uint16_t>(stage + kZerosAt + 16 * group + 2 * g);
    return f;
  }

  // The token of a column that this lane reads, and where it starts to. A dot product may take its inputs in any order,
  // so with 8-bit codes a lane takes four neighbouring ones.
  __device__ unsigned own_token() const { return Format::kBits == 8 ? lane / 4 : lane % 8; }
  __device__ unsigned own_offset() const {
    return (Format::kBits == 8 ? lane % 4 * 8 : lane / 8 * 16) ^ swizzle_of(own_token());
  }

  // The operand for a slice of 16 inputs, from a quarter of the stage.
  __device__ static void expand(const uint32_t (&words)[4], int slice, Factors f, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2, pair = slice % 2 * 2 + i / 2;
      if constexpr (Format::kBits == 16) a[i] = words[i];
      else if constexpr (Format::kBits == 8)
        a[i] = Format::expand(permute(words[2 * slice + row], 0, signed_halves(i / 2)), f, row);
      else if constexpr (Format::kScalesSums) a[i] = Format::centre(words[slice / 2 * 2 + row], pair, f, row);
      else a[i] = Format::expand(words[slice / 2 * 2 + row], pair, f, row);
    }
  }

  // sums[n] += the current stage times the tokens of column n, which this lane reads from tokens[n] + offset.
  template <int kMmas, int kQuarters = 4>
  __device__ void multiply(const uint32_t* tokens, unsigned offset, float (*sums)[4]) const {
    constexpr int kOfQuarter = kSlices / 4, kOfGroup = Format::kGroupInputs / 16;
    uint32_t words[4], a[4], b[kMmas][4];
    float parts[kMmas][4];
    // A quad's lanes need the same factors, so of many groups each lane works out a quarter.
    constexpr bool kSharesFactors = kGroups >= 4;
    Factors loaded, f, own[kGroups / 4 + 1];
    for (int i = 0; i < kGroups * kQuarters / 16; ++i)
      own[i] = Format::factors(read_factors(4 * i + lane % 4), params.gemm.w);
#pragma unroll
    for (int slice = 0; slice < kQuarters * kOfQuarter; ++slice) {
      if (slice % kOfQuarter == 0) load_matrices(words, stage + to_read ^ slice / kOfQuarter * 32);
      if (const int group = slice / kOfGroup; kGroups && slice % kOfGroup == 0) {
        auto share = [&](uint32_t value) { return __shfl_sync(kAllLanes, value, group % 4, 4); };
        if (kSharesFactors) f = {share(own[group / 4].scales), Format::kHasZeros ? share(own[group / 4].zeros) : 0};
        else loaded = read_factors(group), f = Format::factors(loaded, params.gemm.w);
      }
      expand(words, slice % kOfQuarter, f, a);
#pragma unroll
      for (int n = 0; n < kMmas; ++n) {
        const uint32_t from = (tokens[n] + offset ^ slice % 4 * 32) + slice / 4 * 128, half = slice % 2 * 2;
        if constexpr (Format::kBits == 8) reinterpret_cast<uint2&>(b[n][half]) = shared_at<uint2>(from);
        else if (half == 0) load_matrices(b[n], from);
        if (slice % kOfGroup == 0)
          for (float& part : parts[n]) part = 0.f;
        mma<typename Format::T>(Format::kScalesSums ? parts[n] : sums[n], a, b[n][half], b[n][half + 1]);
        if constexpr (Format::kScalesSums)
          if (slice % kOfGroup == kOfGroup - 1) {
            const float2 scales = Format::scales_of_centred(loaded, params.gemm.w);
            for (int i = 0; i < 4; ++i) sums[n][i] = fmaf(parts[n][i], i < 2 ? scales.x : scales.y, sums[n][i]);
          }
      }
    }
  }
};

}  // namespace moe::streaming
