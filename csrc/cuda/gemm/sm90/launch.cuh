// Picks the Hopper kernel for a format, describes the weights to TMA, and divides shared memory into stages.
#pragma once
#include <algorithm>

#include "kernel.cuh"
#include "mainloop_blockwise.cuh"
#include "mainloop_dequant.cuh"
#include "mainloop_plain.cuh"
#include "tma.cuh"

namespace moe {

constexpr int kSharedBytes = 227 << 10, kLeadSteps = 5, kBoxTokens = 32;

// The axes are bytes, 8 quads, a quad's neighbouring rows, sets of 8 quads, and experts. Their order deals the rows.
template <class Product>
CUtensorMap describe_values(const Gemm& gemm) {
  const cuuint64_t together = has_halves(gemm) ? 2 : 4, row = gemm.w.row_stride;
  const cuuint64_t bytes = cuuint64_t(gemm.w.k) * Product::kRowBytes / Product::kStepInputs;
  return describe<5>(gemm.w.values, 1, {bytes, 8, together, gemm.w.n / (8 * together), cuuint64_t(gemm.w.num_experts)},
                     {together * row, row, 8 * together * row, cuuint64_t(gemm.w.expert_stride)},
                     {Product::kRowBytes, 8, 2, kQuads / 8, 1},
                     Product::kRowBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B);
}

// A box is a step's groups of one strip, each with its gate rows before its up rows.
inline CUtensorMap describe_groups(const Gemm& gemm, const char* data, int element_bytes, cuuint32_t groups_per_step) {
  const cuuint32_t parts = 1 + has_halves(gemm);
  const cuuint64_t rows = gemm.w.n / parts, groups = gemm.w.num_groups, group = cuuint64_t(gemm.w.n) * element_bytes;
  return describe<4>(data, element_bytes, {rows, parts, groups, cuuint64_t(gemm.w.num_experts)},
                     {rows * element_bytes, group, groups * group}, {kBlockN / parts, parts, groups_per_step, 1},
                     CU_TENSOR_MAP_SWIZZLE_NONE);
}

template <class Product>
void project(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream) {
  // The tile scheduler relies on the handshake with which a cluster's blocks share their weights.
  if (config.cluster_size > 1 && !Product::kMayShare) throw std::logic_error("this main loop cannot run in clusters");
  const auto kernel = project_kernel<Product>;
  // This also makes the device's context current, which describing a tensor needs.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  const Weights& w = gemm.w;
  Job job{describe_values<Product>(gemm), {}, {}, {}, gemm, table, config};
  job.strips = ceil_div(w.n, kBlockN);
  job.steps = ceil_div(w.k, Product::kStepInputs);

  job.cue = std::max(job.steps - kLeadSteps, 0);
  job.groups_per_step = std::max(Product::kStepInputs >> w.group_shift, 1);
  job.has_terms =
      w.row_scales || w.bias.data || is_weighted(gemm) || Product::kScalesTokensLast || Product::kSumScale != 1.f;
  const cuuint64_t row = w.k * sizeof(typename Product::Input);
  job.input_vectors = row / 16;

  if (!gathers(gemm)) {
    job.box_tokens = std::min(job.config.block_m, kBoxTokens);
    job.inputs = describe<2>(gemm.input, 1, {row, cuuint64_t(gemm.num_input_rows)}, {row},
                             {kPanelBytes, cuuint32_t(job.box_tokens)}, CU_TENSOR_MAP_SWIZZLE_128B);
  }

  int bytes = job.scales_offset = kBlockN * Product::kRowBytes + Product::kPanels * job.config.block_m * kPanelBytes;
  if (Product::kHasBlocks) bytes += sizeof(BlockScales);
  if (Product::kScaleBytes && w.group_scales) {
    job.scales = describe_groups(gemm, w.group_scales, Product::kScaleBytes, job.groups_per_step);
    bytes += job.groups_per_step * kBlockN * Product::kScaleBytes;
  }
  job.zeros_offset = bytes;
  if (w.zeros) {
    job.zeros = describe_groups(gemm, w.zeros, 1, job.groups_per_step);
    bytes += job.groups_per_step * kBlockN;
  }
  job.stage_bytes = ceil_div(bytes, 1024) * 1024;
  job.stages = std::min<int>((kSharedBytes - sizeof(Header)) / job.stage_bytes, kMaxStages);
  launch(kernel, Grid(config.num_blocks, config.cluster_size), kThreads, sizeof(Header) + job.stages * job.stage_bytes,
         stream, job);
}

template <class T>
void project_in(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream) {
  with_format<T>(gemm.w, [&](auto format) {
    using Format = decltype(format);

    if constexpr (Format::kBits == 16) project<Plain<T, T>>(gemm, table, config, stream);
    else if (config.main_loop == sm90::MainLoop::kDequant) project<Expanded<Format>>(gemm, table, config, stream);
    else if (gemm.w.kind == Kind::kInt8) project<Plain<T, int8_t>>(gemm, table, config, stream);
    else if (config.main_loop == sm90::MainLoop::kBlockwise) project<Blockwise<T>>(gemm, table, config, stream);
    else project<Plain<T, fp8>>(gemm, table, config, stream);
  });
}

}  // namespace moe
