// The warps that fill stages. One loads weights by TMA. Two load tokens, and their scales in block FP8.
//
// The second projection's blocks start as those of the first end. Weights flow at once, and a tile's tokens as soon as
// the first projection has finished their expert, so no multiprocessor idles in between.
#pragma once
#include "pipeline.cuh"

namespace moe {

// A box is half a strip: the same pair of every quad. What lies past a tensor reads as zero.
struct Box {
  int at[5];  // where it starts

  __device__ Box(const Gemm& gemm, int expert, int strip, int pair, int byte)
      : at{byte, 0, has_halves(gemm) ? 0 : 2 * pair,
           strip * (kQuads / 8) + (has_halves(gemm) ? pair * gemm.w.n >> 5 : 0), expert} {}
};

// While the sort runs, L2 can fetch the first steps of what is likely to be among the first tiles.
template <class Product>
__device__ inline void prefetch_weights(const Job& job) {
  const int expert = blockIdx.x / job.strips, strip = blockIdx.x % job.strips;
  if (expert < job.gemm.w.num_experts && is_elected())
    for (int i = 0; i < 2 * min(2, job.steps); ++i)
      prefetch_box(job.values, Box(job.gemm, expert, strip, i % 2, i / 2 * Product::kRowBytes).at);
}

// In a cluster, each block loads one half for both, once both have freed the stage.
template <class Product>
__device__ inline void load_weights(const Job& job) {
  const Gemm& gemm = job.gemm;
  const bool has_scales = Product::kScaleBytes && gemm.w.group_scales, has_zeros = Product::kScaleBytes && gemm.w.zeros;
  constexpr int kBoxBytes = Product::kRowBytes * kBlockN / 2;
  const int bytes = 2 * kBoxBytes + (has_scales * Product::kScaleBytes + has_zeros) * job.groups_per_step * kBlockN;
  const int rank = rank_of(job);
  const bool shares = Product::kMayShare && job.config.cluster_size > 1;
  Ring ring{job};
  for_each_tile([&](Tile tile, Turn) {
    for (int step = 0; step < job.steps; ++step, ring.advance(), __syncwarp()) {
      ring.wait_until_empty();
      if (shares) {
        if (is_elected()) header->other_empty[ring.stage].arrive_in(!rank);
        header->other_empty[ring.stage].wait(ring.parity);
      }
      if (!is_elected()) continue;
      if (step == job.cue) header->cued.arrive_expecting(rank * sizeof(header->ticket));
      ring.full().arrive_expecting(bytes);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const Box box(gemm, tile.expert, tile.strip, pair, step * Product::kRowBytes);
        if (!shares || pair == rank) copy_box(ring.data() + pair * kBoxBytes, job.values, ring.full(), box.at, shares);
      }
      const int groups[] = {tile.strip * kBlockN >> has_halves(gemm), 0,
                            step * Product::kStepInputs >> gemm.w.group_shift, tile.expert};
      if (has_scales) copy_box(ring.data() + job.scales_offset, job.scales, ring.full(), groups);
      if (has_zeros) copy_box(ring.data() + job.zeros_offset, job.zeros, ring.full(), groups);
    }
  });
}

__device__ const float kNoScale = 1.f;

// Zero, for aligned pointers, but ptxas must have them all to know. It would otherwise form them one by one in the same
// registers, and each copy would wait until the last had read those. That takes longer than a wide tile's products.
template <class Value, int kCount>
__device__ inline uint32_t after_forming(const Value* const (&pointers)[kCount]) {
  uint32_t bits = 0;
  for (const Value* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return bits % alignof(Value);
}

// Rows that lie by token, by cp.async. Eight threads take a row of a panel. These warps get few of the issue
// slots, so every instruction counts: rows are copied in runs, with no test for each.
template <class Product>
struct GatheredTokens {
  static constexpr int kRowsAtOnce = kGatherThreads / 8, kRowsEach = kMaxBlockM / kRowsAtOnce;

  const unsigned row = threadIdx.x % kGatherThreads / 8, column = threadIdx.x % 8;
  unsigned sources[kRowsEach] = {};  // in vectors of 16 bytes
  const Reused reused;

  __device__ GatheredTokens(const Job& job, Tile tile) : reused(job.config.keeps_input) {
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i)
      if (i * kRowsAtOnce < tile.count) sources[i] = source_of(job, tile, row + i * kRowsAtOnce);
    for (unsigned& source : sources) source *= job.input_vectors;
  }

  template <int kFirst, int kCount>
  __device__ void copy_run(const Job& job, const uint32_t (&panels)[2], unsigned vector) const {
    const uint4* const first = reinterpret_cast<const uint4*>(job.gemm.input) + vector;
    const uint4* from[kCount];
    for (int i = 0; i < kCount; ++i) from[i] = row_at(first, sources[kFirst + i], sizeof(uint4));
#pragma unroll
    for (int j = 0; j < kCount * Product::kPanels; ++j) {
      const int i = j / Product::kPanels, panel = j % Product::kPanels;
      const uint32_t to = panels[panel] + (kFirst + i) * kRowsAtOnce * kPanelBytes + (j ? 0 : after_forming(from));
      reused.copy_vector(to, from[i] + 8 * panel, vector + 8 * panel < job.input_vectors);
    }
  }

  __device__ void load(const Ring& ring, Tile tile, unsigned vector) const {
    const uint32_t own = row * kPanelBytes + (column ^ row) * 16;
    const uint32_t panels[] = {address_of(Product::panel(ring, 0)) + own, address_of(Product::panel(ring, 1)) + own};
    vector += column;
    if (tile.count <= 2 * kRowsAtOnce) return copy_run<0, 2>(ring.job, panels, vector);
    if (tile.count <= 4 * kRowsAtOnce) return copy_run<0, 4>(ring.job, panels, vector);
    copy_run<0, 8>(ring.job, panels, vector);
    if (tile.count > 12 * kRowsAtOnce) copy_run<8, 8>(ring.job, panels, vector);
    else if (tile.count > 8 * kRowsAtOnce) copy_run<8, 4>(ring.job, panels, vector);
  }
};

