// The grouped GEMM for many rows of each expert, on mma.sync and cp.async, for GPUs from Ampere on that lack wgmma:
//
//   output[rows of an M tile, N tile] = epilogue(input[their sources, K] @ weights[expert, N tile, K]^T)
//
//              up to 128 tokens
//            +------------------+
//    32 rows |      warp 0      |     A block takes one tile of 256 weight rows, and all of K or one split of a dense
//            +------------------+     GEMM's. All its threads copy the tokens, which all its warps read.
//            |       ...        |     Each warp copies its own weights. The pipeline has as many stages as fit in
//            +------------------+     99 KB, which is what consumer cards have.
//            |      warp 7      |
//            +------------------+
#include "cuda/gemm/block_epilogue.cuh"
#include "mainloop.cuh"

namespace moe::sm80 {
namespace {

// A thread's part of what the epilogue needs. It loads before the main loop, and waits in registers for a free stage.
struct EpilogueValues {
  float scale;
  uint32_t bias;
  float router_weight = 1.f;
  int pair = 0;

  __device__ EpilogueValues(const Params& params, const Tile& tile) {
    static_assert(kBlockN == 32 * kWarps, "a thread loads the values of one weight row");
    const Gemm& gemm = params.gemm;
    const int row = weight_row(gemm, tile.n_tile, threadIdx.x / 4, threadIdx.x / 2 % 2) + threadIdx.x % 2;
    const size_t index = size_t(tile.expert) * gemm.w.n + min(row, gemm.w.n - 1);
    scale = gemm.w.row_scales ? __ldcg(gemm.w.row_scales + index) : 1.f;
    bias = gemm.w.bias.data ? read_bits(gemm.w.bias, index) : 0;
    if (threadIdx.x >= tile.count) return;
    if (is_weighted(gemm)) router_weight = __ldcg(params.table.row_weights + tile.first_row + threadIdx.x);
    if (gemm.epilogue.saved) pair = __ldcg(params.table.row_to_pair + tile.first_row + threadIdx.x);
  }

  __device__ void store(const Gemm& gemm, float sum_scale, EpilogueParams& shared) const {
    reinterpret_cast<float*>(shared.scales)[threadIdx.x] = scale * sum_scale;
    reinterpret_cast<float*>(shared.biases)[threadIdx.x] = widen(bias, gemm.w.bias.dtype);
    if (threadIdx.x >= kMaxBlockM) return;
    shared.token_factors[threadIdx.x] = weights_bias(gemm) ? float2{1.f, router_weight} : float2{router_weight, 1.f};
    shared.pairs[threadIdx.x] = pair;
  }
};

template <class Format>
__global__ void __launch_bounds__(32 * kWarps, 1) ampere_kernel(const __grid_constant__ Params params) {
#if __CUDA_ARCH__ >= 800
  using Loop = MainLoop<Format>;
  extern __shared__ __align__(128) char memory[];
  pdl_wait();
  pdl_launch_dependents();
  Tile tile = tile_at(params, blockIdx.x, kTokenStep, 0);
  tile.count = __shfl_sync(kAllLanes, tile.count, 0);  // tells the compiler that a warp takes one path
  if (tile.count == 0) return;

  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  const Loop loop(params, tile, warp);
  const EpilogueValues epilogue_values(params, tile);
  const uint32_t first_stage = __shfl_sync(kAllLanes, address_of(memory), 0);
  auto next_of = [&](uint32_t stage) {
    return stage == first_stage + (Loop::kStages - 1) * Loop::kStageBytes ? first_stage : stage + Loop::kStageBytes;
  };
  uint32_t refilled = first_stage;
  auto refill = [&](int k_tile) {
    if (k_tile < params.num_k_tiles) loop.load(refilled, k_tile);
    commit_copies();
  };
#pragma unroll 1
  for (int k_tile = 0; k_tile < Loop::kStages - 1; ++k_tile) {
    refill(k_tile);
    refilled += Loop::kStageBytes;
  }

  // Two warps share each tensor core, and in step they would both leave it idle while they dequantise. A warp's
  // weights are its own, so one of the two dequantises before the block's barrier and the other after it.
  const bool is_early = warp < kWarps / 2 && loop.has_rows;
  float acc[2][64] = {};
#pragma unroll 1
  for (int k_tile = 0; k_tile < params.num_k_tiles; ++k_tile) {
    auto meet_and_refill = [&] {
      named_barrier_sync<32 * kWarps>(1);
      refill(k_tile + Loop::kStages - 1);
    };
    const uint32_t stage = next_of(refilled);
    wait_for_copies<Loop::kStages - 2>();
    __syncwarp();
    if (!is_early) meet_and_refill();
    if (loop.has_rows) {
      const typename Loop::Operands operands = loop.dequantize(stage);
      if (is_early) meet_and_refill();
      loop.multiply(stage, operands, acc);
    }
    refilled = stage;
  }

  // Slower warps may still read the last turn's stage, but no other.
  static_assert(sizeof(EpilogueParams) <= Loop::kStageBytes);
  auto& shared = *reinterpret_cast<EpilogueParams*>(memory + (next_of(refilled) - first_stage));
  epilogue_values.store(params.gemm, Format::kSumScale, shared);
  __syncthreads();
  Epilogue<Loop, true, Params>{acc, params, tile, shared, warp, int(threadIdx.x % 32)}.run();
#endif
}

template <class Format>
void launch_ampere(const Gemm& gemm, const TileTable& table, const Config& config, Stream stream) {
  using Loop = MainLoop<Format>;
  const Weights& w = gemm.w;
  const Params params{
      .gemm = gemm,
      .table = table,
      .config = config,
      .num_n_tiles = ceil_div(w.n, kBlockN),
      .num_k_tiles = ceil_div(w.k, kBlockK),
      .has_scale_or_bias = w.row_scales || w.bias.data || is_weighted(gemm) || Format::kSumScale != 1.f,
  };
  const auto kernel = ampere_kernel<Format>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  launch(kernel, table.max_tiles * params.num_n_tiles, 32 * kWarps, Loop::kStages * Loop::kStageBytes, stream, params);
}

}  // namespace
}  // namespace moe::sm80

void moe::ampere_gemm(const Gemm& gemm, const TileTable& table, const sm80::Config& config, Stream stream) {
  with_format(gemm, [&](auto format) { sm80::launch_ampere<decltype(format)>(gemm, table, config, stream); });
}
