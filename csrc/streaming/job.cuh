// How the streaming kernel divides a projection. Its warps are short-lived, so the host works out all that it can.
//
// A strip is 16 weight rows, and a step is 128 bytes of each. A gated strip has 8 gate rows and their up rows, so that
// it yields 8 outputs on its own. A block takes a tile of tokens and some strips of their expert. Its warps along y take
// different strips, for some rounds, and share the staged tokens. Its warps along z split the inputs.
//
// A handful of slots need neither the sort nor the combine. In the first projection a tile is then one slot. In the
// second it is one token, and z splits its slots too.
#pragma once
#include "../routing.cuh"
#include "../shared.cuh"

namespace moe::streaming {

constexpr int kStripRows = 16, kStepBytes = 128;

struct Job {
  Projection p;
  Slots slots;
  Sorted sorted;  // or no runs
  int strips, rounds, steps, staged_steps, stages;
  int cue;  // the step, counted over all rounds, at which the next kernel may start
  unsigned splits, inverse_splits;           // z * inverse_splits >> 16 is a warp's slot, if the block has several
  unsigned strip_apart, half_apart;          // in rows
  unsigned round_rows, round_bytes;          // from a strip to the warp's next, and from its last step to the next one
  unsigned expert_scales, group_apart;       // counted in the scales of half strips
  unsigned last_input, output_pitch;
  unsigned tokens_at, sums_at, sums_bytes;  // in shared memory, which starts with the warps' rings
  bool has_terms, has_scales, has_zeros;
  int debug;
};

// Blocks are 32 threads wide.
__device__ inline unsigned lane_id() {
  __builtin_assume(threadIdx.x < 32);
  return threadIdx.x;
}

// Makes ptxas keep a value, where it would rather work it out again in every step.
__device__ inline uint32_t settled(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_id()); }

__device__ inline unsigned row_of(const Job& job, unsigned strip, unsigned i) {
  return strip * job.strip_apart + i % 8 + i / 8 * job.half_apart;
}

// What a warp works on. `source` and `weight` are those of the token that the lane stands for.
struct Share {
  int expert, count;
  unsigned part;  // which of the strips
  unsigned first_place, split, source;
  uint32_t weight;
  DType weight_dtype;
};

// Slots vary fastest in the grid, so those that share an expert read a strip together, and only one from memory.
// `expert` is still the caller's id.
__device__ inline Share unsorted_share(const Job& job) {
  const Slots& s = job.slots;
  const unsigned own = threadIdx.z * job.inverse_splits >> 16, token = blockIdx.y, slot = token * s.top_k + blockIdx.x + own;
  const int id = id_of(s, slot);
  const uint32_t weight = job.p.weighted ? read_bits(s.weights, slot) : 0;
  const unsigned source = is_first(job.p) ? token : slot, place = is_first(job.p) ? slot : token;
  return {id, 1, blockIdx.z, place, threadIdx.z - own * job.splits, source, weight, s.weights.dtype};
}

// Parts vary fastest in the grid, so that blocks whose scales share a cache line run together.
__device__ inline Share sorted_share(const Job& job) {
  const Sorted& sorted = job.sorted;
  const int tile = blockIdx.z * gridDim.y + blockIdx.y;
  const Run run = tile < sorted.max_tiles ? run_of(sorted, tile) : Run{};
  if (run.count == 0) return {};
  const int before = (tile - run.first_tile) * sorted.capacity, count = min(run.count - before, sorted.capacity);
  const unsigned first = run.first_place + before, place = first + min(lane_id(), count - 1);
  const unsigned source = is_first(job.p) ? __ldcg(sorted.tokens + place) : place;
  const uint32_t weight = job.p.weighted ? __float_as_uint(__ldcg(sorted.weights + place)) : 0;
  return {run.expert, count, blockIdx.x, first, threadIdx.z, source, weight, DType::kFp32};
}

}  // namespace moe::streaming
