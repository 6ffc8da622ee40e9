// out[token] = the sum of the token's rows of y, in fp32 and in the order of its slots. A thread takes 8 columns.
#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kThreads = 128, kBatch = 8;

// Drops 128 aligned bytes from L2, which then need not write them to memory.
__device__ void discard_line(const void* line) {
#if __CUDA_ARCH__ >= 800
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
#endif
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const uint4* y, int vectors, TopK s, const int* places, bool weighted, bool discards, uint4* out) {
  pdl_launch_dependents();
  // The last tokens come first: each expert wrote their rows last, so they are the likeliest to be in L2 still.
  const int token = s.tokens - 1 - blockIdx.x, column = min(blockIdx.y * kThreads + threadIdx.x, vectors - 1);
  const int lane = threadIdx.x % 32;
  const bool is_inside = blockIdx.y * kThreads + threadIdx.x < vectors;
  float sums[8] = {};
  for (int first = 0; first < s.top_k; first += kBatch) {
    const int slot = token * s.top_k + first + lane;
    const bool is_slot = lane < kBatch && first + lane < s.top_k;
    const int own_place = !is_slot ? -1 : places ? __ldcg(places + slot) : expert_of(s, id_of(s, slot)) < 0 ? -1 : slot;
    const float own_weight = is_slot && weighted ? read(s.weights, slot) : 1.f;
    if (first == 0) pdl_wait();
    uint4 rows[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int place = __shfl_sync(kAllLanes, own_place, j);
      rows[j] = place < 0 ? uint4{} : __ldcs(y + size_t(place) * vectors + column);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (first + j >= s.top_k) break;
      const float weight = __shfl_sync(kAllLanes, own_place < 0 ? 0.f : own_weight, j);
      float values[8];
      unpack<T>(rows[j], values);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    }
    if (!discards) continue;
    const int place = __shfl_sync(kAllLanes, own_place, lane % kBatch);
    __syncwarp();
    if (place >= 0 && is_inside) discard_line(y + size_t(place) * vectors + column / 8 * 8);
  }
  if (is_inside)
    out[size_t(token) * vectors + column] = {pack<T>(sums[0], sums[1]), pack<T>(sums[2], sums[3]),
                                             pack<T>(sums[4], sums[5]), pack<T>(sums[6], sums[7])};
}

}  // namespace

void combine(Floats y, int columns, TopK slots, const int* places, bool weighted, bool discards, char* out,
             Stream stream) {
  const auto kernel = y.dtype == DType::kBf16 ? combine_kernel<bf16> : combine_kernel<half>;
  launch(kernel, dim3(slots.tokens, ceil_div(columns / 8, kThreads)), kThreads, 0, stream,
         static_cast<const uint4*>(y.data), columns / 8, slots, places, weighted, discards,
         reinterpret_cast<uint4*>(out));
}

}  // namespace moe
