// From a slot to its expert, and from a number to the tile that it stands for.
#pragma once
#include "launch.cuh"

namespace moe {

// The id as the caller gave it. One that does not fit 32 bits becomes -1, and does not wrap to another expert.
__device__ inline int id_of(const Slots& s, int slot) {
  const int* id = s.ids + (size_t(slot) << s.wide_ids);
  const int low = __ldcg(id), high = s.wide_ids ? __ldcg(id + 1) : 0;
  return high ? -1 : low;
}

// The index into the weights, or -1 to skip the slot.
__device__ inline int expert_of(const Slots& s, int id) {
  if (s.expert_map) id = unsigned(id) < unsigned(s.mapped_experts) ? __ldcg(s.expert_map + id) : -1;
  return unsigned(id) < unsigned(s.experts) ? id : -1;
}

struct Tile {
  int expert, strip, first_place;
  int count;      // of tokens; 0 when there is no more work
  bool is_alone;  // no other tile reads these weights
};

__device__ inline Run run_of(const Sorted& sorted, int ticket, int strips) {
  if (ticket / strips >= sorted.max_tiles) return {};
  const int4 run = __ldcg(reinterpret_cast<const int4*>(sorted.runs) + ticket / strips);
  return {run.x, run.y, run.z, run.w};
}

// An expert's tickets take its tiles in turn, strip by strip, so those that share weights run together and meet them
// in L2. Its places are dealt evenly among the tiles, in multiples of `grain`.
__device__ inline Tile tile_of(Run run, int ticket, int strips, int capacity, int grain) {
  const int local = ticket - run.first_tile * strips;
  if (run.count <= capacity) return {run.expert, local, run.first_place, run.count, true};
  const int tiles = ceil_div(run.count, capacity), grains = ceil_div(run.count, grain), index = local % tiles;
  const int each = grains / tiles, extra = grains % tiles;
  const int first = (index * each + min(index, extra)) * grain;
  const int count = min((each + (index < extra)) * grain, run.count - first);
  return {run.expert, local / tiles, run.first_place + first, count, false};
}

}  // namespace moe
