// The weights' gradient (wgrad) of a grouped GEMM, as a persistent kernel:
//
//   out[e] = the sum over the rows i of expert e of outer(a[order[i] / top_k], b[i]), or its transpose
//
// An expert's rows are the GEMM's K. One block sums all of them for a tile, so the order is fixed, and an idle expert
// gets zeros. A tile is 128 columns of a by 256 of b. The two blocks of a cluster gather different columns of a, and
// each multicasts half of b's.
//
//   warp 0       tile scheduler
//   warps 1-3    loaders, which take K tiles in turn: a by cp.async, b by TMA
//   warps 4-11   two warpgroups of wgmma, with 64 columns of a each
//
// K is often only a few tiles long, so a whole tile of results waits in shared memory for TMA to store it.
#include "cluster_scheduler.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace moe {
namespace {

constexpr int kPanelColumns = 64;
constexpr int kRowBytes = 2 * kPanelColumns;
constexpr int kPanelsOfA = 2;
constexpr int kPanelsOfB = 4;
constexpr int kBlockK = 32;
constexpr int kNumStages = 6;
constexpr int kLeadKTiles = 8;  // before a tile's end, which cover the scheduler's and the loaders' trips to L2
constexpr int kLoaderWarps = 3;
constexpr int kMmaWarps = 8;
constexpr int kNumThreads = 32 * (1 + kLoaderWarps + kMmaWarps);
static_assert(kBlockK == 32, "each lane of a loader looks up one row");
static_assert(kRowBytes == 128, "a panel's row is one swizzle");
static_assert(kMmaWarps == 4 * kPanelsOfA && kPanelsOfB == 4,
              "a warpgroup has a panel of a, and each warp stores a square");

struct Params {
  CUtensorMap b;
  CUtensorMap out;
  Wgrad wgrad;
  int num_m_tiles;  // of a cluster, along a's columns
  int num_n_tiles;
};

struct alignas(1024) SharedMemory {
  struct Stage {
    char a[kPanelsOfA][kBlockK * kRowBytes];
    char b[kPanelsOfB][kBlockK * kRowBytes];
  } stages[kNumStages];
  char results[kPanelsOfA][kPanelsOfB][kPanelColumns * kRowBytes];
  Barrier full[kNumStages];
  Barrier empty[kNumStages];
  ClusterScheduler scheduler;
};
static_assert(sizeof(SharedMemory) <= kMaxSharedBytes);

extern __shared__ SharedMemory smem[];

__device__ int num_k_tiles(ClusterTile tile) { return max(ceil_div(tile.num_rows, kBlockK), 1); }

__device__ int column_of_a(ClusterTile tile, int panel) {
  return ((kClusterSize * tile.m_tile + cluster_rank()) * kPanelsOfA + panel) * kPanelColumns;
}

__device__ int column_of_b(ClusterTile tile, int panel) { return (tile.n_tile * kPanelsOfB + panel) * kPanelColumns; }

__device__ ClusterTile tile_at(const Params& params, int work_index) {
  const int tiles_per_expert = params.num_m_tiles * params.num_n_tiles;
  const int expert = work_index / tiles_per_expert;
  if (expert >= params.wgrad.rows.experts) return {-1};
  const TilePosition position = rasterize(work_index % tiles_per_expert, params.num_m_tiles, params.num_n_tiles);
  const int first_row = __ldg(params.wgrad.rows.offsets + expert);
  const int num_rows = max(__ldg(params.wgrad.rows.offsets + expert + 1) - first_row, 0);
  return {expert, num_rows ? first_row : 0, num_rows, position.m_tile, position.n_tile};
}

// The last K tile ends at the expert's last row, so the first may start before its first row. Both operands must be
// zeros there, or a neighbour's NaN would reach the result. The warps take K tiles in turn, which leaves each the time
// to look up its rows.
__device__ void load_tiles(const Params& params, int warp) {
  const Wgrad& wgrad = params.wgrad;
  const unsigned lane = threadIdx.x % 32;
  const unsigned own_row = lane / 16;  // of the two that one instruction copies
  const unsigned panel = lane / 8 % 2;
  const unsigned vector = lane % 8;
  RingPosition<kNumStages> ring{warp};
  int k_tile = warp;
  smem->scheduler.for_each_tile([&](ClusterTile tile) {
    const int column = column_of_a(tile, panel) + 8 * vector;
    const char* const columns = wgrad.a + 2 * min(column, wgrad.a_columns - 8);
    const int request_k_tile = max(num_k_tiles(tile) - kLeadKTiles, 0);
    for (; k_tile < num_k_tiles(tile); k_tile += kLoaderWarps) {
      const int start = tile.num_rows - (num_k_tiles(tile) - k_tile) * kBlockK;  // among the expert's rows
      const int own_index = start + lane;
      unsigned own_source = own_index < 0 ? 0 : tile.first_row + own_index;
      if (own_index >= 0 && wgrad.rows.order)
        own_source = unsigned(__ldg(wgrad.rows.order + own_source)) / wgrad.rows.top_k;
      const int num_zero_rows = column < wgrad.a_columns ? -start - int(own_row) : kBlockK;
      SharedMemory::Stage& stage = smem->stages[ring.stage];
      Barrier& full = smem->full[ring.stage];
      smem->empty[ring.stage].wait(ring.parity ^ 1);
      if (elect_one()) {
        if (k_tile == request_k_tile && cluster_rank() == 0) smem->scheduler.request_next_tile();
        full.arrive_expect_tx(sizeof(stage.b));
        for (int i = 2 * cluster_rank(); i < 2 * cluster_rank() + 2; ++i)
          tma_load(stage.b[i], params.b, full, {column_of_b(tile, i), start, tile.first_row}, true);
      }
      const uint32_t first = address_of(stage.a[panel]) + own_row * kRowBytes + (vector ^ own_row) * 16;
#pragma unroll
      for (int i = 0; i < kBlockK; i += 2) {
        const unsigned source = __shfl_sync(kAllLanes, own_source, i + own_row);
        const uint32_t swizzled = first ^ i % 8 * 16;
        copy_vector(swizzled + i * kRowBytes, row_at(columns, source, 2 * wgrad.a_columns), i >= num_zero_rows);
      }
      full.arrive_after_cp_async();
      ring.advance(kLoaderWarps);
    }
    k_tile -= num_k_tiles(tile);
  });
  cp_async_wait_all();
}

// A warpgroup's accumulators go to shared memory as four swizzled squares, in the orientation of the result.
template <class T, bool kTransposes>
__device__ __forceinline__ void store_tile(const Params& params, ClusterTile tile, int warpgroup,
                                           const float (&acc)[2][64]) {
  const unsigned warp = threadIdx.x / 32 % 4;
  const unsigned lane = threadIdx.x % 32;
  const unsigned a_half = lane / 8 % 2;  // which 8 of 16 columns the lane's matrix holds
  const unsigned b_half = lane / 16;
  const unsigned row = lane % 8 + (kTransposes ? 8 * b_half : 16 * warp + 8 * a_half);
  const unsigned vector = (kTransposes ? 2 * warp + a_half : b_half) ^ lane % 8;
  const uint32_t first = address_of(smem->results[warpgroup]) + row * kRowBytes + vector * 16;
  if (lane == 0) tma_store_wait();
  named_barrier_sync<128>(1 + warpgroup);
#pragma unroll
  for (int i = 0; i < 16; ++i) {  // 16 columns of b at a time
    const float* s = acc[i / 8] + i % 8 * 8;
    const uint32_t to =
        kTransposes ? first + 16 * i * kRowBytes : (first ^ i % 4 * 32) + i / 4 * kPanelColumns * kRowBytes;
    store_matrices<kTransposes>(to,
                                {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]), pack<T>(s[6], s[7])});
  }
  fence_proxy_async();
  named_barrier_sync<128>(1 + warpgroup);
  const int of_a = column_of_a(tile, warpgroup);
  const int of_b = column_of_b(tile, warp);
  const int corner[] = {kTransposes ? of_a : of_b, kTransposes ? of_b : of_a, tile.expert};
  if (lane == 0) tma_store(params.out, corner, smem->results[warpgroup][warp]);
  __syncwarp();
}

