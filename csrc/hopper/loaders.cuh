// The loading warpgroup. One warp deals tiles, one loads weights by TMA, and two gather tokens by cp.async.
//
// In the second projection only those that read the first one's results wait for it. Weights start to flow at once.
#pragma once
#include "pipeline.cuh"

namespace moe {

// The row of the input that holds a tile's token. Past the tile's end it is the last token's.
__device__ inline int source_of(const Job& job, Tile tile, int token) {
  const int place = tile.first_place + min(token, tile.count - 1);
  return is_first(job.p) ? __ldcg(job.sorted.tokens + place) : place;
}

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

// Tickets come from a counter, so tiles that share weights start together and meet them in L2. In a fixed rotation the
// blocks would drift apart. A ticket is drawn as late as its two trips to L2 allow, which keeps the blocks' loads even.
template <class Product>
__device__ inline void deal_tiles(const Job& job) {
  constexpr int kLeadSteps = 4;
  const int lane = threadIdx.x % 32, each = job.plan.strips_per_ticket, per_tile = ceil_div(job.strips, each);
  const int grain = min(Product::kGrain, job.sorted.capacity);
  Turn turn;
  for (int ticket = blockIdx.x, parity = 0;; parity ^= 1) {
    Tile tile = tile_of(run_of(job.sorted, ticket, per_tile), ticket, per_tile, job.sorted.capacity, grain);
    tile.strip = tile.count ? tile.strip * each : 0;
    const int end = min(tile.strip + each, job.strips);
    for (int cue = max((end - tile.strip) * job.steps - kLeadSteps, 0); tile.strip < end; ++tile.strip, ++turn.count) {
      Entry& entry = turn.entry();
      entry.done.wait(turn.parity() ^ 1);
      if (lane == 0) entry.tile = tile, entry.cue = cue, entry.listed.arrive();
      if (tile.count == 0) return;
      cue -= job.steps;

      if (Product::kScalesTokensLast) wait_for_previous_kernel();
      if (job.has_terms) write_terms<Product>(job, tile, entry.terms);
      if (job.plan.saved)
        for (int i = lane; i < tile.count; i += 32) entry.terms.slots[i] = __ldcg(job.sorted.slots + tile.first_place + i);
      if (Product::kScalesEachStep) entry.terms.maxima[lane] = entry.terms.maxima[32 + lane] = 0;
      entry.has_terms.arrive();
    }
    header->cued.wait(parity);
    if (lane == 0) ticket = gridDim.x + atomicAdd(job.sorted.tickets + !is_first(job.p), 1);
    ticket = __shfl_sync(kAllLanes, ticket, 0);
  }
}

// A box is half a strip: the same pair of every quad, or the scales of 128 rows. What lies past a tensor reads as zero.
template <class Product>
__device__ inline void load_weights(const Job& job) {
  const Projection& p = job.p;
  const bool has_scales = Product::kScaleBytes && p.w.group_scales, has_zeros = Product::kScaleBytes && p.w.zeros;
  const int zero_bytes = job.groups_per_step * kTileRows / 2, scale_bytes = zero_bytes * Product::kScaleBytes;
  constexpr int kBoxBytes = Product::kRowBytes * kTileRows / 2;
  const int bytes = 2 * (kBoxBytes + has_scales * scale_bytes + has_zeros * zero_bytes);
  Ring ring{job};
  for_each_tile([&](Tile tile, Turn turn) {
    const int cue = turn.entry().cue;
    __syncwarp();
    for (int step = 0; step < job.steps; ++step, ring.advance()) {
      if (threadIdx.x % 32) continue;
      if (step == cue) header->cued.arrive();
      ring.wait_until_empty();
      ring.full().arrive_expecting(bytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        const int row = has_halves(p) ? row_of(p, tile.strip, 0, box) : row_of(p, tile.strip, box * kQuads / 2, 0);
        const int at[] = {step * Product::kRowBytes, 0, has_halves(p) ? 0 : 2 * box,
                          has_halves(p) ? row / 16 : tile.strip * kQuads / 8, tile.expert};
        copy_box(ring.data() + box * kBoxBytes, job.values, ring.full(), at, tile.is_alone && !(job.plan.debug & 2));
        const int group = step * Product::kStepInputs >> p.w.group_shift;
        if (has_scales)
          copy_box(ring.data() + job.scales_offset + box * scale_bytes, job.scales, ring.full(), row, group, tile.expert);
        if (has_zeros)
          copy_box(ring.data() + job.zeros_offset + box * zero_bytes, job.zeros, ring.full(), row, group, tile.expert);
      }
    }
  });
}

__device__ const float kNoScale = 1.f;

// Rows past a tile's last token are not loaded. Whatever lies there reaches only sums that are never stored.
template <class Product>
__device__ inline void gather_tokens(const Job& job) {
  constexpr int kRowsAtOnce = kGatherThreads / 8, kRowsEach = kMaxTokens / kRowsAtOnce;
  const Weights& w = job.p.w;
  const Scales& scales = job.plan.input_scales;
  const int thread = threadIdx.x % kGatherThreads, row = thread / 8;
  const unsigned vectors = w.columns * sizeof(typename Product::Input) / 16;
  Ring ring{job};
  wait_for_previous_kernel();
  for_each_tile([&](Tile tile, Turn) {
    unsigned sources[kRowsEach] = {}, scale_sources[2];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i)
      if (i * kRowsAtOnce < tile.count) sources[i] = source_of(job, tile, row + i * kRowsAtOnce);
    const float* block_scales = &kNoScale;
    if constexpr (Product::kScalesEachStep)
      for (int i = 0; i < 2; ++i) scale_sources[i] = source_of(job, tile, thread + i * kGatherThreads) * scales.row_stride;
    if (Product::kHasBlocks && w.group_scales) {
      const int block = min(row_of(job.p, tile.strip, thread % 8 * 8, row % 2), w.rows - 1) / kBlockRows;
      block_scales = reinterpret_cast<const float*>(w.group_scales) +
                     (size_t(tile.expert) * ceil_div(w.rows, kBlockRows) + block) * w.groups;
    }

    for (int step = 0; step < job.steps; ++step, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll
      for (int panel = 0; panel < Product::kPanels; ++panel) {
        const unsigned vector = (step * Product::kPanels + panel) * 8 + thread % 8;
        const char* from = job.p.input + 16 * (vector < vectors ? vector : 0);
        const uint32_t to = address_of(Product::panel(ring, panel)) + row * kPanelBytes + (thread % 8 ^ row) * 16;
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          if (i % 4 == 0 && i * kRowsAtOnce >= tile.count) break;
          const char* source = row_at(from, sources[i], 16 * vectors);
          if (i * kRowsAtOnce < tile.count - row) copy_vector(to + i * kRowsAtOnce * kPanelBytes, source, vector < vectors ? 16 : 0);
        }
      }
      if constexpr (Product::kScalesEachStep)
        for (int i = 0; i < 2; ++i)
          if (const int token = thread + i * kGatherThreads; token < tile.count)
            copy_float(ring.block_scales().tokens + token, scales.data + (scale_sources[i] + step * scales.group_stride));
      if (Product::kHasBlocks && row < 2)
        copy_float(&ring.block_scales().weights[row][thread % 8], block_scales + (w.group_scales ? step : 0));
      ring.full().arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
