// What the main loops share. One takes a tile's stages from the pipeline, and leaves acc[pair] with the two warpgroups.
//
// Operands are usually swapped (swap-AB): weights are wgmma's M side and tokens its N side, in widths of 16, so that
// little is padding. A warpgroup then has 32 quads of all the tokens. Wider tiles than kMaxSwappedWidth are unswapped:
// it has all the quads of 64 tokens. Both ways do the same arithmetic on a token, so its result does not depend on the
// tile that it falls into.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace moe {

constexpr int kUnswapped = 256;  // as a width

// Added to the descriptor of a stage's weights, this moves from the quads' first pairs to their second.
constexpr int kNextPair = kBlockN / 2 * kPanelBytes / 16;

// Starts the sum over one K tile of FP8.
template <int kWidth>
__device__ inline void start_partial_sum(float (&partial)[64], uint64_t a, uint64_t b) {
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < 4 * kDescriptorStep; k += kDescriptorStep) wgmma<fp8, kWidth>(partial, a + k, b + k, k > 0);
  wgmma_commit();
}

// A K tile is `kWeightBytes` of each weight row, and `kNumPanels` panels of each token.
template <class Output, class Operand, int kWeightBytes, int kNumPanels>
struct MainLoopBase {
  using T = Output;
  using Input = Operand;
  static constexpr int kRowBytes = kWeightBytes;
  static constexpr int kPanels = kNumPanels;
  static constexpr int kBlockK = kPanels * kPanelBytes / sizeof(Input);
  static_assert(kRowBytes == 64 || kRowBytes == 128, "the swizzles of TMA that are in use");

  // A main loop may override these.
  static constexpr int kMinWidth = 16;
  static constexpr int kMaxSwappedWidth = kMaxBlockM;
  static constexpr int kRowGrain = 16;             // of the tiles into which an expert's rows are divided
  static constexpr int kMmaRegisters = 224;        // of a thread; the loaders get the rest
  static constexpr int kScaleBytes = 0;            // of a weight's scale for each row and group
  static constexpr bool kHasBlocks = false;        // weights have a scale for each 128 x 128
  static constexpr bool kHasGroupScales = false;   // tokens have a scale for each K tile, which the main loop applies
  static constexpr bool kHasTokenScales = false;   // they have one for all of K, which the epilogue applies
  static constexpr bool kEachLaneReleases = true;  // a stage, as racecheck needs where lanes read it themselves
  static constexpr bool kSkipsEmptyHalf = false;   // of the last N tile
  static constexpr bool kMayCluster = true;
  static constexpr bool kMaySplitK = false;
  static constexpr float kSumScale = 1.f;

  __device__ static char* panel(const PipelineState& pipe, int index) {
    return pipe.data() + kBlockN * kRowBytes + index * pipe.params.config.block_m * kPanelBytes;
  }
  __device__ static uint64_t weights(const PipelineState& pipe, int pair, int warpgroup = 0) {
    return smem_descriptor(pipe.data() + (2 * pair + warpgroup) * kQuads * kRowBytes);
  }
  __device__ static uint64_t tokens(const PipelineState& pipe, int warpgroup = 0) {
    return smem_descriptor(panel(pipe, 0) + warpgroup * kMaxBlockM / 2 * kPanelBytes);
  }
};

}  // namespace moe
