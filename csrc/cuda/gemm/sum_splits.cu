// The end of a dense GEMM whose blocks have split K:
//
//   output[token] = activation(row scale * sum over the splits of partial_sums[split, token] + bias)
//
// A thread takes one quad of a token (see block_tile.cuh), and adds the splits in their order.
#include "block_tile.cuh"

namespace moe {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_splits_kernel(const __grid_constant__ Gemm gemm, const float* partial_sums, int split_k) {
  pdl_launch_dependents();
  const Weights& w = gemm.w;
  const int token = blockIdx.x;
  const int num_quads = w.n / 4;
  const int own_quad = blockIdx.y * kThreads + threadIdx.x;
  const int quad = min(own_quad, num_quads - 1);
  const int pair_rows[] = {weight_row(gemm, 0, quad, 0), weight_row(gemm, 0, quad, 1)};
  float scales[4];
  float biases[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = pair_rows[i / 2] + i % 2;
    scales[i] = w.row_scales ? __ldcg(w.row_scales + row) : 1.f;
    biases[i] = w.bias.data ? read(w.bias, row) : 0.f;
  }
  pdl_wait();

  float2 parts[kMaxSplitK][2];
#pragma unroll
  for (int split = 0; split < kMaxSplitK; ++split) {
    const float* const row = partial_sums + (size_t(split) * gemm.num_input_rows + token) * w.n;
    for (int pair = 0; pair < 2; ++pair)
      parts[split][pair] = split < split_k ? __ldcg(reinterpret_cast<const float2*>(row + pair_rows[pair])) : float2{};
  }
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (const auto& part : parts) sums[i] += i % 2 ? part[i / 2].y : part[i / 2].x;
    sums[i] = fmaf(sums[i], scales[i], biases[i]);
    if (is_relu2(gemm)) sums[i] = relu2(sums[i]);
  }

  if (own_quad >= num_quads) return;
  const size_t index = size_t(token) * num_quads + quad;
  if (!is_gated(gemm)) {
    reinterpret_cast<uint2*>(gemm.output)[index] = {pack<T>(sums[0], sums[1]), pack<T>(sums[2], sums[3])};
    return;
  }
  const FittedActivation& activation = gemm.epilogue.activation;
  const float first = gate(activation, sums[0], activation.interleaved ? sums[1] : sums[2]);
  const float second = gate(activation, activation.interleaved ? sums[2] : sums[1], sums[3]);
  reinterpret_cast<uint32_t*>(gemm.output)[index] = pack<T>(first, second);
}

}  // namespace

void sum_splits(const Gemm& gemm, const float* partial_sums, int split_k, Stream stream) {
  const auto kernel = gemm.dtype == DType::kBf16 ? sum_splits_kernel<bf16> : sum_splits_kernel<half>;
  const dim3 grid(gemm.num_input_rows, ceil_div(gemm.w.n / 4, kThreads));
  launch(kernel, grid, kThreads, 0, stream, gemm, partial_sums, split_k);
}

}  // namespace moe
