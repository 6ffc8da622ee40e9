// The warps that fill the pipeline's stages. One loads weights by TMA. Two load tokens, and their scales in block FP8.
//
// The down GEMM's blocks start as those of the gate-up GEMM end. Weights flow at once, and a tile's tokens as soon as
// the gate-up GEMM has finished their expert, so no SM idles in between.
#pragma once
#include "pipeline.cuh"

namespace moe {

// Half of an N tile: the same pair of every quad. The axes are those of `tensor_map_of_values`. What lies past the
// tensor reads as zero.
struct WeightBox {
  int corner[5];

  __device__ WeightBox(const Gemm& gemm, int expert, int n_tile, int pair, int byte)
      : corner{byte, 0, has_halves(gemm) ? 0 : 2 * pair,
               n_tile * (kQuads / 8) + (has_halves(gemm) ? pair * gemm.w.n >> 5 : 0), expert} {}
};

// While the sort runs, L2 can fetch the first two K tiles of what is likely to be among the first tiles.
template <class MainLoop>
__device__ inline void prefetch_weights(const Params& params) {
  const int expert = blockIdx.x / params.num_n_tiles;
  const int n_tile = blockIdx.x % params.num_n_tiles;
  if (expert < params.gemm.w.num_experts && elect_one())
    for (int i = 0; i < 2 * min(2, params.num_k_tiles); ++i)
      tma_prefetch(params.values, WeightBox(params.gemm, expert, n_tile, i % 2, i / 2 * MainLoop::kRowBytes).corner);
}

// In a cluster, each block loads one half for both, once both have released the stage.
template <class MainLoop>
__device__ inline void load_weights(const Params& params) {
  const Gemm& gemm = params.gemm;
  const bool has_scales = MainLoop::kScaleBytes && gemm.w.group_scales;
  const bool has_zeros = MainLoop::kScaleBytes && gemm.w.zeros;
  constexpr int kBoxBytes = MainLoop::kRowBytes * kBlockN / 2;
  const int bytes_per_group = has_scales * MainLoop::kScaleBytes + has_zeros;
  const int bytes = 2 * kBoxBytes + bytes_per_group * params.groups_per_k_tile * kBlockN;
  const int rank = cluster_rank(params);
  const bool multicasts = MainLoop::kMayCluster && params.config.cluster_size > 1;
  const Eviction eviction = gemm.evictions.weights;
  PipelineState pipe{params};
  for_each_tile([&](Tile tile, QueueState) {
    for (int k_tile = 0; k_tile < params.num_k_tiles; ++k_tile) {
      pipe.wait_until_empty();
      if (multicasts) {
        if (elect_one()) header->peer_empty[pipe.stage].arrive_remote(!rank);
        header->peer_empty[pipe.stage].wait(pipe.parity);
      }
      if (elect_one()) {
        if (k_tile == params.request_k_tile) header->requested.arrive_expect_tx(rank * sizeof(header->work_index));
        pipe.full().arrive_expect_tx(bytes);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const WeightBox box(gemm, tile.expert, tile.n_tile, pair, k_tile * MainLoop::kRowBytes);
          if (!multicasts || pair == rank)
            tma_load(pipe.data() + pair * kBoxBytes, params.values, pipe.full(), box.corner, multicasts, eviction);
        }
        const int first_row = tile.n_tile * kBlockN >> has_halves(gemm);
        const int first_group = k_tile * MainLoop::kBlockK >> gemm.w.group_shift;
        const int corner[] = {first_row, 0, first_group, tile.expert};
        if (has_scales)
          tma_load(pipe.data() + params.scales_offset, params.scales, pipe.full(), corner, false, eviction);
        if (has_zeros) tma_load(pipe.data() + params.zeros_offset, params.zeros, pipe.full(), corner, false, eviction);
      }
      pipe.advance();
      __syncwarp();
    }
  });
}

__device__ const float kNoScale = 1.f;

// Eight threads take a row of a panel, by cp.async. These warps get few of the issue slots, so every instruction
// counts: rows are copied in runs, with no test for each.
template <class MainLoop>
struct GatheredTokens {
  static constexpr int kRowsAtOnce = kGatherThreads / 8;
  static constexpr int kRowsEach = kMaxBlockM / kRowsAtOnce;
  static_assert(kRowsAtOnce == 8, "a thread's rows all have the same swizzle");
  static_assert(kRowsEach == 16, "`load` lists the runs");

  const unsigned row = threadIdx.x % kGatherThreads / 8;
  const unsigned column = threadIdx.x % 8;
  unsigned sources[kRowsEach] = {};  // in vectors of 16 bytes

