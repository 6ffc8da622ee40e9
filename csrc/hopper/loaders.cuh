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

// An expert's tickets take its tiles in turn, strip by strip, so those that share weights run together and meet them
// in L2. Its places are dealt evenly among the tiles, in multiples of `grain`.
__device__ inline Tile tile_of(const Job& job, int ticket, int grain) {
  if (ticket / job.strips >= job.sorted.max_tiles) return {};
  const Run run = run_of(job.sorted, ticket / job.strips);
  const int local = ticket - run.first_tile * job.strips;
  if (run.count <= job.sorted.capacity) return {run.expert, local, run.first_place, run.count, true};
  const int tiles = ceil_div(run.count, job.sorted.capacity), grains = ceil_div(run.count, grain), index = local % tiles;
  const int each = grains / tiles, extra = grains % tiles;
  const int first = (index * each + min(index, extra)) * grain;
  const int count = min((each + (index < extra)) * grain, run.count - first);
  return {run.expert, local / tiles, run.first_place + first, count, false};
}

// Tickets come from a counter, so tiles that share weights start together and meet them in L2. In a fixed rotation the
// blocks would drift apart. A ticket is drawn as late as its two trips to L2 allow, which keeps the blocks' loads even.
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
      for (int i = lane; i < tile.count; i += 32) entry.terms.slots[i] = __ldcg(job.sorted.slots + tile.first_place + i);
    if (Product::kScalesEachStep) entry.terms.maxima[lane] = entry.terms.maxima[32 + lane] = 0;
    entry.has_terms.arrive();

    header->cued.wait(turn.count % 2);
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
  for_each_tile([&](Tile tile, Turn) {
    __syncwarp();
    for (int step = 0; step < job.steps; ++step, ring.advance()) {
      if (threadIdx.x % 32) continue;
      if (step == job.cue) header->cued.arrive();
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

// Zero, for aligned pointers, but ptxas must have them all to know. It would otherwise form them one by one in the same
// registers, and each copy would wait until the last had read those. That takes longer than a wide tile's products.
template <class Value, int kCount>
__device__ inline uint32_t after_forming(const Value* const (&pointers)[kCount]) {
  uint32_t bits = 0;
  for (const Value* pointer : pointers) bits |= reinterpret_cast<uintptr_t>(pointer);
  return bits % alignof(Value);
}

// Rows past a tile's last token are zeros, or leftovers that reach only sums that are never stored.
template <class Product>
__device__ inline void gather_tokens(const Job& job) {
  constexpr int kRowsAtOnce = kGatherThreads / 8, kRowsEach = kMaxTokens / kRowsAtOnce, kStepVectors = 8 * Product::kPanels;
  const Weights& w = job.p.w;
  const Scales& scales = job.plan.input_scales;
  const unsigned thread = threadIdx.x % kGatherThreads, vectors = w.columns * sizeof(typename Product::Input) / 16;
  const int row = thread / 8;
  const float* weight_scales = w.group_scales ? reinterpret_cast<const float*>(w.group_scales) : &kNoScale;
  Ring ring{job};
  wait_for_previous_kernel();
  for_each_tile([&](Tile tile, Turn) {
    unsigned sources[kRowsEach] = {}, token_scales[2], weight_scale = 0;
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i)
      if (i * kRowsAtOnce < tile.count) sources[i] = source_of(job, tile, row + i * kRowsAtOnce);
    if constexpr (Product::kScalesEachStep)
      for (int i = 0; i < 2; ++i) token_scales[i] = source_of(job, tile, thread + i * kGatherThreads) * scales.row_stride;
    for (unsigned& source : sources) source = source * vectors + thread % 8;
    if (Product::kHasBlocks && w.group_scales) {
      const int block = min(row_of(job.p, tile.strip, thread % 8 * 8, row % 2), w.rows - 1) / kBlockRows;
      weight_scale = (tile.expert * ceil_div(w.rows, kBlockRows) + block) * w.groups;
    }

    for (unsigned vector = 0; vector < vectors; vector += kStepVectors, ring.advance()) {
      ring.wait_until_empty();
      BlockScales& staged = ring.block_scales();
      if constexpr (Product::kScalesEachStep) {
        const float* const from[] = {scales.data + token_scales[0], scales.data + token_scales[1], weight_scales + weight_scale};
        copy_float(staged.tokens + thread + after_forming(from), from[0]);
        copy_float(staged.tokens + thread + kGatherThreads, from[1]);
        if (row < 2) copy_float(staged.weights[0] + thread, from[2]);
        for (unsigned& index : token_scales) index += scales.group_stride;
      } else if (Product::kHasBlocks && row < 2) {
        copy_float(staged.weights[0] + thread, weight_scales + weight_scale);
      }
      weight_scale += w.group_scales != nullptr;
#pragma unroll
      for (int first = 0; first < kRowsEach; first += 4) {
        if (first && first * kRowsAtOnce >= tile.count) break;
        const uint4* from[4];
        for (int i = 0; i < 4; ++i) from[i] = reinterpret_cast<const uint4*>(job.p.input) + (sources[first + i] + vector);
#pragma unroll
        for (int j = 0; j < 4 * Product::kPanels; ++j) {
          const int i = first + j / Product::kPanels, panel = j % Product::kPanels;
          const uint32_t to = address_of(Product::panel(ring, panel)) + row * kPanelBytes + (thread % 8 ^ row) * 16;
          const int tokens = vector + 8 * panel + thread % 8 < vectors ? tile.count - row : 0;
          if (i == 2 && tile.count <= 2 * kRowsAtOnce) break;
          copy_vector(to + i * kRowsAtOnce * kPanelBytes + (j ? 0 : after_forming(from)), from[i - first] + 8 * panel, i * kRowsAtOnce < tokens);
        }
      }
      ring.full().arrive_after_copies();
    }
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

}  // namespace moe