// Rows that lie by place, by TMA.
template <class Product>
struct AdjacentTokens {
  const bool is_first_warp = __shfl_sync(kAllLanes, threadIdx.x % kGatherThreads < 32, 0);

  __device__ AdjacentTokens(const Job&, Tile) {}

  __device__ void load(const Ring& ring, Tile tile, unsigned vector) const {
    const Job& job = ring.job;
    if (is_first_warp && is_elected()) {
#pragma unroll 1
      for (int token = 0; token < tile.count; token += job.box_tokens) {
        ring.full().expect(Product::kPanels * job.box_tokens * kPanelBytes);
        for (int panel = 0; panel < Product::kPanels; ++panel) {
          const int at[] = {int(16 * vector) + panel * kPanelBytes, tile.first_row + token};
          copy_box(Product::panel(ring, panel) + token * kPanelBytes, job.inputs, ring.full(), at);
        }
      }
    }
    __syncwarp();
  }
};

// Rows past a tile's last token hold anything. They reach only sums that are never stored.
template <class Product, class Tokens>
__device__ inline void load_tokens(const Job& job) {
  const Weights& w = job.gemm.w;
  const Scales& scales = job.gemm.input_scales;
  const unsigned thread = threadIdx.x % kGatherThreads;
  const bool has_block = thread < 2 * kQuads / 8;
  const float* weight_scales = w.group_scales ? reinterpret_cast<const float*>(w.group_scales) : &kNoScale;
  Ring ring{job};
  if (!job.config.awaited_n_tiles) pdl_wait();
  for_each_tile([&](Tile tile, Turn) {
    if (job.config.awaited_n_tiles)
      wait_for_count(job.table.finished_tiles + tile.expert, tile.siblings * job.config.awaited_n_tiles);
    unsigned token_scales[2] = {}, weight_scale = 0;
    if constexpr (Product::kScalesEachStep)
      for (int i = 0; i < 2; ++i) token_scales[i] = source_of(job, tile, thread + i * kGatherThreads);
    const Tokens tokens(job, tile);
    for (unsigned& index : token_scales) index *= scales.row_stride;
    if (Product::kHasBlocks && w.group_scales) {
      const int block = min(row_of(job.gemm, tile.strip, thread % 8 * 8, thread / 8 % 2), w.n - 1) / kFp8Block;
      weight_scale = (tile.expert * ceil_div(w.n, kFp8Block) + block) * w.num_groups;
    }

    for (unsigned vector = 0; vector < job.input_vectors; vector += 8 * Product::kPanels, ring.advance()) {
      ring.wait_until_empty();
      BlockScales& staged = ring.block_scales();
      if constexpr (Product::kScalesEachStep) {
        const float* const from[] = {scales.data + token_scales[0], scales.data + token_scales[1],
                                     weight_scales + weight_scale};
        copy<float>(address_of(staged.tokens + thread + after_forming(from)), from[0]);
        copy<float>(address_of(staged.tokens + thread + kGatherThreads), from[1]);
        if (has_block) copy<float>(address_of(staged.weights[0] + thread), from[2]);
        for (unsigned& index : token_scales) index += scales.group_stride;
      } else if (Product::kHasBlocks && has_block) {
        copy<float>(address_of(staged.weights[0] + thread), weight_scales + weight_scale);
      }
      weight_scale += w.group_scales != nullptr;
      tokens.load(ring, tile, vector);
      ring.full().arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
  pdl_wait();
}

}  // namespace moe
