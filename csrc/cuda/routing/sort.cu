// A counting sort of the pairs by expert, which also writes the tile table.
//
// Each block places its own share of the pairs, and first needs every expert's count before that share and in all. With
// few pairs every block counts them all, which takes one launch and no exchange. With many, a launch of its own counts
// each share.
//
// The order within an expert varies from run to run. That changes no result, because a row's sums do not depend on its
// position in a tile.
#include <algorithm>

#include "cuda/common/numbers.cuh"
#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kMinThreads = 128;
constexpr int kMaxThreads = 1024;
constexpr int kLoadsInFlight = 8;
constexpr int kMinShare = 256;  // its scattered stores take a block about as long as the counting

extern __shared__ int counts[];
static_assert(2 * kMaxExperts * sizeof(int) < 48 << 10, "the counters fit the shared memory that needs no opt-in");

__device__ int2 warp_inclusive_scan(int2 sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance);
    const int y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (threadIdx.x % 32 >= distance) sum = {sum.x + x, sum.y + y};
  }
  return sum;
}

__device__ int2 block_exclusive_scan(int2 value) {
  __shared__ int2 warp_sums[32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int2 sum = warp_inclusive_scan(value);
  if (lane == 31) warp_sums[warp] = sum;
  __syncthreads();
  const int2 earlier = warp_inclusive_scan(lane < warp ? warp_sums[lane] : int2{});
  return {__shfl_sync(kAllLanes, earlier.x, 31) + sum.x - value.x,
          __shfl_sync(kAllLanes, earlier.y, 31) + sum.y - value.y};
}

// Pairs before `middle` go into counts[expert], and the others into counts[experts + expert].
__device__ void count_pairs(const TopK& topk, int begin, int middle, int end) {
  for (int start = begin + threadIdx.x; start < end; start += kLoadsInFlight * blockDim.x) {
    int ids[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int pair = start + i * blockDim.x;
      ids[i] = pair < end ? id_of(topk, pair) : -1;
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) ids[i] = expert_of(topk, ids[i]);
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int pair = start + i * blockDim.x;
      if (ids[i] >= 0) atomicAdd(counts + ids[i] + (pair < middle ? 0 : topk.experts), 1);
    }
  }
}

__device__ void start_counting(int num_counters) {
  for (int i = threadIdx.x; i < num_counters; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
}

__global__ void __launch_bounds__(kMaxThreads) count_kernel(TopK topk, int* block_counts, int share) {
  start_counting(topk.experts);
  const int first = blockIdx.x * share;
  const int end = min(first + share, topk.tokens * topk.top_k);
  count_pairs(topk, first, end, end);
  __syncthreads();
  for (int i = threadIdx.x; i < topk.experts; i += blockDim.x) block_counts[blockIdx.x * topk.experts + i] = counts[i];
}

// Turns counts[expert] into the row of the block's first pair of that expert. The first block also writes the table.
__device__ void scan_experts(int num_experts, const TileTable& table) {
  __shared__ int used_tiles;
  const int experts_per_thread = ceil_div(num_experts, blockDim.x);
  const int begin = threadIdx.x * experts_per_thread;
  const int end = min(begin + experts_per_thread, num_experts);
  auto rows_of = [&](int expert) { return counts[expert] + counts[num_experts + expert]; };
  auto tiles_for = [&](int rows) { return (rows + table.block_m - 1) >> (__ffs(table.block_m) - 1); };

  int2 own{};  // rows and tiles
  for (int expert = begin; expert < end; ++expert) {
    own.x += rows_of(expert);
    own.y += tiles_for(rows_of(expert));
  }
  int2 next = block_exclusive_scan(own);
  for (int expert = begin; expert < end; ++expert) {
    const ExpertRows rows{.expert = expert, .first_tile = next.y, .first_row = next.x, .count = rows_of(expert)};
    counts[expert] += next.x;
    next.x += rows.count;
    next.y += tiles_for(rows.count);
    if (blockIdx.x == 0)
      for (int tile = rows.first_tile; tile < next.y; ++tile) table.tiles[tile] = rows;
  }
  if (threadIdx.x == blockDim.x - 1) used_tiles = next.y;
  __syncthreads();
  if (blockIdx.x > 0) return;
  for (int tile = used_tiles + threadIdx.x; tile < table.max_tiles; tile += blockDim.x) table.tiles[tile] = {};
  if (threadIdx.x < kNumWorkCounters) table.work_counters[threadIdx.x] = 0;
  for (int expert = begin; expert < end; ++expert) table.finished_tiles[expert] = 0;
}

__global__ void __launch_bounds__(kMaxThreads)
    sort_kernel(TopK topk, TileTable table, const int* block_counts, int share) {
  const int num_pairs = topk.tokens * topk.top_k;
  const int first = blockIdx.x * share;
  const int end = min(first + share, num_pairs);
  start_counting(2 * topk.experts);

  // A thread's first pair loads while the block counts.
  int pair = first + threadIdx.x;
  int id = pair < end ? id_of(topk, pair) : -1;
  uint32_t weight = pair < end ? read_bits(topk.weights, pair) : 0;
  if (block_counts) {
#pragma unroll 4
    for (int i = threadIdx.x; i < gridDim.x * topk.experts; i += blockDim.x) {
      const bool is_earlier_block = i < blockIdx.x * topk.experts;
      atomicAdd(counts + i % topk.experts + (is_earlier_block ? 0 : topk.experts), __ldcg(block_counts + i));
    }
  } else {
    count_pairs(topk, 0, first, num_pairs);
  }
  __syncthreads();
  scan_experts(topk.experts, table);

  while (pair < end) {
    const int expert = expert_of(topk, id);
    const int row = expert < 0 ? -1 : atomicAdd(counts + expert, 1);
    table.pair_to_row[pair] = row;
    if (row >= 0) {
      table.row_to_pair[row] = pair;
      table.row_to_token[row] = pair / topk.top_k;
      table.row_weights[row] = widen(weight, topk.weights.dtype);
    }
    pair += blockDim.x;
    if (pair < end) {
      id = id_of(topk, pair);
      weight = read_bits(topk.weights, pair);
    }
  }
}

}  // namespace

void sort_pairs(const TopK& topk, const TileTable& table, int* block_counts, Stream stream) {
  const int num_pairs = topk.tokens * topk.top_k;
  const int shared_bytes = 2 * topk.experts * sizeof(int);
  const int threads = std::clamp(ceil_div(num_pairs, 4 * 32) * 32, kMinThreads, kMaxThreads);
  const int blocks = std::min(ceil_div(num_pairs, std::min(threads, kMinShare)), kMaxSortBlocks);
  const int share = ceil_div(num_pairs, blocks);
  if (num_pairs <= kLoadsInFlight * kMaxThreads) block_counts = nullptr;
  if (block_counts) launch(count_kernel, blocks, threads, shared_bytes, stream, topk, block_counts, share);
  launch(sort_kernel, blocks, threads, shared_bytes, stream, topk, table, block_counts, share);
}

int compiled_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, sort_kernel));
  return attributes.ptxVersion;
}

}  // namespace moe
