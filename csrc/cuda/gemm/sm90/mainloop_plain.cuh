// Weights and tokens of one type, with no scale that changes along a row. Upright, shared memory is read a sixth less.
#pragma once
#include "mainloop.cuh"

namespace moe {

template <class T, class Input>
struct Plain : ProductBase<T, Input, 128, 1> {
  static constexpr int kWidest = 112, kRegisters = 216;
  static constexpr bool kScalesTokensLast = sizeof(Input) == 1, kEachLaneFrees = false;

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&result)[2][64], Ring& ring, int group) {
    constexpr bool kOverlapsSteps = kWidth > 64;  // narrow tiles wait for memory, so they free a stage at once
    constexpr int kSums = kWidth == kUpright ? 64 : kWidth / 2;
    std::conditional_t<std::is_same_v<Input, int8_t>, int, float> sums[2][64] = {};
    Barrier* last = nullptr;
    for (int step = 0; step < ring.job.steps; ++step, ring.advance()) {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int k = 0; k < 4 * kNextSlice; k += kNextSlice) {
        if constexpr (kWidth == kUpright)
          wgmma_256<Input>(sums, Plain::tokens(ring, group) + k, Plain::weights(ring, 0) + k);
        else
          for (int pair = 0; pair < 2; ++pair)
            wgmma<Input, kWidth>(sums[pair], Plain::weights(ring, pair, group) + k, Plain::tokens(ring) + k);
      }
      commit_products();
      wait_for_products<kOverlapsSteps>();
      if (!kOverlapsSteps) ring.empty().arrive_as_warp();
      else if (step) last->arrive_as_warp();
      last = &ring.empty();
    }
    wait_for_products<0>();
    if (kOverlapsSteps) last->arrive_as_warp();
    pin<kSums>(sums[0]), pin<kSums>(sums[1]);
#pragma unroll
    for (int i = 0; i < 128; ++i) result[i / 64][i % 64] = i % 64 < kSums ? sums[i / 64][i % 64] : 0;
    pin<kSums>(result[0]), pin<kSums>(result[1]);
  }
};

}  // namespace moe
