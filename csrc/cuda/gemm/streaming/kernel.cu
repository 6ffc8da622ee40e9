// The grouped GEMM for few rows of each expert, where reading the weights once is all the work:
//
//   output[rows of an M tile, N] = epilogue(input[their sources, K] @ weights[expert, N, K]^T)
//
//                        K tiles of 128 bytes
//                      +----+----+----+----+--
//   N tile, 16 rows    | z0 | z1 | z0 | z1 |      warp y0      A block takes an M tile of up to 8 or 32 rows, and a
//                      +----+----+----+----+--                 range of N tiles. Its warps along y take N tiles in
//                      | z0 | z1 | z0 | z1 |      warp y1      turn. Those along z split K, and also take tiles in
//                      +----+----+----+----+--                 turn, because memory is faster when long pieces of a
//                      | z0 | z1 | z0 | z1 |      warp y0      row are read at once.
//
// The ranges may follow the routing, but the split of K, and so a row's bits, does not.
#include <algorithm>

#include "epilogue.cuh"
#include "mainloop.cuh"

namespace moe::streaming {
namespace {

// The block starts to copy `bytes` of each token, from byte `first`. Past the end of a row they are zeros.
__device__ inline void stage_input(const Gemm& gemm, const MTile& tile, uint32_t to, unsigned first, unsigned bytes) {
  const unsigned row_bytes = 2 * gemm.w.k;
#pragma unroll 1
  for (unsigned token = threadIdx.y; token < tile.count; token += blockDim.y) {
    const char* from = row_at(gemm.input + first, __shfl_sync(kAllLanes, tile.source, token), row_bytes);
    const uint32_t row = to + token * bytes;
    const uint32_t swizzle = swizzle_of(token);
#pragma unroll 1
    for (unsigned at = 512 * threadIdx.z + 16 * lane_id(); at < bytes; at += 512 * blockDim.z)
      copy_vector(row + (at ^ swizzle), from + at, first + at < row_bytes);
  }
  commit_copies();
}

// An M tile has up to kMmas groups of 8 tokens. N tiles vary fastest in the grid, so that blocks whose scales share a
// cache line run together.
template <class Format, int kMmas>
__global__ void __launch_bounds__(32 * kMaxWarps, kMmas == 1 ? 3 : 2)
    streaming_kernel(const __grid_constant__ Params params) {
  if constexpr (is_compiled<typename Format::T>()) {
    extern __shared__ __align__(128) char memory[];
    using Loop = MainLoop<Format>;
    static_assert(Loop::kStageBytes <= kMaxStageBytes, "the planner counts on this");
    constexpr unsigned kTokenBytes = 2 * Loop::kTileK;
    constexpr bool kSkipsEmptyHalf = kMmas == 1 && Format::kScaleBytes == 1;  // FP4 is dear to dequantise
    const Gemm& gemm = params.gemm;
    const bool awaits_input = gemm.dependency == Dependency::kInput;
    if (gemm.dependency == Dependency::kEverything) pdl_wait();
    if (!awaits_input) pdl_launch_dependents();

    BlockRange range{int(blockIdx.z * gridDim.y + blockIdx.y), int(blockIdx.x), int(gridDim.x)};
    const bool is_listed = kMmas > 1 || !params.is_unsorted;
    const MTile tile = is_listed ? listed_tile(params, range.m_tile) : unsorted_tile(params, range);
    if (tile.count == 0) {
      if (range.m_tile == 0) pdl_wait();
      return;
    }

    const int first_n_tile = range.first_n_tile(params) + threadIdx.y;
    const int end_n_tile = range.first_n_tile(params, 1);
    const uint32_t base = address_of(memory);
    const uint32_t warp = threadIdx.z * blockDim.y + threadIdx.y;
    Loop loop(params, tile.expert, first_n_tile, end_n_tile, base + warp * kNumStages * Loop::kStageBytes);
    loop.refill();
    Epilogue<Format, kMmas> epilogue(params, tile, base + params.split_k_offset);

    // A window is the bytes of each token that are staged at once. If that is all of them, they serve every N tile.
    const unsigned stride = 2 * params.k_stride;
    const unsigned bytes = params.k_tiles * stride;
    unsigned window = bytes;
    if (tile.count * params.k_tiles > params.staged_k_tiles)
      window = unsigned(params.staged_k_tiles) / tile.count * stride;
    auto stage = [&](unsigned start) { stage_input(gemm, tile, base + params.input_offset, start, window); };
    const uint32_t staged = base + params.input_offset + threadIdx.z * kTokenBytes;
    uint32_t tokens[kMmas];
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      const unsigned token = min(kMmaTokens * mma + loop.own_token(), tile.count - 1);
      tokens[mma] = settled(staged + token * window + loop.own_offset());
    }
    const int last_half = settled(2 * gemm.w.k - threadIdx.z * kTokenBytes - kTokenBytes / 2);

    // Copies end in order, so an input that is ready goes ahead of the second K tile. A kernel that awaits its input
    // lets the next start only after that, or the next one's blocks would take the room of its own.
    if (!awaits_input) stage(0);
    loop.refill();
    if (awaits_input) {
      pdl_wait();
      pdl_launch_dependents();
      stage(0);
      commit_copies();
    }
    wait_for_copies<1>();
    __syncthreads();

    // All warps make the same number of rounds, because they meet at barriers.
    const int end_of_rounds = end_n_tile + threadIdx.y;
#pragma unroll 1
    for (int n_tile = first_n_tile; n_tile < end_of_rounds; n_tile += blockDim.y) {
      const bool has_tile = n_tile < end_n_tile;
      const bool has_row_terms = params.has_row_terms && has_tile;
      if (has_row_terms) epilogue.load_row_terms(n_tile);
      float acc[kMmas][4] = {};
#pragma unroll 1
      for (unsigned start = 0; start < bytes; start += window) {
        if (window < bytes && (start || n_tile != first_n_tile)) {
          __syncthreads();
          stage(start);
          wait_for_copies<0>();
          __syncthreads();
        }
        const unsigned end = has_tile ? min(window, bytes - start) : 0;
#pragma unroll 1
        for (unsigned at = 0; at < end; at += stride) {
          loop.wait_for_stage();
          if (kSkipsEmptyHalf && int(start + at) >= last_half) loop.template multiply<1, 2>(tokens, at, acc);
          else if (kMmas == 1 || tile.count <= kMmaTokens) loop.template multiply<1>(tokens, at, acc);
          else if (tile.count <= 2 * kMmaTokens) loop.template multiply<(kMmas + 1) / 2>(tokens, at, acc);
          else loop.template multiply<kMmas>(tokens, at, acc);
          __syncwarp();
          loop.refill();
        }
      }
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        if (mma > 0 && kMmaTokens * mma >= tile.count) break;
        epilogue.scale(mma, has_row_terms, acc[mma]);
        if (blockDim.z > 1) epilogue.reduce_split_k(acc[mma]);
        if (threadIdx.z == 0 && has_tile) epilogue.store(n_tile, mma, acc[mma]);
      }
    }
    if (gemm.dependency == Dependency::kNothing && is_first_block()) pdl_wait();
  }
}