template <class T>
__device__ __forceinline__ void multiply_tiles(const Params& params, int warpgroup) {
  const int lane = threadIdx.x % 32;
  RingPosition<kNumStages> ring;
  float acc[2][64] = {};
  auto release_previous_stage = [&] {
    if (lane < kClusterSize) smem->empty[ring.previous_stage()].arrive_remote(lane);
  };
  smem->scheduler.for_each_tile([&](ClusterTile tile) __attribute__((always_inline)) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < num_k_tiles(tile); ++k_tile) {
      const SharedMemory::Stage& stage = smem->stages[ring.stage];
      smem->full[ring.stage].wait(ring.parity);
      fence_proxy_async();
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < kBlockK; k += 16) {
        const uint64_t a = smem_descriptor(stage.a[warpgroup] + k * kRowBytes);
        const uint64_t b = smem_descriptor(stage.b[0] + k * kRowBytes);
        wgmma_256_transposed<T>(acc, a, b, sizeof(stage.b[0]), k_tile || k);
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (k_tile) release_previous_stage();
      ring.advance();
    }
    wgmma_wait<0>();
    release_previous_stage();
    pin_registers<64>(acc[0]);
    pin_registers<64>(acc[1]);
    if (params.wgrad.transposes) store_tile<T, true>(params, tile, warpgroup, acc);
    else store_tile<T, false>(params, tile, warpgroup, acc);
  });
  if (lane == 0) tma_store_wait();
}

