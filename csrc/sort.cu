// A counting sort of the slots by expert, in one launch. Every block counts all the slots, which spares the blocks
// any exchange, and then places its own share. The order within an expert varies from run to run. That changes no
// result, because a token's sums do not depend on its column in a tile.
#include <algorithm>

#include "numbers.cuh"
#include "routing.cuh"

namespace moe {
namespace {

constexpr int kMaxThreads = 1024, kMaxBlocks = 64, kBatch = 8;

// The sum of `value` over all the threads before this one.
__device__ int2 sum_before(int2 value) {
  __shared__ int2 of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int2 sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int x = __shfl_up_sync(kAllLanes, sum.x, distance), y = __shfl_up_sync(kAllLanes, sum.y, distance);
    if (lane >= distance) sum.x += x, sum.y += y;
  }
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  for (int i = 0; i < warp; ++i) sum.x += of_warp[i].x, sum.y += of_warp[i].y;
  return {sum.x - value.x, sum.y - value.y};
}

__global__ void __launch_bounds__(kMaxThreads) sort_kernel(Slots s, Sorted sorted, int share) {
  extern __shared__ int counts[];  // by expert: its slots before this block's share, then its other slots
  __shared__ int used_tiles;
  const int slots = s.tokens * s.top_k, first = blockIdx.x * share, threads = blockDim.x;
  for (int i = threadIdx.x; i < 2 * s.experts; i += threads) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  int slot = first + threadIdx.x;
  const int end = min(first + share, slots);
  int id = slot < end ? id_of(s, slot) : -1;
  float weight = slot < end ? read(s.weights, slot) : 0.f;
  for (int start = threadIdx.x; start < slots; start += kBatch * threads) {
    int ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = id_of(s, min(start + i * threads, slots - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ids[i] = expert_of(s, ids[i]);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int counted = start + i * threads;
      if (counted < slots && ids[i] >= 0) atomicAdd(counts + ids[i] + (counted < first ? 0 : s.experts), 1);
    }
  }
  __syncthreads();

  const int each = ceil_div(s.experts, threads), low = threadIdx.x * each, high = min(low + each, s.experts);
  int2 own{};  // places and tiles
  for (int expert = low; expert < high; ++expert) {
    const int count = counts[expert] + counts[s.experts + expert];
    own.x += count, own.y += ceil_div(count, sorted.capacity);
  }
  int2 next = sum_before(own);
  for (int expert = low; expert < high; ++expert) {
    const Run run{expert, next.y, next.x, counts[expert] + counts[s.experts + expert]};
    counts[expert] += next.x;
    next.x += run.count, next.y += ceil_div(run.count, sorted.capacity);
    if (blockIdx.x == 0)
      for (int tile = run.first_tile; tile < next.y; ++tile) sorted.runs[tile] = run;
  }
  if (threadIdx.x == threads - 1) used_tiles = next.y;
  __syncthreads();
  if (blockIdx.x == 0) {
    for (int tile = used_tiles + threadIdx.x; tile < sorted.max_tiles; tile += threads) sorted.runs[tile] = {};
    if (threadIdx.x < 2) sorted.tickets[threadIdx.x] = 0;
  }

  while (slot < end) {
    const int expert = expert_of(s, id), place = expert < 0 ? -1 : atomicAdd(counts + expert, 1);
    sorted.places[slot] = place;
    if (place >= 0) sorted.slots[place] = slot, sorted.tokens[place] = slot / s.top_k, sorted.weights[place] = weight;
    if ((slot += threads) < end) id = id_of(s, slot), weight = read(s.weights, slot);
  }
}

}  // namespace

void sort(Slots slots, Sorted sorted, Queue queue) {
  const int count = slots.tokens * slots.top_k;
  const int threads = std::min(ceil_div(std::max(count, slots.experts), 32) * 32, kMaxThreads);
  const int blocks = std::min(ceil_div(count, threads), kMaxBlocks);
  launch(sort_kernel, blocks, threads, 2 * slots.experts * sizeof(int), queue, slots, sorted, ceil_div(count, blocks));
}

int compiled_architecture() {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, sort_kernel));
  return attributes.ptxVersion;
}

}  // namespace moe
