// How the grouped kernel divides a projection. Its warps are short-lived, so the host works out all that it can.
//
// A block takes a tile of tokens and some strips of their expert, in steps of 128 bytes of each row. Its warps along y
// take different strips, for some rounds, and share the staged tokens. Its warps along z split the inputs.
#pragma once
#include "../routing.cuh"
#include "../shared.cuh"
#include "strip.cuh"

namespace moe::streaming {

constexpr int kStepBytes = 128, kColumnTokens = 8;

struct Job {
  Projection p;
  Slots slots;
  Sorted sorted;
  Strips layout;
  int strips, rounds, steps, staged_steps;
  unsigned round_rows, round_bytes;     // from a strip to the warp's next, and from its last step to the next one
  unsigned expert_scales, group_apart;  // counted in the scales of half strips
  unsigned last_input, output_pitch;
  unsigned tokens_at, sums_at, sums_bytes;  // in shared memory, which starts with the warps' rings
  bool has_terms, has_scales, has_zeros;
};

// Makes ptxas keep a value, where it would rather work it out again in every step.
__device__ inline uint32_t settled(uint32_t value) { return __shfl_sync(kAllLanes, value, lane_id()); }

// A block's tokens. The fields after the count are those of the token that the lane stands for.
struct Tile {
  int expert, count;
  unsigned place, source;
  uint32_t weight;
  DType weight_dtype;
};

__device__ inline Tile sorted_tile(const Job& job, int index) {
  const Sorted& sorted = job.sorted;
  const Run run = index < sorted.max_tiles ? run_of(sorted, index) : Run{};
  if (run.count == 0) return {};
  const int before = (index - run.first_tile) * sorted.capacity, count = min(run.count - before, sorted.capacity);
  const unsigned place = run.first_place + before + min(lane_id(), count - 1);
  const unsigned source = is_first(job.p) ? __ldcg(sorted.tokens + place) : place;
  const uint32_t weight = job.p.weighted ? __float_as_uint(__ldcg(sorted.weights + place)) : 0;
  return {run.expert, count, place, source, weight, DType::kFp32};
}

// With a lane for each slot, a warp groups them in less time than a launch takes. Every 8th of an expert leads a tile.
__device__ inline Tile unsorted_tile(const Job& job, int index) {
  const Slots& s = job.slots;
  const unsigned lane = lane_id(), below = (1u << lane) - 1;
  const int expert = lane < s.tokens * s.top_k ? expert_of(s, id_of(s, lane)) : -1;
  const unsigned same = __match_any_sync(kAllLanes, expert);
  const bool leads = expert >= 0 && __popc(same & below) % kColumnTokens == 0;
  const int leaders_below = __popc(__ballot_sync(kAllLanes, leads) & below);
  const int leader = __ffs(__ballot_sync(kAllLanes, leads && leaders_below == index)) - 1;
  if (leader < 0) return {};
  unsigned members = __shfl_sync(kAllLanes, same & ~below, leader);
  const int count = min(__popc(members), kColumnTokens);
#pragma unroll 1
  for (int i = 1; i < count; ++i)
    if (i <= lane) members &= members - 1;
  const unsigned slot = __ffs(members) - 1;
  const uint32_t weight = job.p.weighted ? read_bits(s.weights, slot) : 0;
  return {__shfl_sync(kAllLanes, expert, leader),  count,  slot,
          is_first(job.p) ? slot / s.top_k : slot, weight, s.weights.dtype};
}

}  // namespace moe::streaming
