// The warp that deals tiles to the block, and fetches what their epilogues need.
#pragma once
#include "pipeline.cuh"

namespace moe {

template <class Product>
__device__ inline void write_terms(const Job& job, Tile tile, Terms& terms) {
  const Projection& p = job.p;
  const int lane = threadIdx.x % 32;
  float scales[kTileRows / 32];
  uint32_t biases[kTileRows / 32];
#pragma unroll
  for (int i = 0; i < kTileRows / 32; ++i) {
    const int row = min(row_of(p, tile.strip, 8 * i + lane / 4, lane / 2 % 2) + lane % 2, p.w.rows - 1);
    const size_t index = size_t(tile.expert) * p.w.rows + row;
    scales[i] = p.w.row_scales ? __ldcg(p.w.row_scales + index) : 1.f;
    biases[i] = p.w.bias.data ? read_bits(p.w.bias, index) : 0;
  }
  float inputs[kMaxTokens / 32], weights[kMaxTokens / 32];
#pragma unroll
  for (int i = 0; i < kMaxTokens / 32; ++i) {
    const Scales& s = job.plan.input_scales;
    const int token = 32 * i + lane;
    inputs[i] = Product::kScalesTokensLast ? __ldcg(s.data + source_of(job, tile, token) * s.row_stride) : 1.f;
    weights[i] = p.weighted && token < tile.count ? __ldcg(job.sorted.weights + tile.first_place + token) : 1.f;
  }
#pragma unroll
  for (int i = 0; i < kTileRows / 32; ++i) {
    reinterpret_cast<float*>(terms.scales)[32 * i + lane] = scales[i] * Product::kSumScale;
    reinterpret_cast<float*>(terms.biases)[32 * i + lane] = widen(biases[i], p.w.bias.dtype);
  }
#pragma unroll
  for (int i = 0; i < kMaxTokens / 32; ++i)
    terms.tokens[32 * i + lane] = is_first(p) ? float2{inputs[i] * weights[i], 1.f} : float2{inputs[i], weights[i]};
}

// An expert's tickets take its tiles in turn, strip by strip, so those that share weights run together and meet them
// in L2. Its places are dealt evenly among the tiles, in multiples of `grain`.
__device__ inline Tile tile_of(const Job& job, int ticket, int grain) {
  if (ticket / job.strips >= job.sorted.max_tiles) return {};
  const Run run = run_of(job.sorted, ticket / job.strips);
  const int local = ticket - run.first_tile * job.strips;
  if (run.count <= job.sorted.capacity) return {run.expert, local, run.first_place, run.count};
  const int tiles = ceil_div(run.count, job.sorted.capacity), grains = ceil_div(run.count, grain);
  const int index = local % tiles, each = grains / tiles, extra = grains % tiles;
  const int first = (index * each + min(index, extra)) * grain;
  const int count = min((each + (index < extra)) * grain, run.count - first);
  return {run.expert, local / tiles, run.first_place + first, count};
}

// Tickets come from a counter: in a fixed rotation the blocks would drift apart, and each read the weights again.
// A ticket is drawn as late as its two trips to L2 allow, which keeps the blocks' loads even.
template <class Product>
__device__ inline void deal_tiles(const Job& job) {
  const int lane = threadIdx.x % 32, grain = min(Product::kGrain, job.sorted.capacity);
  int ticket = blockIdx.x;
  for (Turn turn;; ++turn.count) {
    const Tile tile = tile_of(job, ticket, grain);
    Entry& entry = turn.entry();
    entry.done.wait(turn.parity() ^ 1);
    if (lane == 0) entry.tile = tile, entry.listed.arrive();
    if (tile.count == 0) return;

    if (Product::kScalesTokensLast) wait_for_previous_kernel();
    if (job.has_terms) write_terms<Product>(job, tile, entry.terms);
    if (job.plan.saved)
      for (int i = lane; i < tile.count; i += 32)
        entry.terms.slots[i] = __ldcg(job.sorted.slots + tile.first_place + i);
    if (Product::kScalesEachStep) entry.terms.maxima[lane] = entry.terms.maxima[32 + lane] = 0;
    entry.has_terms.arrive();

    header->cued.wait(turn.count % 2);
    if (lane == 0) ticket = gridDim.x + atomicAdd(job.sorted.tickets + !is_first(job.p), 1);
    ticket = __shfl_sync(kAllLanes, ticket, 0);
  }
}

}  // namespace moe
