// A counting sort of the slots by expert. Each block places its own share of them, and first needs every expert's count
// before that share and in all. With few slots every block counts them all, which takes one launch and no exchange.
// With many, a launch of its own counts each share.
//
// The order within an expert varies from run to run. That changes no result, because a token's sums do not depend on
// its column in a tile.
#include <algorithm>

#include "cuda/common/numbers.cuh"
#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kMaxThreads = 1024, kBatch = 8;
constexpr int kLeastShare = 256;  // its scattered stores take a block about as long as the counting

__device__ int2 sum_up_to_lane(int2 sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance), y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (threadIdx.x % 32 >= distance) sum.x += x, sum.y += y;
  }
  return sum;
}

// The sum of `value` over all the threads before this one.
__device__ int2 sum_before(int2 value) {
  __shared__ int2 of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int2 sum = sum_up_to_lane(value);
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  const int2 earlier = sum_up_to_lane(lane < warp ? of_warp[lane] : int2{});
  return {__shfl_sync(kAllLanes, earlier.x, 31) + sum.x - value.x,
          __shfl_sync(kAllLanes, earlier.y, 31) + sum.y - value.y};
}

// Slots before `middle` go into counts[expert], and the others into counts[experts + expert].
__device__ void count_slots(const TopK& s, int begin, int middle, int end, int* counts) {
  for (int start = begin + threadIdx.x; start < end; start += kBatch * blockDim.x) {
    int ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = start + i * blockDim.x < end ? id_of(s, start + i * blockDim.x) : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = expert_of(s, ids[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      if (ids[i] >= 0) atomicAdd(counts + ids[i] + (start + i * blockDim.x < middle ? 0 : s.experts), 1);
  }
}

extern __shared__ int counts[];

__device__ void start_counting(int counters) {
  for (int i = threadIdx.x; i < counters; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  pdl_wait();
  pdl_launch_dependents();
}

__global__ void __launch_bounds__(kMaxThreads) count_kernel(TopK s, int* shares, int share) {
  start_counting(s.experts);
  const int first = blockIdx.x * share, end = min(first + share, s.tokens * s.top_k);
  count_slots(s, first, end, end, counts);
  __syncthreads();
  for (int i = threadIdx.x; i < s.experts; i += blockDim.x) shares[blockIdx.x * s.experts + i] = counts[i];
}

__global__ void __launch_bounds__(kMaxThreads) sort_kernel(TopK s, TileTable table, const int* shares, int share) {
  __shared__ int used_tiles;
  const int slots = s.tokens * s.top_k, first = blockIdx.x * share, threads = blockDim.x;
  start_counting(2 * s.experts);

  int slot = first + threadIdx.x;
  const int end = min(first + share, slots);
  int id = slot < end ? id_of(s, slot) : -1;
  uint32_t weight = slot < end ? read_bits(s.weights, slot) : 0;
  if (!shares) count_slots(s, 0, first, slots, counts);
#pragma unroll 4
  for (int i = threadIdx.x; shares && i < gridDim.x * s.experts; i += threads)
    atomicAdd(counts + i % s.experts + (i < blockIdx.x * s.experts ? 0 : s.experts), __ldcg(shares + i));
  __syncthreads();

  const int each = ceil_div(s.experts, threads), low = threadIdx.x * each, high = min(low + each, s.experts);
  auto tiles_of = [&](int count) { return count + table.block_m - 1 >> __ffs(table.block_m) - 1; };
  int2 own{};  // places and tiles
  for (int expert = low; expert < high; ++expert) {
    const int count = counts[expert] + counts[s.experts + expert];
    own.x += count, own.y += tiles_of(count);
  }
  int2 next = sum_before(own);
  for (int expert = low; expert < high; ++expert) {
    const ExpertRows run{expert, next.y, next.x, counts[expert] + counts[s.experts + expert]};
    counts[expert] += next.x;
    next.x += run.count, next.y += tiles_of(run.count);
    if (blockIdx.x == 0)
      for (int tile = run.first_tile; tile < next.y; ++tile) table.tiles[tile] = run;
  }
  if (threadIdx.x == threads - 1) used_tiles = next.y;
  __syncthreads();
  if (blockIdx.x == 0) {
    for (int tile = used_tiles + threadIdx.x; tile < table.max_tiles; tile += threads) table.tiles[tile] = {};
    if (threadIdx.x < 2) table.work_counters[threadIdx.x] = 0;
    for (int expert = low; expert < high; ++expert) table.finished_tiles[expert] = 0;
  }

  while (slot < end) {
    const int expert = expert_of(s, id), place = expert < 0 ? -1 : atomicAdd(counts + expert, 1);
    table.pair_to_row[slot] = place;
    if (place >= 0)
      table.row_to_pair[place] = slot, table.row_to_token[place] = slot / s.top_k,
      table.row_weights[place] = widen(weight, s.weights.dtype);
    if ((slot += threads) < end) id = id_of(s, slot), weight = read_bits(s.weights, slot);
  }
}

}  // namespace

void sort(TopK slots, TileTable table, int* shares, Stream stream) {
  const int count = slots.tokens * slots.top_k, bytes = 2 * slots.experts * sizeof(int);
  const int threads = std::clamp(ceil_div(count, 4 * 32) * 32, 128, kMaxThreads);
  const int blocks = std::min(ceil_div(count, std::min(threads, kLeastShare)), kMostShares),
            share = ceil_div(count, blocks);
  if (count <= kBatch * kMaxThreads) shares = nullptr;
  if (shares) launch(count_kernel, blocks, threads, bytes, stream, slots, shares, share);
  launch(sort_kernel, blocks, threads, bytes, stream, slots, table, shares, share);
}

int compiled_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, sort_kernel));
  return attributes.ptxVersion;
}

}  // namespace moe
