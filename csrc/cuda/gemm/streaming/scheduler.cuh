// The streaming kernel's parameters, and how a block finds its tile. Its warps are short-lived, so the host works out
// all that it can.
#pragma once
#include "cuda/common/rows.cuh"
#include "cuda/common/shared_memory.cuh"
#include "cuda/gemm/warp_tile.cuh"

namespace moe::streaming {

struct Params {
  Gemm gemm;
  TopK topk;
  TileTable table;
  WarpTiles warp_tiles;
  int n_tiles;
  int max_blocks_n;
  int k_tiles;  // of one split
  int staged_k_tiles;

  int k_stride;          // inputs from a warp's K tile to its next
  int k_stride_bytes;    // the same, in a weight row
  int last_k;            // inputs from a warp's first K tile to its last
  unsigned round_rows;   // from a warp's N tile to its next
  unsigned round_bytes;  // from an N tile's last K tile to the next one's first

  unsigned expert_scales;  // both count the scales of 8 rows as one
  unsigned group_stride;
  unsigned last_input;
  unsigned output_pitch;

  // Shared memory has the warps' pipelines, the staged input, and two buffers for split-K.
  unsigned input_offset;
  unsigned split_k_offset;
  unsigned split_k_bytes;

  bool is_unsorted;
  bool has_row_terms;  // a scale or a bias for each row
  bool has_scales;
  bool has_zeros;
};

// A block's rows. The fields after the count are those of the row that the lane stands for.
struct MTile {
  int expert;
  int count;
  unsigned row;
  unsigned source;  // its row of the input
  uint32_t weight;  // the router's, as bits
  DType weight_dtype;
};

// One of the equal parts into which blocks divide an M tile's N tiles.
struct BlockRange {
  int m_tile;
  int index;
  int count;

  __device__ int first_n_tile(const Params& params, int blocks_ahead = 0) const {
    return fmaf(index + blocks_ahead, __fdividef(params.n_tiles, count), 0.5f);
  }
};

// Exact up to 2^20, in a fifth of the instructions.
__device__ inline int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

__device__ inline MTile listed_tile(const Params& params, int index) {
  const TileTable& table = params.table;
  const ExpertRows rows = index < table.max_tiles ? rows_of_tile(table, index) : ExpertRows{};
  if (rows.count == 0) return {};
  const int rows_before = (index - rows.first_tile) * table.block_m;
  const int count = min(rows.count - rows_before, table.block_m);
  const unsigned row = rows.first_row + rows_before + min(lane_id(), count - 1);
  const unsigned source = gathers(params.gemm) ? __ldcg(table.row_to_token + row) : row;
  const uint32_t weight = is_weighted(params.gemm) ? __float_as_uint(__ldcg(table.row_weights + row)) : 0;
  return {rows.expert, count, row, source, weight, DType::kFp32};
}

// With a lane for each pair, a warp groups them in less time than a launch takes. Every 8th pair of an expert leads a
// tile. Only then is it known how many tiles there are, to divide the grid among.
__device__ inline MTile unsorted_tile(const Params& params, BlockRange& range) {
  static_assert(kMaxUnsortedPairs == 32);
  const TopK& topk = params.topk;
  const unsigned lane = lane_id();
  const unsigned lower_lanes = (1u << lane) - 1;
  const int expert = lane < topk.tokens * topk.top_k ? expert_of(topk, id_of(topk, lane)) : -1;
  const unsigned same_expert = __match_any_sync(kAllLanes, expert);
  const bool leads = expert >= 0 && __popc(same_expert & lower_lanes) % kMmaTokens == 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);

  range.count = min(quotient(gridDim.x, max(__popc(leaders), 1)), params.max_blocks_n);
  range.m_tile = quotient(blockIdx.x, range.count);
  range.index = blockIdx.x - range.m_tile * range.count;
  const bool leads_own_tile = leads && __popc(leaders & lower_lanes) == range.m_tile;
  const int leader = __ffs(__ballot_sync(kAllLanes, leads_own_tile)) - 1;
  if (leader < 0) return {};

  unsigned members = __shfl_sync(kAllLanes, same_expert & ~lower_lanes, leader);
  const int count = min(__popc(members), kMmaTokens);
#pragma unroll 1
  for (int i = 1; i < count; ++i)
    if (i <= lane) members &= members - 1;
  const unsigned pair = __ffs(members) - 1;
  const unsigned source = gathers(params.gemm) ? quotient(pair, topk.top_k) : pair;
  const uint32_t weight = is_weighted(params.gemm) ? read_bits(topk.weights, pair) : 0;
  return {__shfl_sync(kAllLanes, expert, leader), count, pair, source, weight, topk.weights.dtype};
}

}  // namespace moe::streaming
