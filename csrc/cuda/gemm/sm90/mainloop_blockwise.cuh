// FP8 with a scale for each 128 inputs, of a block of weights or of a token:
//
//   acc += weight scale * token scale * (the K tile's partial sum)
//
// Swapped, a thread reads a scale for every column, which saturates shared memory on wide tiles. Unswapped, it needs
// those of two tokens.
#pragma once
#include "mainloop.cuh"

namespace moe {

template <class T>
struct BlockwiseMainLoop : MainLoopBase<T, fp8, 128, 1> {
  using Base = MainLoopBase<T, fp8, 128, 1>;
  static constexpr int kMaxSwappedWidth = 64;
  static constexpr int kRowGrain = 64;
  static constexpr bool kHasBlocks = true;
  static constexpr bool kHasGroupScales = true;
  static_assert(Base::kBlockK == kFp8Block, "a K tile has one scale");
  static_assert(kMaxSwappedWidth <= sizeof(EpilogueParams::maxima) / sizeof(unsigned));

  // A warpgroup cannot multiply while it scales, so the next stage is awaited and addressed while wgmma runs.
  __device__ __forceinline__ static void multiply_unswapped(float (&acc)[2][64], PipelineState& pipe, int warpgroup) {
    const int token = 64 * warpgroup + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    float partial[64] = {};
    uint64_t next_tokens;
    uint64_t next_weights;
    auto await_stage = [&] {
      pipe.wait_until_full();
      next_tokens = Base::tokens(pipe, warpgroup);
      next_weights = Base::weights(pipe, 0);
    };
    await_stage();
    for (int left = pipe.params.num_k_tiles; left--;) {
      const uint64_t tokens = next_tokens;
      const uint64_t weights = next_weights;
      const BlockScales& scales = pipe.block_scales();
      Barrier& empty = pipe.empty();
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        start_partial_sum<128>(partial, tokens, weights + pair * kNextPair);
        float factors[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          factors[i] = __fmul_rn(scales.weights[pair][i / 2 * 4], scales.tokens[token + i % 2 * 8]);
        pin_registers<4>(factors);
        if (pair) pipe.advance();
        if (pair && left) await_stage();
        wgmma_wait<0>();
        pin_registers<64>(partial);
        if (pair) empty.arrive();
#pragma unroll
        for (int i = 0; i < 64; ++i) acc[pair][i] = fmaf(partial[i], factors[i / 32 * 2 + i / 2 % 2], acc[pair][i]);
        pin_registers<64>(acc[pair]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply_swapped(float (&acc)[2][64], PipelineState& pipe, int warpgroup) {
    const int lane = threadIdx.x % 32;
    const int warp = 4 * warpgroup + threadIdx.x / 32 % 4;
    float partials[2][64] = {};
    for (int k_tile = 0; k_tile < pipe.params.num_k_tiles; ++k_tile) {
      pipe.wait_until_full();
      for (int pair = 0; pair < 2; ++pair)
        start_partial_sum<kWidth>(partials[pair], Base::weights(pipe, pair, warpgroup), Base::tokens(pipe));
      const BlockScales& scales = pipe.block_scales();
      const float weight_scales[] = {scales.weights[0][warp], scales.weights[1][warp]};
      float token_scales[kWidth / 4];
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) token_scales[i] = scales.tokens[i / 2 * 8 + lane % 4 * 2 + i % 2];
      wgmma_wait<0>();
      pin_registers<kWidth / 2>(partials[0]);
      pin_registers<kWidth / 2>(partials[1]);
      pipe.empty().arrive();
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int pair = j % 2;
        const int i = j / 2;
        const float factor = __fmul_rn(weight_scales[pair], token_scales[i / 4 * 2 + i % 2]);
        acc[pair][i] = fmaf(partials[pair][i], factor, acc[pair][i]);
      }
      pipe.advance();
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&acc)[2][64], PipelineState& pipe, int warpgroup) {
#pragma unroll
    for (int i = 0; i < 128; ++i) acc[i / 64][i % 64] = 0.f;
    if constexpr (kWidth == kUnswapped) multiply_unswapped(acc, pipe, warpgroup);
    else multiply_swapped<kWidth>(acc, pipe, warpgroup);
  }
};

}  // namespace moe
