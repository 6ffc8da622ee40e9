// The tile table for rows that come grouped by expert, which need neither a sort nor a combine, and the zeros in the
// rows that no expert uses.
//
// A block serves an expert. Each of its warps adds up all the experts' tiles for itself, which spares any exchange.
#include <algorithm>

#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kThreads = 256;
constexpr int kMaxClearBlocks = 2048;
constexpr int kVectorsPerClearBlock = 8 * kThreads;

// `rows.first_tile` and `used_tiles` arrive as each lane's part.
__device__ void write_tiles(const TileTable& table, ExpertRows rows, int used_tiles, int num_experts) {
  rows.first_tile = warp_sum(rows.first_tile);
  used_tiles = warp_sum(used_tiles);
  for (int tile = threadIdx.x; tile < ceil_div(rows.count, table.block_m); tile += kThreads)
    table.tiles[rows.first_tile + tile] = rows;
  const int first_unused = used_tiles + rows.expert * kThreads + threadIdx.x;
  for (int tile = first_unused; tile < table.max_tiles; tile += num_experts * kThreads) table.tiles[tile] = {};
  if (rows.expert == 0 && threadIdx.x < kNumWorkCounters) table.work_counters[threadIdx.x] = 0;
  if (threadIdx.x == 0) table.finished_tiles[rows.expert] = 0;
}

// The blocks along x write zeros to out[begin : end].
__device__ void clear(uint4* out, size_t begin, size_t end) {
  for (size_t i = begin + blockIdx.x * kThreads + threadIdx.x; i < end; i += gridDim.x * kThreads)
    __stcs(out + i, uint4{});
}

__global__ void __launch_bounds__(kThreads) list_masked_kernel(MaskedRows masked, TileTable table) {
  pdl_wait();
  pdl_launch_dependents();
  const int expert = blockIdx.x;
  ExpertRows rows{.expert = expert, .first_row = expert * masked.capacity, .count = count_of(masked, expert)};
  int used_tiles = 0;
  for (int other = threadIdx.x % 32; other < masked.experts; other += 32) {
    const int tiles = ceil_div(count_of(masked, other), table.block_m);
    if (other < expert) rows.first_tile += tiles;
    used_tiles += tiles;
  }
  write_tiles(table, rows, used_tiles, masked.experts);
}

// Offsets count as their running maximum, clamped to the rows. Whatever they hold, the experts' rows are then disjoint,
// and their tiles fit the table. Blocks past the last expert only help with the rows.
__global__ void __launch_bounds__(kThreads)
    list_sorted_kernel(SortedRows sorted, TileTable table, size_t row_vectors, uint4* out) {
  pdl_wait();
  pdl_launch_dependents();
  const int expert = blockIdx.x;
  const int lane = threadIdx.x % 32;
  auto offset = [&](int i) { return min(max(__ldcg(sorted.offsets + min(i, sorted.experts)), 0), sorted.num_rows); };
  const int first_used_row = offset(0);
  int last_end = first_used_row;
  int used_tiles = 0;
  ExpertRows rows{.expert = expert};
  for (int first = 0; first < sorted.experts; first += 32) {
    const int other = first + lane;
    int end = max(offset(other + 1), last_end);
    for (int distance = 1; distance < 32; distance *= 2) end = max(end, __shfl_up_sync(kAllLanes, end, distance));
    const int previous_end = __shfl_up_sync(kAllLanes, end, 1);
    const int begin = lane ? previous_end : last_end;
    const int tiles = ceil_div(end - begin, table.block_m);
    if (other < expert) rows.first_tile += tiles;
    used_tiles += tiles;
    if (expert / 32 == first / 32) {
      rows.first_row = __shfl_sync(kAllLanes, begin, expert % 32);
      rows.count = __shfl_sync(kAllLanes, end - begin, expert % 32);
    }
    last_end = __shfl_sync(kAllLanes, end, 31);
  }
  if (expert < sorted.experts) write_tiles(table, rows, used_tiles, sorted.experts);

  if (sorted.order)
    for (int row = blockIdx.x * kThreads + threadIdx.x; row < sorted.num_rows; row += gridDim.x * kThreads)
      table.row_to_token[row] = min(max(__ldcg(sorted.order + row), 0), sorted.num_rows - 1) / sorted.top_k;
  clear(out, 0, first_used_row * row_vectors);
  clear(out, last_end * row_vectors, sorted.num_rows * row_vectors);
}

// No other kernel touches these rows, so they are written while the last GEMM's last tiles run.
__global__ void __launch_bounds__(kThreads) clear_padding_kernel(MaskedRows masked, size_t row_vectors, uint4* out) {
  pdl_launch_dependents();
  const int expert = blockIdx.y;
  clear(out + row_vectors * expert * masked.capacity, count_of(masked, expert) * row_vectors,
        masked.capacity * row_vectors);
  if (expert == 0 && blockIdx.x == 0 && threadIdx.x == 0) pdl_wait();
}

int blocks_to_clear(size_t vectors, int max_blocks) {
  return 1 + std::min<size_t>(vectors / kVectorsPerClearBlock, max_blocks);
}

}  // namespace

void list_masked_tiles(const MaskedRows& rows, const TileTable& table, Stream stream) {
  launch(list_masked_kernel, rows.experts, kThreads, 0, stream, rows, table);
}

void list_sorted_tiles(const SortedRows& rows, const TileTable& table, int columns, char* out, Stream stream) {
  const size_t row_vectors = columns / 8;
  // Usually there is nothing to clear, so no more blocks than start at once.
  const int blocks = std::max(rows.experts, blocks_to_clear(rows.num_rows * row_vectors, kMaxClearBlocks / 8));
  launch(list_sorted_kernel, blocks, kThreads, 0, stream, rows, table, row_vectors, reinterpret_cast<uint4*>(out));
}

void clear_padding(const MaskedRows& rows, int columns, char* out, Stream stream) {
  const size_t row_vectors = columns / 8;
  const dim3 grid(blocks_to_clear(rows.capacity * row_vectors, kMaxClearBlocks / rows.experts), rows.experts);
  launch(clear_padding_kernel, grid, kThreads, 0, stream, rows, row_vectors, reinterpret_cast<uint4*>(out));
}

}  // namespace moe
