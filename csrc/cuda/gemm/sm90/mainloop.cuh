// What the main loops share. A product takes a tile's stages from the ring, and leaves sums[pair] with the two
// multiplying warpgroups.
//
// Weights are the tensor cores' M side and tokens their N side, in widths of 16, so that little is padding. A warpgroup
// then has 32 quads of all the tokens. Tiles wider than kWidest stand upright: it has all the quads of 64 tokens.
// Both ways do the same arithmetic on a token, so its result does not depend on the tile that it falls into.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace moe {

constexpr int kUpright = 256;  // as a width

template <class Output, class Operand, int kBytesOfRow, int kPanelsOfStep>
struct ProductBase {
  using T = Output;
  using Input = Operand;
  static constexpr int kRowBytes = kBytesOfRow, kPanels = kPanelsOfStep;
  static constexpr int kStepInputs = kPanels * kPanelBytes / sizeof(Input);
  static constexpr int kNarrowest = 16, kWidest = kMaxBlockM, kGrain = 16;
  static constexpr int kRegisters = 224;  // of a multiplying thread; the loaders get the rest
  static constexpr int kScaleBytes = 0;   // of a scale for each row and group
  static constexpr bool kHasBlocks = false, kScalesEachStep = false, kScalesTokensLast = false;
  static constexpr bool kEachLaneFrees = true;  // as racecheck needs, where lanes read a stage themselves
  static constexpr bool kMayShare = true;       // its weights with another block
  static constexpr float kSumScale = 1.f;

  __device__ static char* panel(const Ring& ring, int index) {
    return ring.data() + kBlockN * kRowBytes + index * ring.job.config.block_m * kPanelBytes;
  }
  __device__ static uint64_t weights(const Ring& ring, int pair, int group = 0) {
    return operand(ring.data() + (2 * pair + group) * kQuads * kRowBytes);
  }
  __device__ static uint64_t tokens(const Ring& ring, int group = 0) {
    return operand(panel(ring, 0) + group * kMaxBlockM / 2 * kPanelBytes);
  }
};

}  // namespace moe
