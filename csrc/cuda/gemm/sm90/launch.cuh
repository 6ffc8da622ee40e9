// Launches the Hopper GEMM: makes its tensor maps, and divides shared memory into stages.
#pragma once
#include <algorithm>

#include "kernel.cuh"
#include "mainloop_blockwise.cuh"
#include "mainloop_dequant.cuh"
#include "mainloop_plain.cuh"
#include "mainloop_promoted.cuh"
#include "tma.cuh"

namespace moe {

constexpr int kLeadKTiles = 5;  // before a tile's end, which cover the scheduler's two trips to L2
constexpr int kBoxTokens = 32;

// The axes are bytes, 8 quads, a quad's neighbouring rows, sets of 8 quads, and experts. Their order gives shared
// memory the order of rows that pipeline.cuh describes.
template <class MainLoop>
CUtensorMap tensor_map_of_values(const Gemm& gemm) {
  const Weights& w = gemm.w;
  const cuuint64_t neighbours = has_halves(gemm) ? 2 : 4;
  const cuuint64_t stride = w.row_stride;
  const cuuint64_t row_bytes = cuuint64_t(w.k) * MainLoop::kRowBytes / MainLoop::kBlockK;
  return make_tensor_map<5>(w.values, 1, {row_bytes, 8, neighbours, w.n / (8 * neighbours), cuuint64_t(w.num_experts)},
                            {neighbours * stride, stride, 8 * neighbours * stride, cuuint64_t(w.expert_stride)},
                            {MainLoop::kRowBytes, 8, 2, kQuads / 8, 1},
                            MainLoop::kRowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

// Of scales or zero points. A box is the groups of one K tile and N tile, each with its gate rows before its up rows.
inline CUtensorMap tensor_map_of_groups(const Gemm& gemm, const char* data, int element_bytes,
                                        cuuint32_t groups_per_k_tile) {
  const cuuint32_t parts = 1 + has_halves(gemm);
  const cuuint64_t rows = gemm.w.n / parts;
  const cuuint64_t groups = gemm.w.num_groups;
  const cuuint64_t group_bytes = cuuint64_t(gemm.w.n) * element_bytes;
  return make_tensor_map<4>(data, element_bytes, {rows, parts, groups, cuuint64_t(gemm.w.num_experts)},
                            {rows * element_bytes, group_bytes, groups * group_bytes},
                            {kBlockN / parts, parts, groups_per_k_tile, 1}, CU_TENSOR_MAP_SWIZZLE_NONE);
}

// A stage holds the weights, the tokens' panels, the scales and the zero points.
template <class MainLoop>
void lay_out_stages(Params& params) {
  const Gemm& gemm = params.gemm;
  params.scales_offset = kBlockN * MainLoop::kRowBytes + MainLoop::kPanels * params.config.block_m * kPanelBytes;
  int bytes = params.scales_offset;
  if (MainLoop::kHasBlocks) bytes += sizeof(BlockScales);
  if (MainLoop::kScaleBytes && gemm.w.group_scales) {
    params.scales = tensor_map_of_groups(gemm, gemm.w.group_scales, MainLoop::kScaleBytes, params.groups_per_k_tile);
    bytes += params.groups_per_k_tile * kBlockN * MainLoop::kScaleBytes;
  }
  params.zeros_offset = bytes;
  if (gemm.w.zeros) {
    params.zeros = tensor_map_of_groups(gemm, gemm.w.zeros, 1, params.groups_per_k_tile);
    bytes += params.groups_per_k_tile * kBlockN;
  }
  params.stage_bytes = ceil_div(bytes, alignof(SharedHeader)) * alignof(SharedHeader);
  params.num_stages = std::min<int>((kMaxSharedBytes - sizeof(SharedHeader)) / params.stage_bytes, kMaxStages);
}

template <class MainLoop>
void launch_gemm(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream) {
  // The tile scheduler relies on the handshake with which a cluster's blocks share their weights.
  if (config.cluster_size > 1 && !MainLoop::kMayCluster)
    throw std::logic_error("this main loop cannot run in clusters");
  if (gemm.split_k > 1 && !MainLoop::kMaySplitK) throw std::logic_error("this main loop cannot split K");
  const auto kernel = gemm_kernel<MainLoop>;
  // This also makes the device's context current, which a tensor map needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes));
  const Weights& w = gemm.w;
  Params params{tensor_map_of_values<MainLoop>(gemm), {}, {}, {}, gemm, table, config};
  params.num_n_tiles = ceil_div(w.n, kBlockN);
  params.num_k_tiles = ceil_div(w.k, MainLoop::kBlockK);
  params.request_k_tile = std::max(params.num_k_tiles - kLeadKTiles, 0);
  params.groups_per_k_tile = std::max(MainLoop::kBlockK >> w.group_shift, 1);
  params.has_scale_or_bias =
      w.row_scales || w.bias.data || is_weighted(gemm) || MainLoop::kHasTokenScales || MainLoop::kSumScale != 1.f;
  const cuuint64_t input_row_bytes = w.k * sizeof(typename MainLoop::Input);
  params.input_vectors = input_row_bytes / 16;
  if (!gathers(gemm)) {
    params.box_tokens = std::min(config.block_m, kBoxTokens);
    const cuuint64_t pitch = input_row_bytes * gemm.split_k;
    params.inputs = make_tensor_map<2>(gemm.input, 1, {pitch, cuuint64_t(gemm.num_input_rows)}, {pitch},
                                       {kPanelBytes, cuuint32_t(params.box_tokens)}, CU_TENSOR_MAP_SWIZZLE_128B);
  }
  lay_out_stages<MainLoop>(params);
  const int shared_bytes = sizeof(SharedHeader) + params.num_stages * params.stage_bytes;
  launch(kernel, Grid(config.num_blocks, config.cluster_size), kNumThreads, shared_bytes, stream, params);
}

template <class T>
void launch_gemm_of_type(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream) {
  with_format<T>(gemm.w, [&](auto format) {
    using Format = decltype(format);
    using enum sm90::MainLoop;
    if constexpr (Format::kBits == 16) launch_gemm<PlainMainLoop<T, T>>(gemm, table, config, stream);
    else if (config.main_loop == kDequant) launch_gemm<DequantMainLoop<Format>>(gemm, table, config, stream);
    else if (config.main_loop == kPlain) launch_gemm<PlainMainLoop<T, int8_t>>(gemm, table, config, stream);
    else if (config.main_loop == kBlockwise) launch_gemm<BlockwiseMainLoop<T>>(gemm, table, config, stream);
    else launch_gemm<PromotedMainLoop<T>>(gemm, table, config, stream);
  });
}

}  // namespace moe
