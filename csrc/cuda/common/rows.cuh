// From a pair to its expert, from an M tile to its expert's rows, and from a masked expert to its count.
#pragma once
#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace moe {

// The id as the caller gave it. One that does not fit 32 bits becomes -1, and does not wrap to another expert.
__device__ inline int id_of(const TopK& topk, int pair) {
  const int* id = topk.ids + (size_t(pair) << topk.ids_are_int64);
  const int low = __ldcg(id);
  const int high = topk.ids_are_int64 ? __ldcg(id + 1) : 0;
  return high ? -1 : low;
}

// The index into the weights, or -1 to skip the pair.
__device__ inline int expert_of(const TopK& topk, int id) {
  if (topk.map_size >= 0) id = unsigned(id) < unsigned(topk.map_size) ? __ldcg(topk.expert_map + id) : -1;
  return unsigned(id) < unsigned(topk.experts) ? id : -1;
}

__device__ inline ExpertRows rows_of_tile(const TileTable& table, int tile) {
  static_assert(sizeof(ExpertRows) == sizeof(int4), "an entry is read with one load");
  if (!table.tiles) return {.count = table.dense_rows};
  return bits_as<ExpertRows>(__ldcg(reinterpret_cast<const int4*>(table.tiles) + tile));
}

__device__ inline int count_of(const MaskedRows& rows, int expert) {
  if (!rows.counts) return rows.capacity;
  const long long count = rows.counts_are_int64 ? __ldcg(static_cast<const long long*>(rows.counts) + expert)
                                                : __ldcg(static_cast<const int*>(rows.counts) + expert);
  return int(min(max(count, 0LL), static_cast<long long>(rows.capacity)));
}

}  // namespace moe
