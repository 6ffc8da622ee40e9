// The inputs' gradient (dgrad) of a grouped GEMM with 16-bit weights, as a persistent kernel:
//
//   out[i] = grad[i] @ weights[expert of row i], where the weights are [experts, K, N]
//
// The operands are swapped: the weights, which wgmma transposes as it reads them, are its M side, and the rows its N
// side. An expert's rows are divided evenly among tiles in multiples of 16, so that little is padding. Blocks work in
// clusters of two, in one of two shapes:
//
//   Contiguous   256 rows by 128 columns. The blocks have the same rows, and each multicasts half of them.
//   Gathered     128 rows by 256 columns. Rows come by cp.async, which cannot multicast, so the blocks have the same
//                columns, and each multicasts half of the weights. The epilogue differentiates the activation.
//
//   warp 0        tile scheduler
//   warp 1        TMA loader
//   warps 2-3     the epilogue if rows are contiguous, and otherwise the gather
//   warps 4-11    two warpgroups of wgmma, with half of the columns each
//   warps 12-15   the epilogue if rows are gathered
#include "cluster_scheduler.cuh"
#include "dgrad_epilogue.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

namespace moe {
namespace {

constexpr int kBlockK = 64;
constexpr int kPanelColumns = 64;  // of the weights, which one wgmma takes
constexpr int kRowBytes = 128;     // of both operands in shared memory: one swizzle
constexpr int kRowGrain = 16;
constexpr int kBoxRows = 32;
constexpr int kNumStages = 3;
constexpr int kLeadKTiles = 3;  // before a tile's end, which cover the scheduler's and the loaders' trips to L2
constexpr int kMmaWarps = 8;
constexpr int kGatherThreads = 64;
static_assert(2 * kBlockK == kRowBytes && 2 * kPanelColumns == kRowBytes);

struct Contiguous {
  static constexpr bool kGathers = false;
  static constexpr int kBlockM = 256;
  static constexpr int kBlockN = 128;
  static constexpr int kClusterM = 1;
  static constexpr int kClusterN = kClusterSize;
  static constexpr int kNumWarps = 12;
  static constexpr int kEpilogueThreads = 64;
};

struct Gathered {
  static constexpr bool kGathers = true;
  static constexpr int kBlockM = 128;
  static constexpr int kBlockN = sm90::kActivationGradBlockN;
  static constexpr int kClusterM = kClusterSize;
  static constexpr int kClusterN = 1;
  static constexpr int kNumWarps = 16;
  static constexpr int kEpilogueThreads = 128;
  static constexpr int kLoaderRegisters = 56;
  static constexpr int kMmaRegisters = 160;
  static constexpr int kEpilogueRegisters = 136;
  static_assert(128 * (kLoaderRegisters + 2 * kMmaRegisters + kEpilogueRegisters) == 64 << 10);
};

struct Params {
  CUtensorMap weights;
  CUtensorMap grad;  // if its rows are contiguous
  Dgrad dgrad;
  int num_n_tiles;  // of a cluster
  int num_k_tiles;
};

template <class Shape>
struct alignas(1024) SharedMemory {
  struct Stage {
    char weights[Shape::kBlockN / kPanelColumns][kBlockK * kRowBytes];
    char rows[Shape::kBlockM * kRowBytes];
  } stages[kNumStages];
  char staging[Shape::kBlockM * Shape::kBlockN * 2];
  Barrier full[kNumStages];
  Barrier empty[kNumStages];
  Barrier staged;
  Barrier drained;
  ClusterScheduler scheduler;
};

extern __shared__ __align__(1024) char shared_bytes[];

template <class Shape>
__device__ SharedMemory<Shape>& shared_memory() {
  static_assert(sizeof(SharedMemory<Shape>) <= kMaxSharedBytes);
  return *reinterpret_cast<SharedMemory<Shape>*>(shared_bytes);
}

// Finds the tile of a work index. The indices grow, so it walks through the experts once.
template <class Shape>
struct TileFinder {
  const Params& params;
  int expert = 0;
  int first_work_index = 0;  // of that expert

