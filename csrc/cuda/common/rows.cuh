// From a slot to its expert, from a tile to its run, and from a batch to its count.
#pragma once
#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace moe {

// The id as the caller gave it. One that does not fit 32 bits becomes -1, and does not wrap to another expert.
__device__ inline int id_of(const TopK& s, int slot) {
  const int* id = s.ids + (size_t(slot) << s.wide_ids);
  const int low = __ldcg(id), high = s.wide_ids ? __ldcg(id + 1) : 0;
  return high ? -1 : low;
}

// The index into the weights, or -1 to skip the slot.
__device__ inline int expert_of(const TopK& s, int id) {
  if (s.expert_map) id = unsigned(id) < unsigned(s.mapped_experts) ? __ldcg(s.expert_map + id) : -1;
  return unsigned(id) < unsigned(s.experts) ? id : -1;
}

__device__ inline ExpertRows rows_of_tile(const TileTable& table, int tile) {
  return bits_as<ExpertRows>(__ldcg(reinterpret_cast<const int4*>(table.tiles) + tile));
}

__device__ inline int count_of(const MaskedRows& b, int expert) {
  if (!b.counts) return b.capacity;
  const long long count = b.wide_counts ? __ldcg(static_cast<const long long*>(b.counts) + expert)
                                        : __ldcg(static_cast<const int*>(b.counts) + expert);
  return int(min(max(count, 0LL), static_cast<long long>(b.capacity)));
}

}  // namespace moe
