// A strip is the 16 weight rows of one mma. A gated strip has 8 gate rows and their up rows, so it yields 8 outputs
// alone.
#pragma once
#include "cuda/common/numbers.cuh"

namespace moe::streaming {

constexpr int kStripRows = kWarpN;

struct Strips {
  unsigned apart, halves_apart;  // in rows

  static Strips of(const Gemm& gemm) { return has_halves(gemm) ? Strips{8, gemm.w.n / 2u} : Strips{kStripRows, 8}; }
  __device__ unsigned row(unsigned strip, unsigned i) const { return strip * apart + i % 8 + i / 8 * halves_apart; }
};

// Blocks are 32 threads wide.
__device__ inline unsigned lane_id() {
  __builtin_assume(threadIdx.x < 32);
  return threadIdx.x;
}

}  // namespace moe::streaming