  __device__ ClusterTile operator()(int work_index) {
    const SortedRows& rows = params.dgrad.rows;
    for (; expert < rows.experts; ++expert) {
      const int first_row = __ldg(rows.offsets + expert);
      const int num_rows = max(__ldg(rows.offsets + expert + 1) - first_row, 0);
      const int num_m_tiles = ceil_div(num_rows, Shape::kClusterM * Shape::kBlockM);
      const int index = work_index - first_work_index;
      if (index < num_m_tiles * params.num_n_tiles) {
        const TilePosition position = rasterize(index, num_m_tiles, params.num_n_tiles);
        constexpr int kGrain = Shape::kClusterM * kRowGrain;
        const int num_grains = ceil_div(num_rows, kGrain);
        const int grains_each = num_grains / num_m_tiles;
        const int num_longer = num_grains % num_m_tiles;
        const int start = kGrain * (position.m_tile * grains_each + min(position.m_tile, num_longer));
        const int length = kGrain * (grains_each + (position.m_tile < num_longer));
        return {expert, first_row + start, min(length, num_rows - start), position.m_tile, position.n_tile};
      }
      first_work_index += num_m_tiles * params.num_n_tiles;
    }
    return {-1};
  }
};

// The second block of a cluster may get no rows, or no columns. It still takes part in the multicast.
template <class Shape>
__device__ BlockTile own_part(ClusterTile tile) {
  const int share = ceil_div(tile.num_rows, Shape::kClusterM * kRowGrain) * kRowGrain;
  const int start = cluster_rank() % Shape::kClusterM * share;
  const int n_tile = tile.n_tile * Shape::kClusterN + cluster_rank() % Shape::kClusterN;
  return {tile.first_row + start, max(min(share, tile.num_rows - start), 0), n_tile * Shape::kBlockN};
}

// What lies past K or N reads as zero. Rows past a tile's last hold anything, and reach only results that are dropped.
template <class Shape>
__device__ void load_by_tma(const Params& params) {
  SharedMemory<Shape>& smem = shared_memory<Shape>();
  const int rank = cluster_rank();
  const int request_k_tile = max(params.num_k_tiles - kLeadKTiles, 0);
  RingPosition<kNumStages> ring;
  smem.scheduler.for_each_tile([&](ClusterTile cluster_tile) {
    const BlockTile tile = own_part<Shape>(cluster_tile);
    const int num_boxes = Shape::kGathers ? 0 : ceil_div(tile.num_rows, kBoxRows);
    for (int k_tile = 0; k_tile < params.num_k_tiles; ++k_tile) {
      auto& stage = smem.stages[ring.stage];
      Barrier& full = smem.full[ring.stage];
      smem.empty[ring.stage].wait(ring.parity ^ 1);
      if (elect_one()) {
        if (k_tile == request_k_tile && rank == 0) smem.scheduler.request_next_tile();
        full.arrive_expect_tx(sizeof(stage.weights) + num_boxes * kBoxRows * kRowBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int panel = Shape::kGathers ? 2 * rank + i : i;
          const int corner[] = {tile.first_column + panel * kPanelColumns, k_tile * kBlockK, cluster_tile.expert};
          tma_load(stage.weights[panel], params.weights, full, corner, Shape::kGathers);
        }
#pragma unroll 1
        for (int box = rank; box < num_boxes; box += kClusterSize) {
          const int corner[] = {k_tile * kBlockK, tile.first_row + box * kBoxRows};
          tma_load(stage.rows + box * kBoxRows * kRowBytes, params.grad, full, corner, true);
        }
      }
      __syncwarp();
      ring.advance();
    }
  });
}

// Eight threads take a row. These warps get few issue slots, so rows are copied in runs, with no test for each.
__device__ void gather_rows(const Params& params) {
  constexpr int kRowsAtOnce = kGatherThreads / 8;
  constexpr int kRowsEach = Gathered::kBlockM / kRowsAtOnce;
  constexpr int kRun = 4;
  SharedMemory<Gathered>& smem = shared_memory<Gathered>();
  const Dgrad& dgrad = params.dgrad;
  const unsigned own_row = threadIdx.x % kGatherThreads / 8;
  const unsigned vector = threadIdx.x % 8;
  RingPosition<kNumStages> ring;
  smem.scheduler.for_each_tile([&](ClusterTile cluster_tile) {
    const BlockTile tile = own_part<Gathered>(cluster_tile);
    unsigned tokens[kRowsEach];
#pragma unroll
    for (int i = 0; i < kRowsEach; ++i) {
      const int row = tile.first_row + min(int(own_row) + i * kRowsAtOnce, tile.num_rows - 1);
      tokens[i] = tile.num_rows ? __ldg(dgrad.rows.order + row) : 0;
    }
    for (unsigned& token : tokens) token /= dgrad.rows.top_k;
    for (int k_tile = 0; k_tile < params.num_k_tiles; ++k_tile) {
      const int k = k_tile * kBlockK + 8 * vector;
      const char* const first = dgrad.grad + 2 * min(k, dgrad.k - 8);
      const uint32_t to = address_of(smem.stages[ring.stage].rows) + own_row * kRowBytes + (vector ^ own_row) * 16;
      smem.empty[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
      for (int run = 0; run < kRowsEach; run += kRun) {
        if (run * kRowsAtOnce >= tile.num_rows) break;
        const uint4* from[kRun];
        for (int i = 0; i < kRun; ++i)
          from[i] = reinterpret_cast<const uint4*>(row_at(first, tokens[run + i], 2 * dgrad.k));
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          copy_vector(to + (run + i) * kRowsAtOnce * kRowBytes + (i ? 0 : after_forming(from)), from[i], k < dgrad.k);
      }
      smem.full[ring.stage].arrive_after_cp_async();
      ring.advance();
    }
  });
  cp_async_wait_all();
}

// With two panels for each warpgroup, acc[i] is that of panel i. With one, the accumulators run on through both.
template <class T, class Shape, int kWidth = kRowGrain>
__device__ __forceinline__ void multiply(const Params& params, float (&acc)[2][64], RingPosition<kNumStages>& ring,
                                         int warpgroup, int num_rows) {
  if constexpr (kWidth < Shape::kBlockM)
    if (num_rows > kWidth) return multiply<T, Shape, kWidth + kRowGrain>(params, acc, ring, warpgroup, num_rows);
  SharedMemory<Shape>& smem = shared_memory<Shape>();
  const int lane = threadIdx.x % 32;
  auto release_previous_stage = [&] {
    if (lane < kClusterSize) smem.empty[ring.previous_stage()].arrive_remote(lane);
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < params.num_k_tiles; ++k_tile) {
    const auto& stage = smem.stages[ring.stage];
    const uint64_t weights = smem_descriptor(stage.weights[Shape::kGathers ? 2 * warpgroup : warpgroup]);
    const uint64_t rows = smem_descriptor(stage.rows);
    smem.full[ring.stage].wait(ring.parity);
    if (Shape::kGathers) fence_proxy_async();
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kBlockK / 16; ++i) {
      const uint64_t a = weights + i * (16 * kRowBytes >> 4);
      const uint64_t b = rows + i * kDescriptorStep;
      if constexpr (Shape::kGathers) {
        wgmma_transposed_a<T, kWidth>(acc[0], a, b, k_tile || i);
        wgmma_transposed_a<T, kWidth>(acc[1], a + (sizeof(stage.weights[0]) >> 4), b, k_tile || i);
      } else {
        wgmma_transposed_a<T, kWidth>(acc, a, b, k_tile || i);
      }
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
}

// stmatrix transposes the accumulators back, 16 rows of a warp's 16 columns at a time.
template <class T, class Shape>
__device__ __forceinline__ void stage_results(const float (&acc)[2][64], int warpgroup, int num_rows) {
  constexpr int kPanels = Shape::kBlockN / kPanelColumns / 2;  // of a warpgroup
  const unsigned warp = threadIdx.x / 32 % 4;
  const unsigned lane = threadIdx.x % 32;
  const unsigned row = lane % 8 + lane / 16 * 8;
  const unsigned vector = 8 * kPanels * warpgroup + 2 * warp + lane / 8 % 2;
  const uint32_t first = staged_address<Shape::kBlockN>(address_of(shared_memory<Shape>().staging), row, vector);
#pragma unroll
  for (int i = 0; i < Shape::kBlockM / 16; ++i) {
    if (i % 2 == 0 && 16 * i >= num_rows) break;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const float* s = acc[panel + i / 8] + i % 8 * 8;
      store_matrices<true>(first + 16 * i * 2 * Shape::kBlockN + panel * kRowBytes,
                           {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]), pack<T>(s[6], s[7])});
    }
  }
}

template <class T, class Shape>
__device__ __forceinline__ void multiply_tiles(const Params& params, int warpgroup) {
  SharedMemory<Shape>& smem = shared_memory<Shape>();
  RingPosition<kNumStages> ring;
  int parity = 0;
  float acc[2][64] = {};
  smem.scheduler.for_each_tile([&](ClusterTile tile) __attribute__((always_inline)) {
    const int num_rows = own_part<Shape>(tile).num_rows;
    multiply<T, Shape>(params, acc, ring, warpgroup, num_rows);
    smem.drained.wait(parity ^ 1);
    stage_results<T, Shape>(acc, warpgroup, num_rows);
    smem.staged.arrive();
    parity ^= 1;
  });
}

template <class T, class Shape>
__device__ __forceinline__ void store_tiles(const Params& params, int warp) {
  SharedMemory<Shape>& smem = shared_memory<Shape>();
  const uint32_t staging = address_of(smem.staging);
  int parity = 0;
  smem.scheduler.for_each_tile([&](ClusterTile cluster_tile) {
    const BlockTile tile = own_part<Shape>(cluster_tile);
    if constexpr (Shape::kGathers) {
      using Epilogue = ActivationGradEpilogue<T, Shape::kBlockN>;
      static_assert(Shape::kBlockM <= Epilogue::kMaxRows && Shape::kEpilogueThreads == 32 * Epilogue::kNumWarps);
      Epilogue epilogue(params.dgrad, tile, warp);
      smem.staged.wait(parity);
      epilogue.run(staging);
    } else {
      smem.staged.wait(parity);
      store_rows<Shape::kBlockN, Shape::kEpilogueThreads>(params.dgrad, tile, staging, 32 * warp + threadIdx.x % 32);
    }
    smem.drained.arrive();
    parity ^= 1;
  });
}

template <class T, class Shape>
__global__ void __launch_bounds__(32 * Shape::kNumWarps, 1) dgrad_kernel(const __grid_constant__ Params params) {
  SharedMemory<Shape>& smem = shared_memory<Shape>();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x < kNumStages) {
    smem.full[threadIdx.x].init(1 + Shape::kGathers * kGatherThreads);
    smem.empty[threadIdx.x].init(kClusterSize * kMmaWarps);
  }
  if (threadIdx.x == 32) smem.scheduler.init(Shape::kNumWarps - 1);
  if (threadIdx.x == 64) {
    smem.staged.init(32 * kMmaWarps);
    smem.drained.init(Shape::kEpilogueThreads);
  }
  fence_barrier_init();
  cluster_sync();

