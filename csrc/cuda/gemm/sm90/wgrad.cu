// A weight's gradient, as a persistent kernel. One block sums all of an expert's places for a tile, so the order is
// fixed and an idle expert gets zeros.
//
// A tile is 128 columns of a by 256 of b. The two blocks of a cluster gather different columns of a, and each loads
// half of b's for both. Such a sum is often only a few steps long, so a whole tile waits in shared memory for TMA to
// store it.
#include "tma.cuh"
#include "wgmma.cuh"

namespace moe {
namespace {

constexpr int kPanelColumns = 64, kRowBytes = 2 * kPanelColumns, kPanelsOfA = 2, kPanelsOfB = 4;
constexpr int kStepPlaces = 32, kStages = 6, kEntries = 2;
constexpr int kLoadingWarps = 3, kMultiplyingWarps = 8, kThreads = 32 * (1 + kLoadingWarps + kMultiplyingWarps);
constexpr int kBand = 8;  // clusters' tiles along a that cross b together, and so meet again in L2

struct Job {
  CUtensorMap b, out;
  Wgrad p;
  int down, across;  // an expert's tiles, those of a cluster as one
};

struct Tile {
  int expert, first_place, count;  // an expert of -1 follows the last
  int down, across;
};

struct alignas(1024) Memory {
  struct Stage {
    char a[kPanelsOfA][kStepPlaces * kRowBytes], b[kPanelsOfB][kStepPlaces * kRowBytes];
  } stages[kStages];
  char results[kPanelsOfA][kPanelsOfB][kPanelColumns * kRowBytes];
  Barrier full[kStages], empty[kStages], listed[kEntries], read[kEntries];
  Tile tiles[kEntries];
};

extern __shared__ Memory memory[];

__device__ int own_rank() { return blockIdx.x % 2; }
__device__ int steps_of(Tile tile) { return max(ceil_div(tile.count, kStepPlaces), 1); }
__device__ int column_of_a(Tile tile, int panel) {
  return ((2 * tile.down + own_rank()) * kPanelsOfA + panel) * kPanelColumns;
}
__device__ int column_of_b(Tile tile, int panel) { return (tile.across * kPanelsOfB + panel) * kPanelColumns; }

__device__ Tile tile_of(const Job& job, int ticket) {
  const int expert = ticket / (job.down * job.across), local = ticket % (job.down * job.across);
  if (expert >= job.p.experts) return {-1};
  const int top = local / (kBand * job.across) * kBand, height = min(kBand, job.down - top);
  const int within = local - top * job.across, first = __ldg(job.p.offsets + expert);
  return {expert, first, max(__ldg(job.p.offsets + expert + 1) - first, 0), top + within % height, within / height};
}

// One warp lists tiles for both blocks. They come from a counter, because experts differ in their lengths.
__device__ void deal_tiles(const Job& job) {
  const int lane = threadIdx.x;
  for (int turn = 0, ticket = blockIdx.x / 2;; ++turn) {
    const int entry = turn % kEntries;
    memory->read[entry].wait(turn / kEntries % 2 ^ 1);
    if (turn && lane == 0) ticket = gridDim.x / 2 + atomicAdd(job.p.tickets, 1);
    const Tile tile = tile_of(job, __shfl_sync(kAllLanes, ticket, 0));
    if (lane < 2) {
      Tile& to = memory->tiles[entry];
      Barrier& listed = memory->listed[entry];
      listed.arrive_expect_tx_remote(lane, sizeof(Tile));
      for (int Tile::* field : {&Tile::expert, &Tile::first_place, &Tile::count, &Tile::down, &Tile::across})
        store_remote(lane, to.*field, tile.*field, listed);
    }
    if (tile.expert < 0) return;
  }
}

template <class Work>
__device__ __forceinline__ void for_each_tile(Work work) {
  for (int turn = 0;; ++turn) {
    memory->listed[turn % kEntries].wait(turn / kEntries % 2);
    Tile tile = memory->tiles[turn % kEntries];
    for (int* field : {&tile.expert, &tile.first_place, &tile.count, &tile.down, &tile.across})
      *field = __shfl_sync(kAllLanes, *field, 0);  // the compiler then knows that a warp takes one path
    if (tile.expert < 0) return;
    if (threadIdx.x % 32 == 0) memory->read[turn % kEntries].arrive_remote(0);
    work(tile);
  }
}

// The warps take whole steps in turn, which leaves each the time to look up its rows.
// Both operands must be zeros past an expert's last place, or its neighbour's NaN would reach it.
__device__ void load_steps(const Job& job, int warp) {
  static_assert(kStages % kLoadingWarps == 0);
  const Wgrad& p = job.p;
  const unsigned lane = threadIdx.x % 32, row = lane / 16, panel = lane / 8 % 2;
  int step = warp, stage = warp, parity = 1;
  for_each_tile([&](Tile tile) {
    const int column = column_of_a(tile, panel) + lane % 8 * 8;
    const char* const columns = p.a + 2 * min(column, p.a_columns - 8);
    for (; step < steps_of(tile); step += kLoadingWarps) {
      const int left = tile.count - step * kStepPlaces, place = tile.first_place + step * kStepPlaces + lane;
      const unsigned source = int(lane) >= left ? 0 : p.order ? unsigned(__ldg(p.order + place)) / p.top_k : place;
      const int own_left = column < p.a_columns ? left - row : 0;
      Memory::Stage& to = memory->stages[stage];
      Barrier& full = memory->full[stage];
      memory->empty[stage].wait(parity);
      if (elect_one()) {
        full.arrive_expect_tx(sizeof(to.b));
        for (int i = 2 * own_rank(); i < 2 * own_rank() + 2; ++i)
          tma_load(to.b[i], job.b, full, {column_of_b(tile, i), p.places - left, tile.first_place + tile.count}, true);
      }
      const uint32_t own = address_of(to.a[panel]) + row * kRowBytes + (lane % 8 ^ row) * 16;
#pragma unroll
      for (int i = 0; i < kStepPlaces; i += 2) {
        const char* from = row_at(columns, __shfl_sync(kAllLanes, source, i + row), 2 * p.a_columns);
        copy_vector((own ^ i % 8 * 16) + i * kRowBytes, from, i < own_left);
      }
      full.arrive_after_cp_async();
      if ((stage += kLoadingWarps) >= kStages) stage -= kStages, parity ^= 1;
    }
    step -= steps_of(tile);
  });
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warpgroup's sums go to shared memory as four swizzled squares, in the orientation of the result.
template <class T, bool kTransposes>
__device__ __forceinline__ void store_tile(const Job& job, Tile tile, int group, const float (&sums)[2][64]) {
  const unsigned warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32, half = lane / 8 % 2, later = lane / 16;
  const unsigned row = lane % 8 + (kTransposes ? 8 * later : 16 * warp + 8 * half);
  const unsigned vector = (kTransposes ? 2 * warp + half : later) ^ lane % 8;
  const uint32_t own = address_of(memory->results[group]) + row * kRowBytes + vector * 16;
  auto sync_group = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory"); };
  if (lane == 0) tma_store_wait();
  sync_group();
#pragma unroll
  for (int i = 0; i < 16; ++i) {  // 16 columns of b at a time
    const float* s = sums[i / 8] + i % 8 * 8;
    const uint32_t to = kTransposes ? own + 16 * i * kRowBytes : (own ^ i % 4 * 32) + i / 4 * kPanelColumns * kRowBytes;
    store_matrices<kTransposes>(to,
                                {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]), pack<T>(s[6], s[7])});
  }
  fence_proxy_async();
  sync_group();
  const int of_a = column_of_a(tile, group), of_b = column_of_b(tile, warp);
  if (lane == 0)
    tma_store(job.out, {kTransposes ? of_a : of_b, kTransposes ? of_b : of_a, tile.expert},
              memory->results[group][warp]);
  __syncwarp();
}

template <class T>
__device__ __forceinline__ void multiply_tiles(const Job& job, int group) {
  const int lane = threadIdx.x % 32;
  int stage = 0, parity = 0;
  float sums[2][64] = {};
  for_each_tile([&](Tile tile) __attribute__((always_inline)) {
    auto free_last_stage = [&] {
      if (lane < 2) memory->empty[(stage ? stage : kStages) - 1].arrive_remote(lane);
    };
#pragma unroll 1
    for (int step = 0; step < steps_of(tile); ++step) {
      const Memory::Stage& from = memory->stages[stage];
      memory->full[stage].wait(parity);
      fence_proxy_async();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kStepPlaces * kRowBytes; k += 16 * kRowBytes)
        wgmma_256_transposed<T>(sums, smem_descriptor(from.a[group] + k), smem_descriptor(from.b[0] + k),
                                sizeof(from.b[0]), step || k);
      wgmma_commit();
      wgmma_wait<1>();
      if (step) free_last_stage();
      if (++stage == kStages) stage = 0, parity ^= 1;
    }
    wgmma_wait<0>();
    free_last_stage();
    pin_registers<64>(sums[0]), pin_registers<64>(sums[1]);
    job.p.transposes ? store_tile<T, true>(job, tile, group, sums) : store_tile<T, false>(job, tile, group, sums);
  });
  if (lane == 0) tma_store_wait();
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) outer_kernel(const __grid_constant__ Job job) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (const int i = threadIdx.x; i < kStages) {
    memory->full[i].init(1 + 32), memory->empty[i].init(2 * kMultiplyingWarps);
    if (i < kEntries) memory->listed[i].init(1), memory->read[i].init(2 * (kLoadingWarps + kMultiplyingWarps));
  }
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  cluster_sync();
  if (warp > kLoadingWarps) multiply_tiles<T>(job, warp / 4 - 1);
  else if (warp > 0) load_steps(job, warp - 1);
  else if (own_rank() == 0) deal_tiles(job);
  __syncwarp();
  cluster_sync();  // a block's barriers must outlast the other's arrivals
}

}  // namespace

