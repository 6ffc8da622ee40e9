// What takes the place of the sort and the combine when rows come grouped by expert, as [experts, capacity]. A row's
// place is its own number, so the second projection writes the result where it belongs.
#include <algorithm>

#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kThreads = 256, kMaxBlocks = 2048, kVectorsPerBlock = 8 * kThreads;

// A block serves an expert. Each warp adds up the experts' tiles for itself, which spares them any exchange.
__global__ void __launch_bounds__(kThreads) list_kernel(MaskedRows b, TileTable table) {
  pdl_wait();
  pdl_launch_dependents();
  const int expert = blockIdx.x, thread = threadIdx.x;
  const int count = count_of(b, expert), first_row = expert * b.capacity;
  int first_tile = 0, used_tiles = 0;
  for (int other = thread % 32; other < b.experts; other += 32) {
    const int tiles = ceil_div(count_of(b, other), table.block_m);
    first_tile += other < expert ? tiles : 0, used_tiles += tiles;
  }
  for (int distance = 1; distance < 32; distance *= 2) {
    first_tile += __shfl_xor_sync(kAllLanes, first_tile, distance);
    used_tiles += __shfl_xor_sync(kAllLanes, used_tiles, distance);
  }

  for (int tile = thread; tile * table.block_m < count; tile += kThreads)
    table.tiles[first_tile + tile] = {expert, first_tile, first_row, count};
  for (int tile = used_tiles + expert * kThreads + thread; tile < table.max_tiles; tile += b.experts * kThreads)
    table.tiles[tile] = {};
  if (expert == 0 && thread < 2) table.work_counters[thread] = 0;
  if (thread == 0) table.finished_tiles[expert] = 0;
  for (int place = first_row + thread; place < first_row + count; place += kThreads)
    table.row_to_token[place] = place, table.row_weights[place] = 1.f;
}

// No other kernel touches these rows, so they are written while the second projection's last tiles run.
__global__ void __launch_bounds__(kThreads) clear_kernel(MaskedRows b, size_t vectors, uint4* out) {
  pdl_launch_dependents();
  const int expert = blockIdx.y, thread = blockIdx.x * kThreads + threadIdx.x;
  out += vectors * expert * b.capacity;
  for (size_t i = count_of(b, expert) * vectors + thread; i < b.capacity * vectors; i += gridDim.x * kThreads)
    __stcs(out + i, uint4{});
  if (expert == 0 && thread == 0) pdl_wait();
}

}  // namespace

void list_batches(MaskedRows batches, TileTable table, Stream stream) {
  launch(list_kernel, batches.experts, kThreads, 0, stream, batches, table);
}

void clear_padding(MaskedRows batches, int columns, char* out, Stream stream) {
  const size_t vectors = columns / 8;
  const int blocks = 1 + std::min<size_t>(batches.capacity * vectors / kVectorsPerBlock, kMaxBlocks / batches.experts);
  launch(clear_kernel, dim3(blocks, batches.experts), kThreads, 0, stream, batches, vectors,
         reinterpret_cast<uint4*>(out));
}

}  // namespace moe
