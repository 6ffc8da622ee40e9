// FP8 with a scale for each 128 inputs, of a block of weights or of a token. On its side a thread reads a scale for
// every column, which saturates shared memory on wide tiles. Upright it needs those of two tokens.
#pragma once
#include "mainloop.cuh"

namespace moe {

template <class T>
struct Blockwise : ProductBase<T, fp8, 128, 1> {
  static constexpr int kWidest = 64, kGrain = 64;
  static constexpr int kNextPair = kBlockN / 2 * kPanelBytes / 16;  // added to an operand
  static constexpr bool kHasBlocks = true, kScalesEachStep = true;

  template <int kWidth>
  __device__ static void start(float (&part)[64], uint64_t a, uint64_t b) {
    begin_products();
#pragma unroll
    for (int k = 0; k < 4 * kNextSlice; k += kNextSlice) wgmma<fp8, kWidth>(part, a + k, b + k, k > 0);
    commit_products();
  }

  // A warpgroup cannot multiply while it scales, so the next stage is awaited and addressed while a product runs.
  __device__ __forceinline__ static void multiply_upright(float (&sums)[2][64], Ring& ring, int group) {
    const int token = 64 * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    float part[64] = {};
    uint64_t next_tokens, next_weights;
    auto await = [&] {
      ring.wait_until_full();
      next_tokens = Blockwise::tokens(ring, group), next_weights = Blockwise::weights(ring, 0);
    };
    await();
    for (int left = ring.job.steps; left--;) {
      const uint64_t tokens = next_tokens, weights = next_weights;
      const BlockScales& scales = ring.block_scales();
      Barrier& empty = ring.empty();
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        start<128>(part, tokens, weights + pair * kNextPair);
        float factors[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          factors[i] = __fmul_rn(scales.weights[pair][i / 2 * 4], scales.tokens[token + i % 2 * 8]);
        pin<4>(factors);
        if (pair) ring.advance();
        if (pair && left) await();
        wait_for_products<0>();
        pin<64>(part);
        if (pair) empty.arrive();
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[pair][i] = fmaf(part[i], factors[i / 32 * 2 + i / 2 % 2], sums[pair][i]);
        pin<64>(sums[pair]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply_sideways(float (&sums)[2][64], Ring& ring, int group) {
    const int lane = threadIdx.x % 32, warp = 4 * group + threadIdx.x / 32 % 4;
    float parts[2][64] = {};
    for (int step = 0; step < ring.job.steps; ++step, ring.advance()) {
      ring.wait_until_full();
      for (int pair = 0; pair < 2; ++pair)
        start<kWidth>(parts[pair], Blockwise::weights(ring, pair, group), Blockwise::tokens(ring));
      const BlockScales& scales = ring.block_scales();
      const float of_weights[] = {scales.weights[0][warp], scales.weights[1][warp]};
      float of_tokens[kWidth / 4];
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) of_tokens[i] = scales.tokens[i / 2 * 8 + lane % 4 * 2 + i % 2];
      wait_for_products<0>();
      pin<kWidth / 2>(parts[0]), pin<kWidth / 2>(parts[1]);
      ring.empty().arrive();
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int pair = j % 2, i = j / 2;
        sums[pair][i] = fmaf(parts[pair][i], __fmul_rn(of_weights[pair], of_tokens[i / 4 * 2 + i % 2]), sums[pair][i]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Ring& ring, int group) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i / 64][i % 64] = 0.f;
    if constexpr (kWidth == kUpright) multiply_upright(sums, ring, group);
    else multiply_sideways<kWidth>(sums, ring, group);
  }
};

}  // namespace moe
