// Takes the sort's place when rows come grouped by expert, as [experts, capacity]. A row's place is its own number, so
// the second projection writes the result where it belongs, and nothing is left to combine.
//
// A row of blocks serves an expert. Each warp adds up the experts' tiles for itself, which spares them any exchange.
#include <algorithm>

#include "launch.cuh"
#include "numbers.cuh"

namespace moe {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 2048, kVectorsPerBlock = 8 * kThreads;

__device__ int count_of(const Batches& b, int expert) {
  const long long count = b.wide_counts ? __ldcg(static_cast<const long long*>(b.counts) + expert)
                                        : __ldcg(static_cast<const int*>(b.counts) + expert);
  return int(min(max(count, 0LL), static_cast<long long>(b.capacity)));
}

__global__ void __launch_bounds__(kThreads) list_kernel(Batches b, Sorted sorted) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int expert = blockIdx.y, thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  const int count = count_of(b, expert), first_place = expert * b.capacity;
  int first_tile = 0, used_tiles = 0;
  for (int other = threadIdx.x % 32; other < b.experts; other += 32) {
    const int tiles = ceil_div(count_of(b, other), sorted.capacity);
    first_tile += other < expert ? tiles : 0, used_tiles += tiles;
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    first_tile += __shfl_xor_sync(kAllLanes, first_tile, distance);
    used_tiles += __shfl_xor_sync(kAllLanes, used_tiles, distance);
  }

  for (int tile = thread; tile * sorted.capacity < count; tile += threads)
    sorted.runs[first_tile + tile] = {expert, first_tile, first_place, count};
  for (int tile = used_tiles + expert * threads + thread; tile < sorted.max_tiles; tile += b.experts * threads)
    sorted.runs[tile] = {};
  if (expert == 0 && thread < 2) sorted.tickets[thread] = 0;
  if (thread == 0) sorted.finished[expert] = 0;
  for (int place = first_place + thread; place < first_place + count; place += threads)
    sorted.tokens[place] = place, sorted.weights[place] = 1.f;

  if (!b.cleared) return;
  const size_t vectors = b.columns / 8, end = (first_place + b.capacity) * vectors;
  for (size_t i = (first_place + count) * vectors + thread; i < end; i += threads)
    __stcs(reinterpret_cast<uint4*>(b.cleared) + i, uint4{});
}

}  // namespace

void list_batches(Batches batches, Sorted sorted, Queue queue) {
  const int64_t vectors = batches.cleared ? int64_t(batches.capacity) * batches.columns / 8 : 0;
  const int blocks = 1 + std::min<int64_t>(vectors / kVectorsPerBlock, kMaxBlocks / batches.experts);
  launch(list_kernel, dim3(blocks, batches.experts), kThreads, 0, queue, batches, sorted);
}

}  // namespace moe