void hopper_wgrad(Wgrad p, int blocks, Stream stream) {
  const auto kernel = p.dtype == DType::kBf16 ? outer_kernel<bf16> : outer_kernel<half>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Memory)));
  const cuuint64_t places = p.places, of_a = p.a_columns, of_b = p.b_columns, experts = p.experts;
  const cuuint64_t width = p.transposes ? of_a : of_b, height = p.transposes ? of_b : of_a;
  // Element (j, i, end) is b[end - places + i][j]: the rows from any `end` on lie outside, and read as zeros.
  const Job job{make_tensor_map<3>(p.b - 2 * of_b * places, 2, {of_b, places, places + 1}, {2 * of_b, 2 * of_b},
                                   {kPanelColumns, kStepPlaces, 1}, CU_TENSOR_MAP_SWIZZLE_128B),
                make_tensor_map<3>(p.out, 2, {width, height, experts}, {2 * width, 2 * width * height},
                                   {kPanelColumns, kPanelColumns, 1}, CU_TENSOR_MAP_SWIZZLE_128B),
                p, ceil_div(of_a, 2 * kPanelsOfA * kPanelColumns), ceil_div(of_b, kPanelsOfB * kPanelColumns)};
  launch(kernel, Grid(blocks - blocks % 2, 2), kThreads, sizeof(Memory), stream, job);
}

}  // namespace moe
