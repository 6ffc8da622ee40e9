// One projection of all the experts, as a persistent kernel: a block for each multiprocessor, of one warpgroup that
// loads and two that multiply.
#pragma once
#include "epilogue.cuh"
#include "loaders.cuh"
#include "mainloop.cuh"
#include "scheduler.cuh"

namespace moe {

constexpr int kThreads = 128 + 32 * kMultiplyingWarps;

template <class Product, int kWidth = Product::kNarrowest>
__device__ __forceinline__ void multiply_narrowest(float (&sums)[2][64], Ring& ring, int group, int count) {
  if constexpr (kWidth < Product::kWidest)
    if (count > kWidth) return multiply_narrowest<Product, kWidth / 16 * 16 + 16>(sums, ring, group, count);
  Product::template multiply<kWidth>(sums, ring, group);
}

template <class Product, bool kIsUpright>
__device__ __forceinline__ void compute(const Job& job, Tile tile, Turn turn, Ring& ring, int group) {
  float sums[2][64];
  if constexpr (kIsUpright) Product::template multiply<kUpright>(sums, ring, group);
  else multiply_narrowest<Product>(sums, ring, group, tile.count);
  Entry& entry = turn.entry();
  entry.has_terms.wait(turn.parity());
  const int warp = 4 * group + threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  Epilogue<Product, kIsUpright>{sums, job, tile, entry.terms, warp, lane}.run();
}

// A warp starts its barriers one at a time, and each takes some 60 cycles, so all the warps share them.
template <class Product>
__device__ inline void prepare_block(const Job& job, int warp) {
  static_assert(kMaxStages == kThreads / 32);
  if (warp == 0) prefetch_map(job.values), header->cued.start(1);
  if (warp == 2 && Product::kScaleBytes && job.gemm.w.group_scales) prefetch_map(job.scales);
  if (warp == 2 && Product::kScaleBytes && job.gemm.w.zeros) prefetch_map(job.zeros);
  if (warp == 3 && !gathers(job.gemm)) prefetch_map(job.inputs);
  header->full[warp].start(1 + kGatherThreads), header->other_empty[warp].start(1);
  header->empty[warp].start(kMultiplyingWarps * (Product::kEachLaneFrees ? 32 : 1));
  if (warp / kEntries == 1) {
    Entry& entry = header->entries[warp % kEntries];
    entry.listed.start(1), entry.has_terms.start(32), entry.done.start(kThreads - 32);
  }
}

template <class Product>
__global__ void __launch_bounds__(kThreads, 1) project_kernel(const __grid_constant__ Job job) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp == 1 && job.gemm.dependency == Dependency::kEverything) prefetch_weights<Product>(job);
  if (is_elected()) prepare_block<Product>(job, warp);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  if (job.config.cluster_size > 1) sync_cluster();
  __syncthreads();
  if (job.gemm.dependency == Dependency::kEverything) pdl_wait();
  pdl_launch_dependents();

  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(3 * 168 - 2 * Product::kRegisters));
    if (warp == 0) deal_tiles<Product>(job);
    else if (warp == 1) load_weights<Product>(job);
    else if (gathers(job.gemm)) load_tokens<Product, GatheredTokens<Product>>(job);
    else load_tokens<Product, AdjacentTokens<Product>>(job);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Product::kRegisters));
    Ring ring{job};
    for_each_tile([&](Tile tile, Turn turn) __attribute__((always_inline)) {
      if constexpr (Product::kWidest < kMaxBlockM)
        if (tile.count > Product::kWidest) return compute<Product, true>(job, tile, turn, ring, warp / 4 - 1);
      compute<Product, false>(job, tile, turn, ring, warp / 4 - 1);
    });
  }
}

}  // namespace moe