  if (warp < 4) {
    if constexpr (Shape::kGathers) shrink_registers<Shape::kLoaderRegisters>();
    if (warp == 0) {
      if (cluster_rank() == 0) smem.scheduler.run(params.dgrad.work_counter, TileFinder<Shape>{params});
    } else if (warp == 1) {
      load_by_tma<Shape>(params);
    } else if (Shape::kGathers) {
      gather_rows(params);
    } else {
      store_tiles<T, Shape>(params, warp - 2);
    }
  } else if (warp < 4 + kMmaWarps) {
    if constexpr (Shape::kGathers) grow_registers<Shape::kMmaRegisters>();
    multiply_tiles<T, Shape>(params, warp / 4 - 1);
  } else if constexpr (Shape::kGathers) {
    grow_registers<Shape::kEpilogueRegisters>();
    store_tiles<T, Shape>(params, warp - 4 - kMmaWarps);
  }
  __syncwarp();
  cluster_sync();  // a block's barriers must outlast the other's arrivals
}

template <class Shape>
void launch_dgrad(const Dgrad& dgrad, int num_sms, Stream stream) {
  const auto kernel = dgrad.dtype == DType::kBf16 ? dgrad_kernel<bf16, Shape> : dgrad_kernel<half, Shape>;
  // This also makes the device's context current, which a tensor map needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(SharedMemory<Shape>)));
  const cuuint64_t n = dgrad.n;
  const cuuint64_t k = dgrad.k;
  Params params{.dgrad = dgrad};
  params.weights = make_tensor_map<3>(dgrad.weights, 2, {n, k, cuuint64_t(dgrad.rows.experts)}, {2 * n, 2 * n * k},
                                      {kPanelColumns, kBlockK, 1}, CU_TENSOR_MAP_SWIZZLE_128B);
  if (!Shape::kGathers)
    params.grad = make_tensor_map<2>(dgrad.grad, 2, {k, cuuint64_t(dgrad.rows.num_rows)}, {2 * k}, {kBlockK, kBoxRows},
                                     CU_TENSOR_MAP_SWIZZLE_128B);
  params.num_n_tiles = ceil_div(dgrad.n, Shape::kClusterN * Shape::kBlockN);
  params.num_k_tiles = ceil_div(dgrad.k, kBlockK);
  const Grid grid(num_sms - num_sms % kClusterSize, kClusterSize);
  launch(kernel, grid, 32 * Shape::kNumWarps, sizeof(SharedMemory<Shape>), stream, params);
}

}  // namespace

void hopper_dgrad(const Dgrad& dgrad, int num_sms, Stream stream) {
  if (dgrad.rows.order) launch_dgrad<Gathered>(dgrad, num_sms, stream);
  else launch_dgrad<Contiguous>(dgrad, num_sms, stream);
}

}  // namespace moe