template <class Format>
void launch_streaming(const Gemm& gemm, const TopK& topk, const TileTable& table, const Config& config, Stream stream) {
  using Loop = MainLoop<Format>;
  const Weights& w = gemm.w;
  const int all_k_tiles = ceil_div(w.k, Loop::kTileK);
  const int k_tiles = ceil_div(all_k_tiles, config.split_k);
  const int split_k = ceil_div(all_k_tiles, k_tiles);  // no split is empty
  const int warps = config.warps_n * split_k;

  Params params{gemm, topk, table, WarpTiles::of(gemm)};
  params.n_tiles = w.n / kWarpN;
  params.max_blocks_n = config.blocks_n;
  params.k_tiles = k_tiles;
  params.staged_k_tiles = config.staged_k_tiles;
  params.k_stride = split_k * Loop::kTileK;
  params.k_stride_bytes = split_k * kTileBytes;
  params.last_k = (k_tiles - 1) * params.k_stride;
  params.round_rows = config.warps_n * params.warp_tiles.tile_stride;
  params.round_bytes = params.round_rows * w.row_stride - (k_tiles - 1) * params.k_stride_bytes;
  params.group_stride = w.n / 8;
  params.expert_scales = Format::kHasBlocks ? ceil_div(w.n, kFp8Block) : w.num_groups * params.group_stride;
  params.last_input = w.k - 1;
  params.output_pitch = 2 * output_width(gemm);
  params.input_offset = warps * kNumStages * Loop::kStageBytes;
  params.split_k_offset = params.input_offset + split_k * config.staged_k_tiles * 2 * Loop::kTileK;
  params.split_k_bytes = split_k > 1 ? warps * kSplitKBytes / 2 : 0;
  params.is_unsorted = config.unsorted_blocks > 0;
  params.has_row_terms = w.row_scales || w.bias.data;
  params.has_scales = w.group_scales;
  params.has_zeros = w.zeros;

  const int grid_y = std::min(table.max_tiles, 1 << 15);
  const dim3 listed_grid(config.blocks_n, grid_y, ceil_div(table.max_tiles, grid_y));
  const int shared_bytes = params.split_k_offset + 2 * params.split_k_bytes;
  const auto kernel =
      table.block_m == kMmaTokens ? streaming_kernel<Format, 1> : streaming_kernel<Format, kMaxBlockM / kMmaTokens>;
  if (shared_bytes > 48 << 10)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.max_shared_bytes));
  launch(kernel, params.is_unsorted ? dim3(config.unsorted_blocks) : listed_grid, dim3(32, config.warps_n, split_k),
         shared_bytes, stream, params);
}

}  // namespace
}  // namespace moe::streaming

void moe::streaming_gemm(const Gemm& gemm, const TopK& topk, const TileTable& table, const streaming::Config& config,
                         Stream stream) {
  with_format(gemm,
              [&](auto format) { streaming::launch_streaming<decltype(format)>(gemm, topk, table, config, stream); });
}
