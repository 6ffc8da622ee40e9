// FP8 with no scale that changes along K. wgmma keeps about 14 bits of an FP8 sum and cuts off the rest, so over all of
// K it would be off by up to a half. Each K tile is therefore summed apart, and promoted to float32:
//
//   acc += the K tile's partial sum
//
// A warpgroup cannot multiply into registers that it is adding, so the two warpgroups take turns on the tensor cores.
#pragma once
#include "mainloop.cuh"

namespace moe {

template <class T>
struct PromotedMainLoop : MainLoopBase<T, fp8, 128, 1> {
  using Base = MainLoopBase<T, fp8, 128, 1>;
  static constexpr int kMaxSwappedWidth = 112;
  static constexpr bool kHasTokenScales = true;

  template <int kCount>
  __device__ __forceinline__ static void promote(float (&acc)[64], float (&partial)[64]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) acc[i] += partial[i];
    pin_registers<kCount>(acc);
  }

  // Both pairs take the tokens from registers, so shared memory is read no more than by one wgmma of twice the width.
  __device__ __forceinline__ static void multiply_unswapped(float (&acc)[2][64], PipelineState& pipe, int warpgroup) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned token = 64 * warpgroup + threadIdx.x / 32 % 4 * 16 + lane % 16;
    const uint32_t swizzled = token * kPanelBytes + (lane / 16 ^ lane % 8) * 16;
    float partial[64] = {};
    uint32_t tokens[4][4];
    auto load_tokens = [&] {
#pragma unroll
      for (int i = 0; i < 4; ++i) load_matrices(tokens[i], address_of(Base::panel(pipe, 0)) + (swizzled ^ 32 * i));
    };
    pipe.full().wait(pipe.parity);  // wgmma reads only what TMA wrote, which needs no proxy fence
    load_tokens();
    for (int left = pipe.params.num_k_tiles; left--;) {
      const uint64_t weights = Base::weights(pipe, 0);
      Barrier& empty = pipe.empty();
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) wgmma_fp8(partial, tokens[i], weights + pair * kNextPair + i * kDescriptorStep, i);
        wgmma_commit();
        if (pair) pipe.advance();
        if (pair && left) pipe.full().wait(pipe.parity);
        wgmma_wait<0>();
        pin_registers<64>(partial);
        if (pair) empty.arrive();
        if (pair && left) load_tokens();
        promote<64>(acc[pair], partial);
      }
    }
  }

  // Both pairs are in flight together where the registers have room for two partial sums.
  template <int kWidth>
  __device__ __forceinline__ static void multiply_swapped(float (&acc)[2][64], PipelineState& pipe, int warpgroup) {
    constexpr int kCount = kWidth / 2;
    constexpr int kBuffers = 4 * kCount <= 192 ? 2 : 1;
    float partials[kBuffers][64] = {};
    pipe.wait_until_full();
    for (int left = pipe.params.num_k_tiles; left--;) {
      const uint64_t weights = Base::weights(pipe, 0, warpgroup);
      const uint64_t tokens = Base::tokens(pipe);
      Barrier& empty = pipe.empty();
      start_partial_sum<kWidth>(partials[0], weights, tokens);
      if (kBuffers == 2) start_partial_sum<kWidth>(partials[kBuffers - 1], weights + kNextPair, tokens);
      wgmma_wait<kBuffers - 1>();
      pin_registers<kCount>(partials[0]);
      promote<kCount>(acc[0], partials[0]);
      if (kBuffers == 1) start_partial_sum<kWidth>(partials[0], weights + kNextPair, tokens);
      pipe.advance();
      constexpr bool kAwaitsEarly = kWidth > 64;  // narrow tiles wait for memory, so they release a stage at once
      if (kAwaitsEarly && left) pipe.wait_until_full();
      wgmma_wait<0>();
      pin_registers<kCount>(partials[kBuffers - 1]);
      empty.arrive();
      promote<kCount>(acc[1], partials[kBuffers - 1]);
      if (!kAwaitsEarly && left) pipe.wait_until_full();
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
