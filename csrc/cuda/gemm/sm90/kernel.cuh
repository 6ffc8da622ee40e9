// The grouped GEMM on Hopper, as a persistent, warp-specialised kernel with one block on each SM:
//
//   output[i] = epilogue(weights[expert of row i] @ input[source of row i])
//
// A block takes tiles of 256 weight rows by up to 128 tokens, and sums all of K for each.
//
//   warp 0       tile scheduler (scheduler.cuh)
//   warp 1       loads weights by TMA (loaders.cuh); the two blocks of a cluster each multicast half of them
//   warps 2-3    load tokens, by cp.async if they are gathered and otherwise by TMA
//   warps 4-11   two warpgroups that run the format's main loop (mainloop*.cuh), and then the epilogue (epilogue.cuh)
#pragma once
#include "cuda/gemm/block_epilogue.cuh"
#include "loaders.cuh"
#include "mainloop.cuh"
#include "scheduler.cuh"

namespace moe {

constexpr int kNumThreads = 128 + 32 * kMmaWarps;
constexpr int kRegistersAtLaunch = (64 << 10) / kNumThreads / 8 * 8;

// Runs the narrowest main loop that holds `count` tokens.
template <class MainLoop, int kWidth = MainLoop::kMinWidth>
__device__ __forceinline__ void multiply_swapped(float (&acc)[2][64], PipelineState& pipe, int warpgroup, int count) {
  if constexpr (kWidth < MainLoop::kMaxSwappedWidth)
    if (count > kWidth) return multiply_swapped<MainLoop, kWidth / 16 * 16 + 16>(acc, pipe, warpgroup, count);
  MainLoop::template multiply<kWidth>(acc, pipe, warpgroup);
}

// A warpgroup whose quads all lie past N only releases the stages, which leaves the SM to the other.
__device__ inline void pass_over_tile(PipelineState& pipe) {
#pragma unroll 1
  for (int k_tile = 0; k_tile < pipe.params.num_k_tiles; ++k_tile) {
    pipe.full().wait(pipe.parity);
    pipe.empty().arrive();
    pipe.advance();
  }
}

template <class MainLoop, bool kIsSwapped>
__device__ __forceinline__ void compute_tile(const Params& params, Tile tile, QueueState queue, PipelineState& pipe,
                                             int warpgroup) {
  if constexpr (MainLoop::kSkipsEmptyHalf) {
    static_assert(kIsSwapped && MainLoop::kEachLaneReleases && !MainLoop::kHasGroupScales, "no barrier misses it");
    if (4 * (tile.n_tile * kQuads + warpgroup * kQuads / 2) >= params.gemm.w.n) return pass_over_tile(pipe);
  }
  float acc[2][64];
  if constexpr (requires { &MainLoop::multiply_tile; }) MainLoop::multiply_tile(acc, pipe, warpgroup, tile);
  else if constexpr (kIsSwapped) multiply_swapped<MainLoop>(acc, pipe, warpgroup, tile.count);
  else MainLoop::template multiply<kUnswapped>(acc, pipe, warpgroup);
  QueueEntry& entry = queue.entry();
  entry.has_epilogue_params.wait(queue.parity());
  const int warp = 4 * warpgroup + threadIdx.x / 32 % 4;
  const int lane = threadIdx.x % 32;
  Epilogue<MainLoop, kIsSwapped, Params>{acc, params, tile, entry.epilogue, warp, lane}.run();
}

// A warp initialises barriers one at a time, and each takes some 60 cycles, so all the warps share them.
template <class MainLoop>
__device__ inline void init_block(const Params& params, int warp) {
  static_assert(kMaxStages == kNumThreads / 32, "each warp takes the barriers of one stage");
  if (warp == 0) {
    prefetch_tensor_map(params.values);
    header->requested.init(1);
  }
  if (warp == 2 && MainLoop::kScaleBytes && params.gemm.w.group_scales) prefetch_tensor_map(params.scales);
  if (warp == 2 && MainLoop::kScaleBytes && params.gemm.w.zeros) prefetch_tensor_map(params.zeros);
  if (warp == 3 && !gathers(params.gemm)) prefetch_tensor_map(params.inputs);
  header->full[warp].init(1 + kGatherThreads);
  header->peer_empty[warp].init(1);
  header->empty[warp].init(kMmaWarps * (MainLoop::kEachLaneReleases ? 32 : 1));
  if (warp / kQueueEntries == 1) {
    QueueEntry& entry = header->entries[warp % kQueueEntries];
    entry.published.init(1);
    entry.has_epilogue_params.init(32);
    entry.done.init(kNumThreads - 32);
  }
}

template <class MainLoop>
__global__ void __launch_bounds__(kNumThreads, 1) gemm_kernel(const __grid_constant__ Params params) {
  constexpr int kLoaderRegisters = 3 * kRegistersAtLaunch - 2 * MainLoop::kMmaRegisters;
  static_assert(kLoaderRegisters >= 24 && kLoaderRegisters % 8 == 0, "what setmaxnreg takes");
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp == 1 && params.gemm.dependency == Dependency::kEverything) prefetch_weights<MainLoop>(params);
  if (elect_one()) init_block<MainLoop>(params, warp);
  fence_barrier_init();
  if (params.config.cluster_size > 1) cluster_sync();
  __syncthreads();
  if (params.gemm.dependency == Dependency::kEverything) pdl_wait();
  pdl_launch_dependents();

  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    if (warp == 0) schedule_tiles<MainLoop>(params);
    else if (warp == 1) load_weights<MainLoop>(params);
    else if (gathers(params.gemm)) load_tokens<MainLoop, GatheredTokens<MainLoop>>(params);
    else load_tokens<MainLoop, ContiguousTokens<MainLoop>>(params);
  } else {
    grow_registers<MainLoop::kMmaRegisters>();
    PipelineState pipe{params};
    for_each_tile([&](Tile tile, QueueState queue) __attribute__((always_inline)) {
      const int warpgroup = warp / 4 - 1;
      if constexpr (MainLoop::kMaxSwappedWidth < kMaxBlockM)
        if (tile.count > MainLoop::kMaxSwappedWidth)
          return compute_tile<MainLoop, false>(params, tile, queue, pipe, warpgroup);
      compute_tile<MainLoop, true>(params, tile, queue, pipe, warpgroup);
    });
  }
}

}  // namespace moe
