// The tile scheduler: one warp, which hands tiles to the block and fetches what their epilogues need.
//
// A work index is one M tile of the table at one N tile, and so a tile for each block of the cluster.
#pragma once
#include "pipeline.cuh"

namespace moe {

// All the loads come before the first store, so that they are in flight together.
template <class MainLoop>
__device__ inline void fetch_epilogue_params(const Params& params, Tile tile, EpilogueParams& epilogue) {
  const Gemm& gemm = params.gemm;
  const int lane = threadIdx.x % 32;
  float scales[kBlockN / 32];
  uint32_t biases[kBlockN / 32];
#pragma unroll
  for (int i = 0; i < kBlockN / 32; ++i) {
    const int quad = 8 * i + lane / 4;
    const int row = min(weight_row(gemm, tile.n_tile, quad, lane / 2 % 2) + lane % 2, gemm.w.n - 1);
    const size_t index = size_t(tile.expert) * gemm.w.n + row;
    scales[i] = gemm.w.row_scales ? __ldcg(gemm.w.row_scales + index) : 1.f;
    biases[i] = gemm.w.bias.data ? read_bits(gemm.w.bias, index) : 0;
  }
  float input_scales[kMaxBlockM / 32];
  float router_weights[kMaxBlockM / 32];
#pragma unroll
  for (int i = 0; i < kMaxBlockM / 32; ++i) {
    const Scales& of_input = gemm.input_scales;
    const int token = 32 * i + lane;
    input_scales[i] = 1.f;
    if (MainLoop::kHasTokenScales)
      input_scales[i] = __ldcg(of_input.data + input_row(params, tile, token) * of_input.row_stride);
    const bool has_weight = is_weighted(gemm) && token < tile.count;
    router_weights[i] = has_weight ? __ldcg(params.table.row_weights + tile.first_row + token) : 1.f;
  }
#pragma unroll
  for (int i = 0; i < kBlockN / 32; ++i) {
    reinterpret_cast<float*>(epilogue.scales)[32 * i + lane] = scales[i] * MainLoop::kSumScale;
    reinterpret_cast<float*>(epilogue.biases)[32 * i + lane] = widen(biases[i], gemm.w.bias.dtype);
  }
#pragma unroll
  for (int i = 0; i < kMaxBlockM / 32; ++i)
    epilogue.token_factors[32 * i + lane] = weights_bias(gemm) ? float2{input_scales[i], router_weights[i]}
                                                               : float2{input_scales[i] * router_weights[i], 1.f};
}

// Work indices come from a counter: in a fixed rotation the blocks would drift apart, and each read the weights again.
// One is drawn as late as its two trips to L2 allow, which keeps the blocks' loads even. In a cluster the request comes
// when both blocks have begun the tile, so the second has read the last index by then.
__device__ inline int next_work_index(const Params& params, QueueState queue, int last_index) {
  header->requested.wait(queue.count % 2);
  int index = 0;
  if (threadIdx.x == 0) {
    const int num_clusters = gridDim.x / params.config.cluster_size;
    if (cluster_rank(params)) index = header->work_index;
    else if (params.table.work_counters) index = num_clusters + atomicAdd(params.table.work_counters, 1);
    else index = num_clusters + last_index;  // a dense GEMM's tiles are alike, so its blocks keep in step
    if (params.config.cluster_size > 1 && cluster_rank(params) == 0)
      store_remote(1, header->work_index, index, header->requested);
  }
  return __shfl_sync(kAllLanes, index, 0);
}

// Tells the next GEMM that a tile is stored.
__device__ inline void count_finished_tile(const Params& params, QueueState queue) {
  queue.entry().done.wait(queue.parity());
  if (threadIdx.x == 0) count_and_release(params.table.finished_tiles + queue.entry().tile.expert);
}

template <class MainLoop>
__device__ inline void schedule_tiles(const Params& params) {
  const int lane = threadIdx.x % 32;
  const int grain = min(MainLoop::kRowGrain, params.config.block_m);
  int work_index = blockIdx.x / params.config.cluster_size;
  for (QueueState queue;; ++queue.count) {
    const Tile tile = tile_at(params, work_index, grain, cluster_rank(params));
    QueueEntry& entry = queue.entry();
    entry.done.wait(queue.parity() ^ 1);
    if (lane == 0) {
      entry.tile = tile;
      entry.published.arrive();
    }
    if (tile.count) {
      if (MainLoop::kHasTokenScales && !params.config.awaited_n_tiles) pdl_wait();
      if (params.has_scale_or_bias) fetch_epilogue_params<MainLoop>(params, tile, entry.epilogue);
      if (params.gemm.epilogue.saved)
        for (int i = lane; i < tile.count; i += 32)
          entry.epilogue.pairs[i] = __ldcg(params.table.row_to_pair + tile.first_row + i);
      if (MainLoop::kHasGroupScales) {
        entry.epilogue.maxima[32 + lane] = 0;
        entry.epilogue.maxima[lane] = 0;
      }
      entry.has_epilogue_params.arrive();
    }
    if (params.config.counts_tiles && queue.count) count_finished_tile(params, {queue.count - 1});
    if (tile.count == 0) return;
    work_index = next_work_index(params, queue, work_index);
  }
}

}  // namespace moe
