// The N tile of the GEMV and streaming kernels: the 16 weight rows of one mma.sync. A gated tile has 8 gate rows and
// their up rows, so it yields 8 outputs by itself.
#pragma once
#include "cuda/common/numbers.cuh"

namespace moe {

struct WarpTiles {
  unsigned tile_stride;  // in weight rows
  unsigned half_stride;  // from a tile's first 8 rows to its last

  static WarpTiles of(const Gemm& gemm) {
    static_assert(kWarpN == 16, "a tile is two halves of 8 rows");
    return has_halves(gemm) ? WarpTiles{8, gemm.w.n / 2u} : WarpTiles{kWarpN, 8};
  }
  __device__ unsigned row(unsigned n_tile, unsigned i) const {
    return n_tile * tile_stride + i % 8 + i / 8 * half_stride;
  }
};

// Blocks are 32 threads wide.
__device__ inline unsigned lane_id() {
  __builtin_assume(threadIdx.x < 32);
  return threadIdx.x;
}

}  // namespace moe
