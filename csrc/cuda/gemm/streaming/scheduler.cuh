// How the grouped kernel divides a projection. Its warps are short-lived, so the host works out all that it can.
//
// A block takes a tile of tokens and a share of their expert's strips, in steps of 128 bytes of each row. Its warps
// along y take different strips, for some rounds. Those along z take the steps in turn, because memory is faster when
// long pieces of a row are read at once. Shares may follow the routing, but a strip's splits, and so its bits, do not.
#pragma once
#include "cuda/common/rows.cuh"
#include "cuda/common/shared_memory.cuh"
#include "cuda/gemm/warp_tile.cuh"

namespace moe::streaming {

constexpr int kStepBytes = kTileBytes, kColumnTokens = kMmaTokens;

struct Job {
  Gemm gemm;
  TopK slots;
  TileTable table;
  Strips layout;
  int strips, most_shares, steps, staged_steps;
  int step_inputs, step_bytes, last_step;  // from a warp's step to its next, and in inputs from its first to its last
  unsigned round_rows, round_bytes;        // from a strip to the warp's next, and from its last step to the next one
  unsigned expert_scales, group_apart;     // counted in the scales of half strips
  unsigned last_input, output_pitch;
  unsigned tokens_at, sums_at, sums_bytes;  // in shared memory, which starts with the warps' rings
  bool is_unsorted, has_terms, has_scales, has_zeros;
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

// One of the equal parts into which blocks divide a tile's strips.
struct Share {
  int tile, index, count;

  __device__ int first_strip(const Job& job, int ahead = 0) const {
    return fmaf(index + ahead, __fdividef(job.strips, count), 0.5f);
  }
};

// Exact up to 2^20, in a fifth of the instructions.
__device__ inline int quotient(int a, int b) { return __fdividef(a + 0.5f, b); }

__device__ inline Tile sorted_tile(const Job& job, int index) {
  const TileTable& table = job.table;
  const ExpertRows run = index < table.max_tiles ? rows_of_tile(table, index) : ExpertRows{};
  if (run.count == 0) return {};
  const int before = (index - run.first_tile) * table.block_m, count = min(run.count - before, table.block_m);
  const unsigned place = run.first_row + before + min(lane_id(), count - 1);
  const unsigned source = gathers(job.gemm) ? __ldcg(table.row_to_token + place) : place;
  const uint32_t weight = is_weighted(job.gemm) ? __float_as_uint(__ldcg(table.row_weights + place)) : 0;
  return {run.expert, count, place, source, weight, DType::kFp32};
}

// With a lane for each slot, a warp groups them in less time than a launch takes. Every 8th of an expert leads a tile.
// Only then is it known how many tiles there are, to divide the grid among.
__device__ inline Tile unsorted_tile(const Job& job, Share& share) {
  const TopK& s = job.slots;
  const unsigned lane = lane_id(), below = (1u << lane) - 1;
  const int expert = lane < s.tokens * s.top_k ? expert_of(s, id_of(s, lane)) : -1;
  const unsigned same = __match_any_sync(kAllLanes, expert);
  const bool leads = expert >= 0 && __popc(same & below) % kColumnTokens == 0;
  const unsigned leaders = __ballot_sync(kAllLanes, leads);
  share.count = min(quotient(gridDim.x, max(__popc(leaders), 1)), job.most_shares);
  share.tile = quotient(blockIdx.x, share.count), share.index = blockIdx.x - share.tile * share.count;
  const int leader = __ffs(__ballot_sync(kAllLanes, leads && __popc(leaders & below) == share.tile)) - 1;
  if (leader < 0) return {};
  unsigned members = __shfl_sync(kAllLanes, same & ~below, leader);
  const int count = min(__popc(members), kColumnTokens);
#pragma unroll 1
  for (int i = 1; i < count; ++i)
    if (i <= lane) members &= members - 1;
  const unsigned slot = __ffs(members) - 1, source = gathers(job.gemm) ? quotient(slot, s.top_k) : slot;
  const uint32_t weight = is_weighted(job.gemm) ? read_bits(s.weights, slot) : 0;
  return {__shfl_sync(kAllLanes, expert, leader), count, slot, source, weight, s.weights.dtype};
}

}  // namespace moe::streaming
