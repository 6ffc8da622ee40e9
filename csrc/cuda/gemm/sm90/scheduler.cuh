// The warp that deals tiles to the block, and fetches what their epilogues need.
#pragma once
#include "pipeline.cuh"

namespace moe {

template <class Product>
__device__ inline void write_terms(const Job& job, Tile tile, Terms& terms) {
  const Gemm& gemm = job.gemm;
  const int lane = threadIdx.x % 32;
  float scales[kBlockN / 32];
  uint32_t biases[kBlockN / 32];
#pragma unroll
  for (int i = 0; i < kBlockN / 32; ++i) {
    const int row = min(row_of(gemm, tile.strip, 8 * i + lane / 4, lane / 2 % 2) + lane % 2, gemm.w.n - 1);
    const size_t index = size_t(tile.expert) * gemm.w.n + row;
    scales[i] = gemm.w.row_scales ? __ldcg(gemm.w.row_scales + index) : 1.f;
    biases[i] = gemm.w.bias.data ? read_bits(gemm.w.bias, index) : 0;
  }
  float inputs[kMaxBlockM / 32], weights[kMaxBlockM / 32];
#pragma unroll
  for (int i = 0; i < kMaxBlockM / 32; ++i) {
    const Scales& s = job.gemm.input_scales;
    const int token = 32 * i + lane;
    inputs[i] = Product::kScalesTokensLast ? __ldcg(s.data + source_of(job, tile, token) * s.row_stride) : 1.f;
    weights[i] = is_weighted(gemm) && token < tile.count ? __ldcg(job.table.row_weights + tile.first_row + token) : 1.f;
  }
#pragma unroll
  for (int i = 0; i < kBlockN / 32; ++i) {
    reinterpret_cast<float*>(terms.scales)[32 * i + lane] = scales[i] * Product::kSumScale;
    reinterpret_cast<float*>(terms.biases)[32 * i + lane] = widen(biases[i], gemm.w.bias.dtype);
  }
#pragma unroll
  for (int i = 0; i < kMaxBlockM / 32; ++i)
    terms.tokens[32 * i + lane] =
        weights_bias(gemm) ? float2{inputs[i], weights[i]} : float2{inputs[i] * weights[i], 1.f};
}

// A ticket is a turn at a strip, with a tile for each block of the cluster. A band of turns crosses the strips
// together, so that both the weights and the tokens are met again in L2. An expert's places are dealt evenly among its
// tiles, in multiples of `grain`. If there is only one grain, each block of the cluster takes it, and stores the same
// bits.
__device__ inline Tile tile_of(const Job& job, int ticket, int grain) {
  if (ticket / job.strips >= job.table.max_tiles) return {};
  const ExpertRows run = rows_of_tile(job.table, ticket / job.strips);
  const int local = ticket - run.first_tile * job.strips;
  if (run.count <= grain || (run.count <= job.config.block_m && job.config.cluster_size == 1))
    return {run.expert, local, run.first_row, run.count, job.config.cluster_size};
  const int turns = ceil_div(run.count, job.table.block_m), grains = ceil_div(run.count, grain);
  const int band = ceil_div(turns, ceil_div(turns, job.config.max_group_m)), top = local / (band * job.strips) * band;
  const int height = min(band, turns - top), within = local - top * job.strips;
  const int tiles = turns * job.config.cluster_size,
            index = (top + within % height) * job.config.cluster_size + rank_of(job);
  const int each = grains / tiles, extra = grains % tiles, first = (index * each + min(index, extra)) * grain;
  const int count = min((each + (index < extra)) * grain, run.count - first);
  return {run.expert, within / height, run.first_row + first, count, tiles};
}

// Tickets come from a counter: in a fixed rotation the blocks would drift apart, and each read the weights again.
// A ticket is drawn as late as its two trips to L2 allow, which keeps the blocks' loads even. In a cluster the
// cue comes when both blocks have begun the tile, so the second has read the last ticket by then.
__device__ inline int draw_ticket(const Job& job, Turn turn, int last_ticket) {
  header->cued.wait(turn.count % 2);
  int ticket = 0;
  if (threadIdx.x == 0) {
    const int num_clusters = gridDim.x / job.config.cluster_size;
    if (rank_of(job)) ticket = header->ticket;
    else if (job.table.work_counters) ticket = num_clusters + atomicAdd(job.table.work_counters, 1);
    else ticket = num_clusters + last_ticket;  // a dense GEMM's tiles are alike, so its blocks keep in step
    if (job.config.cluster_size > 1 && rank_of(job) == 0) send(1, header->ticket, ticket, header->cued);
  }
  return __shfl_sync(kAllLanes, ticket, 0);
}

// Tells the second projection that a tile of the first is stored.
__device__ inline void report(const Job& job, Turn turn) {
  turn.entry().done.wait(turn.parity());
  if (threadIdx.x == 0) count_and_release(job.table.finished_tiles + turn.entry().tile.expert);
}

template <class Product>
__device__ inline void deal_tiles(const Job& job) {
  const int lane = threadIdx.x % 32, grain = min(Product::kGrain, job.config.block_m);
  int ticket = blockIdx.x / job.config.cluster_size;
  for (Turn turn;; ++turn.count) {
    const Tile tile = tile_of(job, ticket, grain);
    Entry& entry = turn.entry();
    entry.done.wait(turn.parity() ^ 1);
    if (lane == 0) entry.tile = tile, entry.listed.arrive();
    if (tile.count) {
      if (Product::kScalesTokensLast && !job.config.awaited_n_tiles) pdl_wait();
      if (job.has_terms) write_terms<Product>(job, tile, entry.terms);
      if (job.gemm.epilogue.saved)
        for (int i = lane; i < tile.count; i += 32)
          entry.terms.slots[i] = __ldcg(job.table.row_to_pair + tile.first_row + i);
      if (Product::kScalesEachStep) entry.terms.maxima[lane] = entry.terms.maxima[32 + lane] = 0;
      entry.has_terms.arrive();
    }
    if (job.config.counts_tiles && turn.count) report(job, {turn.count - 1});
    if (tile.count == 0) return;
    ticket = draw_ticket(job, turn, ticket);
  }
}

}  // namespace moe
