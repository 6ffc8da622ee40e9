// Weights and tokens in 16 bits, or in INT8 with no scale that changes along K. All of K is summed inside wgmma.
// Unswapped, shared memory is read a sixth less.
#pragma once
#include "mainloop.cuh"

namespace moe {

template <class T, class Input>
struct PlainMainLoop : MainLoopBase<T, Input, 128, 1> {
  static_assert(!std::is_same_v<Input, fp8>, "wgmma keeps too few bits of an FP8 sum");
  static constexpr int kMaxSwappedWidth = 112;
  static constexpr int kMmaRegisters = 216;
  static constexpr bool kHasTokenScales = sizeof(Input) == 1;
  static constexpr bool kEachLaneReleases = false;

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&result)[2][64], PipelineState& pipe, int warpgroup) {
    constexpr bool kOverlapsKTiles = kWidth > 64;  // narrow tiles wait for memory, so they release a stage at once
    constexpr int kUsed = kWidth == kUnswapped ? 64 : kWidth / 2;
    std::conditional_t<std::is_same_v<Input, int8_t>, int, float> acc[2][64] = {};
    Barrier* previous_empty = nullptr;
    for (int k_tile = 0; k_tile < pipe.params.num_k_tiles; ++k_tile) {
      pipe.wait_until_full();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4 * kDescriptorStep; k += kDescriptorStep) {
        if constexpr (kWidth == kUnswapped) {
          wgmma_256<Input>(acc, PlainMainLoop::tokens(pipe, warpgroup) + k, PlainMainLoop::weights(pipe, 0) + k);
        } else {
          for (int pair = 0; pair < 2; ++pair)
            wgmma<Input, kWidth>(acc[pair], PlainMainLoop::weights(pipe, pair, warpgroup) + k,
                                 PlainMainLoop::tokens(pipe) + k);
        }
      }
      wgmma_commit();
      wgmma_wait<kOverlapsKTiles>();
      if (!kOverlapsKTiles) pipe.empty().arrive_as_warp();
      else if (k_tile) previous_empty->arrive_as_warp();
      previous_empty = &pipe.empty();
      pipe.advance();
    }
    wgmma_wait<0>();
    if (kOverlapsKTiles) previous_empty->arrive_as_warp();
    pin_registers<kUsed>(acc[0]);
    pin_registers<kUsed>(acc[1]);
    // Adding -0 is no operation, but adding +0 is a copy. Without one, ptxas tries to give the accumulators of all the
    // swapped widths the epilogue's registers, fails, and serialises every wgmma.
    constexpr float kZero = kWidth == kUnswapped ? -0.f : 0.f;
#pragma unroll
    for (int i = 0; i < 128; ++i) result[i / 64][i % 64] = i % 64 < kUsed ? acc[i / 64][i % 64] + kZero : 0;
    pin_registers<kUsed>(result[0]);
    pin_registers<kUsed>(result[1]);
  }
};

}  // namespace moe