  __device__ GatheredTokens(const Params& params, Tile tile) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i)
      if (i * kRowsAtOnce < tile.count) sources[i] = input_row(params, tile, row + i * kRowsAtOnce);
    for (unsigned& source : sources) source *= params.input_vectors;
  }

  template <int kFirst, int kCount>
  __device__ void copy_run(const Params& params, const uint32_t (&panels)[2], unsigned vector) const {
    const uint4* const first = reinterpret_cast<const uint4*>(params.gemm.input) + vector;
    const uint4* from[kCount];
    for (int i = 0; i < kCount; ++i) from[i] = row_at(first, sources[kFirst + i], sizeof(uint4));
#pragma unroll
    for (int j = 0; j < kCount * MainLoop::kPanels; ++j) {
      const int i = j / MainLoop::kPanels;
      const int panel = j % MainLoop::kPanels;
      const uint32_t to = panels[panel] + (kFirst + i) * kRowsAtOnce * kPanelBytes + (j ? 0 : after_forming(from));
      copy_vector(to, from[i] + 8 * panel, vector + 8 * panel < params.input_vectors, params.gemm.evictions.input);
    }
  }

  __device__ void load(const PipelineState& pipe, Tile tile, unsigned vector) const {
    const uint32_t swizzled = row * kPanelBytes + (column ^ row) * 16;
    const uint32_t panels[] = {address_of(MainLoop::panel(pipe, 0)) + swizzled,
                               address_of(MainLoop::panel(pipe, 1)) + swizzled};
    vector += column;
    if (tile.count <= 2 * kRowsAtOnce) return copy_run<0, 2>(pipe.params, panels, vector);
    if (tile.count <= 4 * kRowsAtOnce) return copy_run<0, 4>(pipe.params, panels, vector);
    copy_run<0, 8>(pipe.params, panels, vector);
    if (tile.count > 12 * kRowsAtOnce) copy_run<8, 8>(pipe.params, panels, vector);
    else if (tile.count > 8 * kRowsAtOnce) copy_run<8, 4>(pipe.params, panels, vector);
  }
};

// One thread loads them, by TMA.
template <class MainLoop>
struct ContiguousTokens {
  const bool is_first_warp = __shfl_sync(kAllLanes, threadIdx.x % kGatherThreads < 32, 0);

  __device__ ContiguousTokens(const Params&, Tile) {}

  __device__ void load(const PipelineState& pipe, Tile tile, unsigned vector) const {
    const Params& params = pipe.params;
    if (is_first_warp && elect_one()) {
      const int first_byte = 16 * vector + (MainLoop::kMaySplitK ? 2 * first_input(params.gemm, tile) : 0);
#pragma unroll 1
      for (int token = 0; token < tile.count; token += params.box_tokens) {
        pipe.full().expect_tx(MainLoop::kPanels * params.box_tokens * kPanelBytes);
        for (int panel = 0; panel < MainLoop::kPanels; ++panel) {
          const int corner[] = {first_byte + panel * kPanelBytes, tile.first_row + token};
          tma_load(MainLoop::panel(pipe, panel) + token * kPanelBytes, params.inputs, pipe.full(), corner, false,
                   params.gemm.evictions.input);
        }
      }
    }
    __syncwarp();
  }
};

// Rows past a tile's last token hold anything. They reach only accumulators that are never stored.
template <class MainLoop, class Tokens>
__device__ inline void load_tokens(const Params& params) {
  static_assert(2 * kGatherThreads == kMaxBlockM, "a thread copies the scales of two tokens");
  const Weights& w = params.gemm.w;
  const Scales& scales = params.gemm.input_scales;
  const unsigned thread = threadIdx.x % kGatherThreads;
  const bool copies_weight_scale = thread < 2 * kQuads / 8;
  const float* weight_scales = w.group_scales ? reinterpret_cast<const float*>(w.group_scales) : &kNoScale;
  PipelineState pipe{params};
  if (!params.config.awaited_n_tiles) pdl_wait();
  for_each_tile([&](Tile tile, QueueState) {
    if (params.config.awaited_n_tiles)
      wait_for_count(params.table.finished_tiles + tile.expert, tile.num_m_tiles * params.config.awaited_n_tiles);
    unsigned token_scale_indices[2] = {};
    unsigned weight_scale_index = 0;
    if constexpr (MainLoop::kHasGroupScales)
      for (int i = 0; i < 2; ++i) token_scale_indices[i] = input_row(params, tile, thread + i * kGatherThreads);
    const Tokens tokens(params, tile);
    for (unsigned& index : token_scale_indices) index *= scales.row_stride;
    if (MainLoop::kHasBlocks && w.group_scales) {
      const int row = min(weight_row(params.gemm, tile.n_tile, thread % 8 * 8, thread / 8 % 2), w.n - 1);
      weight_scale_index = (tile.expert * ceil_div(w.n, kFp8Block) + row / kFp8Block) * w.num_groups;
    }

    for (unsigned vector = 0; vector < params.input_vectors; vector += 8 * MainLoop::kPanels) {
      pipe.wait_until_empty();
      BlockScales& staged = pipe.block_scales();
      if constexpr (MainLoop::kHasGroupScales) {
        const float* const from[] = {scales.data + token_scale_indices[0], scales.data + token_scale_indices[1],
                                     weight_scales + weight_scale_index};
        copy<float>(address_of(staged.tokens + thread + after_forming(from)), from[0]);
        copy<float>(address_of(staged.tokens + thread + kGatherThreads), from[1]);
        if (copies_weight_scale) copy<float>(address_of(staged.weights[0] + thread), from[2]);
        for (unsigned& index : token_scale_indices) index += scales.group_stride;
      } else if (MainLoop::kHasBlocks && copies_weight_scale) {
        copy<float>(address_of(staged.weights[0] + thread), weight_scales + weight_scale_index);
      }
      weight_scale_index += w.group_scales != nullptr;
      tokens.load(pipe, tile, vector);
      pipe.full().arrive_after_cp_async();
      pipe.advance();
    }
  });
  cp_async_wait_all();
  pdl_wait();
}

}  // namespace moe
