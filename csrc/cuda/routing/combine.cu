// out[token] = the sum of the token's rows of y, in float32 and in the order of its pairs, plus an addend.
//
// A block takes 1,024 columns of a token, and a thread 8 of them. The first lanes of each warp look up the rows.
#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kThreads = 128;
constexpr int kRowsInFlight = 8;

// Drops 128 aligned bytes from L2, which then need not write them to memory.
__device__ void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

__device__ int row_of_pair(const Combine& args, const TopK& topk, int pair) {
  if (args.pair_to_row) return __ldcg(args.pair_to_row + pair);
  return expert_of(topk, id_of(topk, pair)) < 0 ? -1 : pair;
}

template <class T>
__device__ void accumulate(float (&sums)[8], float weight, uint4 vector) {
  float values[8];
  unpack<T>(vector, values);
#pragma unroll
  for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) combine_kernel(Combine args, TopK topk) {
  pdl_launch_dependents();
  const uint4* y = static_cast<const uint4*>(args.y.data);
  const int row_vectors = unsigned(args.columns) / 8;
  // The last tokens come first: each expert wrote their rows last, so they are the likeliest to be in L2 still.
  const int token = topk.tokens - 1 - blockIdx.x;
  const int own_column = blockIdx.y * kThreads + threadIdx.x;
  const int column = min(own_column, row_vectors - 1);
  const bool is_inside = own_column < row_vectors;
  const size_t out_index = size_t(token) * row_vectors + column;
  const int lane = threadIdx.x % 32;
  float sums[8] = {};
  uint4 addend{};
  float addend_scale = 1.f;

  for (int first = 0; first < topk.top_k; first += kRowsInFlight) {
    const int pair = token * topk.top_k + first + lane;
    const bool has_pair = lane < kRowsInFlight && first + lane < topk.top_k;
    const int own_row = has_pair ? row_of_pair(args, topk, pair) : -1;
    const float own_weight = has_pair && args.is_weighted ? read(topk.weights, pair) : 1.f;
    if (first == 0) {
      pdl_wait();
      if (args.addend.rows) addend = __ldcg(reinterpret_cast<const uint4*>(args.addend.rows) + out_index);
      if (args.addend.scales) addend_scale = __ldcg(args.addend.scales + token);
    }
    uint4 vectors[kRowsInFlight];
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      const int row = __shfl_sync(kAllLanes, own_row, j);
      vectors[j] = row < 0 ? uint4{} : __ldcs(y + size_t(row) * row_vectors + column);
    }
#pragma unroll
    for (int j = 0; j < kRowsInFlight; ++j) {
      if (first + j >= topk.top_k) break;
      accumulate<T>(sums, __shfl_sync(kAllLanes, own_row < 0 ? 0.f : own_weight, j), vectors[j]);
    }
    if (!args.discards) continue;
    static_assert(kRowsInFlight * sizeof(uint4) == kLineBytes, "the lanes that read a line discard it in one row each");
    const int row = __shfl_sync(kAllLanes, own_row, lane % kRowsInFlight);
    __syncwarp();
    if (row >= 0 && is_inside) discard_line(y + size_t(row) * row_vectors + column / 8 * 8);
  }
  if (args.addend.rows) accumulate<T>(sums, addend_scale, addend);
  if (is_inside)
    reinterpret_cast<uint4*>(args.out)[out_index] = {pack<T>(sums[0], sums[1]), pack<T>(sums[2], sums[3]),
                                                     pack<T>(sums[4], sums[5]), pack<T>(sums[6], sums[7])};
}

}  // namespace

void combine(const Combine& args, const TopK& topk, Stream stream) {
  const auto kernel = args.y.dtype == DType::kBf16 ? combine_kernel<bf16> : combine_kernel<half>;
  launch(kernel, dim3(topk.tokens, ceil_div(args.columns / 8, kThreads)), kThreads, 0, stream, args, topk);
}

}  // namespace moe