template <class T>
__global__ void __launch_bounds__(kNumThreads, 1) wgrad_kernel(const __grid_constant__ Params params) {
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x < kNumStages) {
    smem->full[threadIdx.x].init(1 + 32);
    smem->empty[threadIdx.x].init(kClusterSize * kMmaWarps);
  }
  if (threadIdx.x == 32) smem->scheduler.init(kLoaderWarps + kMmaWarps);
  fence_barrier_init();
  cluster_sync();
  if (warp > kLoaderWarps) {
    multiply_tiles<T>(params, warp / 4 - 1);
  } else if (warp > 0) {
    load_tiles(params, warp - 1);
  } else if (cluster_rank() == 0) {
    smem->scheduler.run(params.wgrad.work_counter, [&](int work_index) { return tile_at(params, work_index); });
  }
  __syncwarp();
  cluster_sync();  // a block's barriers must outlast the other's arrivals
}

// Element (j, i, first) is b[first + i][j]. Rows before any `first` have a negative i, and so read as zeros.
CUtensorMap tensor_map_of_b(const Wgrad& wgrad) {
  const cuuint64_t columns = wgrad.b_columns;
  const cuuint64_t rows = wgrad.rows.num_rows;
  return make_tensor_map<3>(wgrad.b, 2, {columns, rows, rows}, {2 * columns, 2 * columns}, {kPanelColumns, kBlockK, 1},
                            CU_TENSOR_MAP_SWIZZLE_128B);
}

CUtensorMap tensor_map_of_out(const Wgrad& wgrad) {
  const cuuint64_t width = wgrad.transposes ? wgrad.a_columns : wgrad.b_columns;
  const cuuint64_t height = wgrad.transposes ? wgrad.b_columns : wgrad.a_columns;
  const cuuint64_t experts = wgrad.rows.experts;
  return make_tensor_map<3>(wgrad.out, 2, {width, height, experts}, {2 * width, 2 * width * height},
                            {kPanelColumns, kPanelColumns, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
}

}  // namespace

void hopper_wgrad(const Wgrad& wgrad, int num_sms, Stream stream) {
  const auto kernel = wgrad.dtype == DType::kBf16 ? wgrad_kernel<bf16> : wgrad_kernel<half>;
  // This also makes the device's context current, which a tensor map needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(SharedMemory)));
  Params params{tensor_map_of_b(wgrad), tensor_map_of_out(wgrad), wgrad};
  params.num_m_tiles = ceil_div(wgrad.a_columns, kClusterSize * kPanelsOfA * kPanelColumns);
  params.num_n_tiles = ceil_div(wgrad.b_columns, kPanelsOfB * kPanelColumns);
  const Grid grid(num_sms - num_sms % kClusterSize, kClusterSize);
  launch(kernel, grid, kNumThreads, sizeof(SharedMemory), stream, params);
}

}  // namespace moe
