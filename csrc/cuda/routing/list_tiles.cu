// What takes the place of the sort and the combine when rows come grouped by expert, as [experts, capacity]. A row's
// place is its own number, so the second projection writes the result where it belongs.
#include <algorithm>

#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 2048, kVectorsPerBlock = 8 * kThreads;

// A block serves an expert. Each warp adds up the experts' tiles for itself, which spares them any exchange.
__global__ void __launch_bounds__(kThreads) list_kernel(Batches b, Sorted sorted) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int expert = blockIdx.x, thread = threadIdx.x;
  const int count = count_of(b, expert), first_place = expert * b.capacity;
  int first_tile = 0, used_tiles = 0;
  for (int other = thread % 32; other < b.experts; other += 32) {
    const int tiles = ceil_div(count_of(b, other), sorted.capacity);
    first_tile += other < expert ? tiles : 0, used_tiles += tiles;
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    first_tile += __shfl_xor_sync(kAllLanes, first_tile, distance);
    used_tiles += __shfl_xor_sync(kAllLanes, used_tiles, distance);
  }

  for (int tile = thread; tile * sorted.capacity < count; tile += kThreads)
    sorted.runs[first_tile + tile] = {expert, first_tile, first_place, count};
  for (int tile = used_tiles + expert * kThreads + thread; tile < sorted.max_tiles; tile += b.experts * kThreads)
    sorted.runs[tile] = {};
  if (expert == 0 && thread < 2) sorted.tickets[thread] = 0;
  if (thread == 0) sorted.finished[expert] = 0;
  for (int place = first_place + thread; place < first_place + count; place += kThreads)
    sorted.tokens[place] = place, sorted.weights[place] = 1.f;
}

// No other kernel touches these rows, so they are written while the second projection's last tiles run.
__global__ void __launch_bounds__(kThreads) clear_kernel(Batches b, size_t vectors, uint4* out) {
  let_next_kernel_start();
  const int expert = blockIdx.y, thread = blockIdx.x * kThreads + threadIdx.x;
  out += vectors * expert * b.capacity;
  for (size_t i = count_of(b, expert) * vectors + thread; i < b.capacity * vectors; i += gridDim.x * kThreads)
    __stcs(out + i, uint4{});
  if (expert == 0 && thread == 0) wait_for_previous_kernel();
}

}  // namespace

void list_batches(Batches batches, Sorted sorted, Queue queue) {
  launch(list_kernel, batches.experts, kThreads, 0, queue, batches, sorted);
}

void clear_padding(Batches batches, int columns, char* out, Queue queue) {
  const size_t vectors = columns / 8;
  const int blocks = 1 + std::min<size_t>(batches.capacity * vectors / kVectorsPerBlock, kMaxBlocks / batches.experts);
  launch(clear_kernel, dim3(blocks, batches.experts), kThreads, 0, queue, batches, vectors,
         reinterpret_cast<uint4*>(out));
}

}  // namespace moe
