// A token or two, as two launches with no sort and no combine. Weights go from memory straight to registers.
//
// A block takes a strip. In the first projection that is one slot's, and the warps along y split the inputs. In the
// second it is one token's, and the warps along z take its slots. The second loads weights while the first still runs.
#include "cuda/common/rows.cuh"
#include "cuda/common/shared_memory.cuh"
#include "mainloop.cuh"

namespace moe::streaming {
namespace {

struct Job {
  Gemm gemm;
  TopK slots;
  Strips strips;
  int span;                             // the inputs of a warp
  unsigned expert_scales, group_apart;  // as Batch counts them
};

// A warp's part of the result for row 2g + t % 2 of the strip.
template <class Format, int kUnits, bool kLoops>
__device__ inline float multiply_span(const Job& job, unsigned strip, unsigned slot, unsigned source) {
  using Work = Batch<Format, kUnits>;
  const Gemm& gemm = job.gemm;
  const Weights& w = gemm.w;
  const unsigned lane = lane_id(), row = job.strips.row(strip, lane / 4 * 2);
  unsigned k = threadIdx.y * job.span;
  const unsigned end = min(k + job.span, w.k);
  const char* values = row_at(w.values + (k / Work::kChunkInputs + lane % 4) * 16, row, w.row_stride);
  const char* input = row_at(gemm.input + 2 * (k + Work::own_input()), source, 2 * w.k);

  if (gemm.dependency == Dependency::kEverything) pdl_wait();
  if (!kLoops) pdl_launch_dependents();
  const int expert = gemm.layout == RowLayout::kDense ? 0 : expert_of(job.slots, id_of(job.slots, slot));
  if (expert < 0) return pdl_wait(), 0.f;  // `out` may be the first projection's input

  const unsigned index = expert * unsigned(w.n) + row + lane % 2;
  const unsigned first_scale =
      expert * job.expert_scales + (Format::kHasBlocks ? row / kFp8Block * w.num_groups : row / 2);
  values += unsigned(expert) * w.expert_stride;
  uint32_t weight = 0, bias = 0;
  float scale = 1.f;
  float2 sums{};
#pragma unroll 1
  do {
    Work batch{w, min(int(end - k), Work::kInputs)};
    batch.load_codes(values);
    if (Format::kScaleBytes) batch.load_factors(k, first_scale, job.group_apart);
    if (is_weighted(gemm)) weight = read_bits(job.slots.weights, slot);
    if (Format::kBits < 16 && w.row_scales) scale = __ldcg(w.row_scales + index);
    if (w.bias.data && threadIdx.y == 0) bias = read_bits(w.bias, index);
    if (gemm.dependency == Dependency::kInput) pdl_wait();
    batch.load_inputs(input);
    if (kLoops) pdl_launch_dependents();
    batch.multiply(sums);
    k += Work::kInputs, values += Work::kBytes, input += 2 * Work::kInputs;
  } while (kLoops && k < end);

  float sum = (lane % 2 ? sums.y : sums.x) + __shfl_xor_sync(kAllLanes, lane % 2 ? sums.x : sums.y, 1);
  sum += __shfl_xor_sync(kAllLanes, sum, 2);
  const float factor = is_weighted(gemm) ? widen(weight, job.slots.weights.dtype) : 1.f,
              offset = widen(bias, w.bias.dtype);
  return fmaf(sum * Format::kSumScale * factor, scale, weights_bias(gemm) ? offset * factor : offset);
}

// Output i, where lane r holds row r of the strip.
__device__ inline float activate(const Gemm& gemm, float sum, unsigned i) {
  if (!is_gated(gemm)) return is_relu2(gemm) ? relu2(sum) : sum;
  const unsigned of_gate = has_halves(gemm) ? i : 2 * i, of_up = of_gate + (has_halves(gemm) ? 8 : 1);
  return gate(gemm.epilogue.activation, __shfl_sync(kAllLanes, sum, of_gate), __shfl_sync(kAllLanes, sum, of_up));
}

// How many warps a multiprocessor has registers for, if the kernel is not to spill.
template <class Format, int kUnits, bool kLoops>
constexpr int most_warps() {
  if (kUnits == 2 || Format::kBits == 16) return 32;
  if (kLoops) return gemv::max_warps(Format::kBits);
  return Format::kBits == 8 ? 32 : Format::kScalesSums ? 28 : 24;
}

// Slots vary fastest in the grid, so those that share an expert read a strip together, and only one from memory.
template <class Format, int kUnits, bool kLoops>
__global__ void __launch_bounds__(32 * most_warps<Format, kUnits, kLoops>())
    direct_kernel(const __grid_constant__ Job job) {
  using T = typename Format::T;
  if constexpr (is_compiled<T>()) {
    __shared__ float parts[32][kStripRows];
    const Gemm& gemm = job.gemm;
    const unsigned lane = lane_id(), warp = threadIdx.z * blockDim.y + threadIdx.y, strip = blockIdx.z;
    const unsigned token = blockIdx.y, slot = token * job.slots.top_k + blockIdx.x + threadIdx.z;
    const float part = multiply_span<Format, kUnits, kLoops>(job, strip, slot, gathers(gemm) ? token : slot);
    if (lane % 4 < 2) parts[warp][lane / 4 * 2 + lane % 2] = part;
    __syncthreads();
    if (warp > 0) return;

    float sum = 0.f;  // two lanes share a row
#pragma unroll
    for (unsigned i = 0; i < 32; i += 2) {
      const unsigned other = i + lane / kStripRows;
      if (other < blockDim.y * blockDim.z) sum += parts[other][lane % kStripRows];
    }
    const T result = activate(gemm, sum + __shfl_xor_sync(kAllLanes, sum, kStripRows), lane);
    const unsigned outputs = kStripRows >> is_gated(gemm);
    T* row = reinterpret_cast<T*>(row_at(gemm.output, gemm.epilogue.combines ? token : slot, 2 * output_width(gemm)));
    if (lane < outputs) row[strip * outputs + lane] = result;
  }
}

template <class Format>
void project(const Gemm& gemm, const TopK& slots, int span, Stream stream) {
  const Weights& w = gemm.w;
  Job job{gemm, slots, Strips::of(gemm), span};
  job.group_apart = Format::kHasBlocks ? 1 : w.n / 2;
  job.expert_scales = w.num_groups * (Format::kHasBlocks ? ceil_div(w.n, kFp8Block) : job.group_apart);
  const int together = gemm.epilogue.combines ? slots.top_k : 1;
  const dim3 grid(slots.top_k / together, slots.tokens, w.n / kStripRows), block(32, ceil_div(w.k, job.span), together);
  auto kernel = direct_kernel<Format, 4, true>;  // the shorter forms have more warps, and so more loads in flight
  if (span <= Batch<Format, 4>::kInputs) kernel = direct_kernel<Format, 4, false>;
  if (span <= Batch<Format, 2>::kInputs) kernel = direct_kernel<Format, 2, false>;
  launch(kernel, grid, block, 0, stream, job);
}

}  // namespace
}  // namespace moe::streaming

void moe::gemv_gemm(const Gemm& gemm, const TopK& slots, const gemv::Config& config, Stream stream) {
  with_format(gemm,
              [&](auto format) { streaming::project<decltype(format)>(gemm, slots, config.k_per_split, stream); });
}
