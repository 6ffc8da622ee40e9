// The grouped GEMM for a token or two, with no sort and no combine. Weights go from memory straight to registers.
//
//   output[pair, N] = epilogue(input[source of the pair, K] @ weights[expert of the pair, N, K]^T)
//
// A block takes an N tile of one pair, and its warps along y split K. With an epilogue that combines, it takes that N
// tile of all of a token's pairs, one for each z, and the output has a row for each token. Pairs vary fastest in the
// grid, so those that share an expert read a tile together, and only one of them from memory.
#include "cuda/common/rows.cuh"
#include "cuda/common/shared_memory.cuh"
#include "mainloop.cuh"

namespace moe::gemv {
namespace {

struct Params {
  Gemm gemm;
  TopK topk;
  WarpTiles warp_tiles;
  int k_per_split;
  unsigned expert_scales;  // both count scales as KTile does
  unsigned group_stride;
};

// A warp's part of the result for row 2g + t % 2 of the N tile, in lane 4g + t.
template <class Format, int kUnits, bool kLoops>
__device__ inline float multiply_split(const Params& params, unsigned n_tile, unsigned pair, unsigned source) {
  using Tile = KTile<Format, kUnits>;
  const Gemm& gemm = params.gemm;
  const Weights& w = gemm.w;
  const bool is_dense = gemm.layout == RowLayout::kDense;
  const unsigned lane = lane_id();
  const unsigned row = params.warp_tiles.row(n_tile, lane / 4 * 2);
  unsigned k = threadIdx.y * params.k_per_split;
  const unsigned end_k = min(k + params.k_per_split, w.k);
  const char* values = row_at(w.values + (k / Tile::kChunkInputs + lane % 4) * 16, row, w.row_stride);
  const char* input = row_at(gemm.input + 2 * (k + Tile::own_input()), source, 2 * w.k);

  if (gemm.dependency == Dependency::kEverything) {
    // A dense GEMM knows its weights at once. L2 stays coherent, so it may fetch them while the last kernel runs.
    const unsigned line_k = k + lane % 2 * Tile::kInputs / 2;
    if (is_dense && line_k < end_k)
      prefetch_to_l2(row_at(w.values + line_k / Tile::kChunkInputs * 16, row + lane / 2 % 2, w.row_stride));
    pdl_wait();
  }
  // A kernel that awaits its input lets the next start only after that, or the next one's blocks would take its room.
  const bool awaits_input = gemm.dependency == Dependency::kInput;
  if (!kLoops && !awaits_input) pdl_launch_dependents();
  const int expert = is_dense ? 0 : expert_of(params.topk, id_of(params.topk, pair));
  if (expert < 0) {
    pdl_wait();  // the output may be the previous kernel's input
    return 0.f;
  }

  const unsigned row_index = expert * unsigned(w.n) + row + lane % 2;
  const unsigned first_scale =
      expert * params.expert_scales + (Format::kHasBlocks ? row / kFp8Block * w.num_groups : row / 2);
  values += unsigned(expert) * w.expert_stride;
  uint32_t weight_bits = 0;
  uint32_t bias_bits = 0;
  float row_scale = 1.f;
  float2 acc{};
#pragma unroll 1
  do {
    Tile tile{w, min(int(end_k - k), Tile::kInputs)};
    tile.load_codes(values);
    if (Format::kScaleBytes) tile.load_quant(k, first_scale, params.group_stride);
    if (is_weighted(gemm)) weight_bits = read_bits(params.topk.weights, pair);
    if (Format::kBits < 16 && w.row_scales) row_scale = __ldcg(w.row_scales + row_index);
    if (w.bias.data && threadIdx.y == 0) bias_bits = read_bits(w.bias, row_index);
    if (awaits_input) pdl_wait();
    tile.load_inputs(input);
    pdl_launch_dependents();
    tile.multiply(acc);
    k += Tile::kInputs;
    values += Tile::kBytes;
    input += 2 * Tile::kInputs;
  } while (kLoops && k < end_k);

  float sum = (lane % 2 ? acc.y : acc.x) + __shfl_xor_sync(kAllLanes, lane % 2 ? acc.x : acc.y, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  const float weight = is_weighted(gemm) ? widen(weight_bits, params.topk.weights.dtype) : 1.f;
  const float bias = widen(bias_bits, w.bias.dtype);
  return fmaf(sum * Format::kSumScale * weight, row_scale, weights_bias(gemm) ? bias * weight : bias);
}

// Output i of the N tile, where lane r holds its row r.
__device__ inline float activate(const Gemm& gemm, float sum, unsigned i) {
  if (!is_gated(gemm)) return is_relu2(gemm) ? relu2(sum) : sum;
  const unsigned gate_lane = has_halves(gemm) ? i : 2 * i;
  const unsigned up_lane = gate_lane + (has_halves(gemm) ? 8 : 1);
  return gate(gemm.epilogue.activation, __shfl_sync(kAllLanes, sum, gate_lane), __shfl_sync(kAllLanes, sum, up_lane));
}

// How many warps an SM has registers for, if the kernel is not to spill. FP8's loop does spill a few, which costs
// less than the block that an SM would lose.
template <class Format, int kUnits, bool kLoops>
constexpr int resident_warps() {
  if (kUnits == 2 || Format::kBits == 16) return 32;
  if (kLoops) return Format::kHasBlocks ? 28 : max_warps(Format::kBits);
  return Format::kBits == 8 ? 32 : Format::kGroupInputs >= 128 ? 28 : 24;
}

template <class Format, int kUnits, bool kLoops>
__global__ void __launch_bounds__(32 * resident_warps<Format, kUnits, kLoops>())
    gemv_kernel(const __grid_constant__ Params params) {
  using T = typename Format::T;

  if constexpr (is_compiled<T>()) {
    __shared__ float parts[32][kWarpN];
    const Gemm& gemm = params.gemm;
    const unsigned lane = lane_id();
    const unsigned warp = threadIdx.z * blockDim.y + threadIdx.y;
    const unsigned n_tile = blockIdx.z;
    const unsigned token = blockIdx.y;
    const unsigned pair = token * params.topk.top_k + blockIdx.x + threadIdx.z;
    float part = multiply_split<Format, kUnits, kLoops>(params, n_tile, pair, gathers(gemm) ? token : pair);
    if (const Addend& addend = gemm.epilogue.addend; addend.rows && warp == 0) {
      const size_t index = size_t(token) * gemm.w.n + n_tile * kWarpN + lane / 4 * 2 + lane % 2;
      part = fmaf(read({addend.rows, gemm.dtype}, index), addend.scales ? __ldcg(addend.scales + token) : 1.f, part);
    }
    if (lane % 4 < 2) parts[warp][lane / 4 * 2 + lane % 2] = part;
    __syncthreads();
    if (warp > 0) return;

    float sum = 0.f;  // two lanes share a row
#pragma unroll
    for (unsigned i = 0; i < 32; i += 2) {
      const unsigned other = i + lane / kWarpN;
      if (other < blockDim.y * blockDim.z) sum += parts[other][lane % kWarpN];
    }
    const T result = activate(gemm, sum + __shfl_xor_sync(kAllLanes, sum, kWarpN), lane);
    const unsigned outputs = kWarpN >> is_gated(gemm);
    T* row = reinterpret_cast<T*>(row_at(gemm.output, gemm.epilogue.combines ? token : pair, 2 * output_width(gemm)));
    if (lane < outputs) row[n_tile * outputs + lane] = result;
    if (gemm.dependency == Dependency::kNothing && is_first_block()) pdl_wait();
  }
}

template <class Format>
void launch_gemv(const Gemm& gemm, const TopK& topk, const Config& config, Stream stream) {
  static_assert(KTile<Format, 4>::kBytes == kTileBytes);
  static_assert(resident_warps<Format, 4, false>() >= max_warps(Format::kBits), "the planner counts on this");
  const Weights& w = gemm.w;
  Params params{gemm, topk, WarpTiles::of(gemm), config.k_per_split};
  params.group_stride = Format::kHasBlocks ? 1 : w.n / 2;
  params.expert_scales = w.num_groups * (Format::kHasBlocks ? ceil_div(w.n, kFp8Block) : params.group_stride);
  const int pairs_in_block = gemm.epilogue.combines ? topk.top_k : 1;
  const dim3 grid(topk.top_k / pairs_in_block, topk.tokens, w.n / kWarpN);
  const dim3 block(32, ceil_div(w.k, config.k_per_split), pairs_in_block);
  // The shorter forms have more warps, and so more loads in flight.
  auto kernel = gemv_kernel<Format, 4, true>;
  if (config.k_per_split <= KTile<Format, 4>::kInputs) kernel = gemv_kernel<Format, 4, false>;
  if (config.k_per_split <= KTile<Format, 2>::kInputs) kernel = gemv_kernel<Format, 2, false>;
  launch(kernel, grid, block, 0, stream, params);
}

}  // namespace
}  // namespace moe::gemv

void moe::gemv_gemm(const Gemm& gemm, const TopK& topk, const gemv::Config& config, Stream stream) {
  with_format(gemm, [&](auto format) { gemv::launch_gemv<decltype(format)>(gemm, topk, config, stream); });
}
