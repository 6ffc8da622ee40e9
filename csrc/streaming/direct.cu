// A handful of slots, as two launches with no sort and no combine.
//
//   first projection:   a block is one strip of one slot, and its warps split the inputs;
//   second projection:  a block is one strip of one token, and its warps split the slots too, so the top-k sum is local.
//
// The second starts early and loads its weights while the first still runs. Slots vary fastest in the grid, so those
// that share an expert read a strip at the same time, and only one of them reads it from memory.
#include "strip.cuh"

namespace moe {
namespace {

#ifdef MOE_TRACE
__constant__ long long* trace_buffer;
__shared__ long long stamps[6];
#define TRACE(i) if (warp == 0) { long long t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t) :: "memory"); stamps[i] = t; }
#else
#define TRACE(i)
#endif
constexpr int kMaxWarps = MOE_WARPS;

template <class Format>
struct Own {  // a warp's shared memory
  uint4 inputs[Strip<Format>::kBatchVectors];
  StripFactors factors;
};

template <class Format>
__global__ void __launch_bounds__(32 * kMaxWarps) direct_kernel(Projection p, Slots s, int span, int ahead) {
  using T = typename Format::T;
  using Rows = Strip<Format>;
  if constexpr (is_compiled<T>()) {
    extern __shared__ uint4 staged[];
    __shared__ float partial[kMaxWarps][kStripRows];
    const unsigned lane = lane_id(), warp = threadIdx.z * blockDim.y + threadIdx.y, strip = blockIdx.z;
    const unsigned token = blockIdx.y, slot = token * s.top_k + blockIdx.x + threadIdx.z;
    const unsigned own_row = lane / 4 * 2 + lane % 2;  // every column holds the same token, so each lane has both its rows
    unsigned k = threadIdx.y * span;
    const unsigned end = min(k + span, p.w.columns);
    const T* input = settled(reinterpret_cast<const T*>(p.input) + size_t(is_first(p) ? token : slot) * unsigned(p.w.columns));
    Own<Format>& own = reinterpret_cast<Own<Format>*>(staged)[warp];

    TRACE(0)
    if (is_first(p)) wait_for_previous_kernel();
    if (!(ahead & 4)) let_next_kernel_start();
    TRACE(1)
    const int expert = expert_of(s, id_of(s, slot));
    const uint32_t weight = p.weighted ? read_bits(s.weights, slot) : 0;
    float result = 0.f;
    if (expert >= 0) {
      Rows rows(p, expert, strip, own.factors);
      const RowTerms<Format> terms(p.w, expert, row_of(p, strip, own_row), threadIdx.y == 0);
      float sums[1][4] = {};
#pragma unroll 1
      do {
        rows.load(p.w, k, end);
        if (ahead & 1) rows.prefetch(p.w, k + Rows::kBatchInputs, end);
        if (!(ahead & 2) || !is_first(p)) wait_for_previous_kernel();
        if (ahead & 4) let_next_kernel_start();
        Rows::stage(own.inputs, input, k, end);
        TRACE(2)
        wait_for_copies();
        TRACE(3)
        __syncwarp();
        rows.multiply(p.w, end - k, own.inputs, 0, sums);
        __syncwarp();
      } while ((k += Rows::kBatchInputs) < end);
      result = terms.apply(p, lane % 2 ? sums[0][2] : sums[0][0], p.weighted ? widen(weight, s.weights.dtype) : 1.f);
    } else {
      wait_for_previous_kernel();  // `out` may be the first projection's input
    }
    TRACE(4)
    if (lane % 4 < 2) partial[warp][own_row] = result;
    __syncthreads();

    const int outputs = kStripRows >> is_gated(p), warps = blockDim.y * blockDim.z;
    if (warp > 0) return;
    float total = 0.f;  // two lanes share a row
#pragma unroll 4
    for (int i = lane / kStripRows; i < warps; i += 2) total += partial[i][lane % kStripRows];
    total += __shfl_xor_sync(kAllLanes, total, kStripRows);
    const float value = finish(p, lane & (outputs - 1), [&](int row) { return __shfl_sync(kAllLanes, total, row); });
#ifdef MOE_TRACE
    TRACE(5)
    if (lane == 0 && trace_buffer) { unsigned sm; asm("mov.u32 %0, %smid;" : "=r"(sm)); long long* to = trace_buffer + 8 + 8 * atomicAdd((int*)trace_buffer, 1); for (int i = 0; i < 6; ++i) to[i] = stamps[i]; to[6] = sm; to[7] = is_first(p); }
#endif
    if (lane < outputs) reinterpret_cast<T*>(p.output)[size_t(is_first(p) ? slot : token) * output_width(p) + strip * outputs + lane] = value;
  }
}

}  // namespace

#ifdef MOE_TRACE
extern "C" __attribute__((visibility("default"))) void set_trace(long long* p) { cudaMemcpyToSymbol(trace_buffer, &p, 8); }
#endif
void stream_direct(Projection p, Slots slots, int splits, Queue queue) {
  const int ahead = splits >> 8;
  splits &= 255;
  with_format(p, [&](auto format) {
    using Rows = Strip<decltype(format)>;
    const int span = Rows::span(p.w.columns, splits), together = is_first(p) ? 1 : slots.top_k;
    const dim3 grid(slots.top_k / together, slots.tokens, p.w.rows / kStripRows);
    const dim3 block(32, ceil_div(p.w.columns, span), together);
    const int shared_bytes = block.y * block.z * sizeof(Own<decltype(format)>);
    if (shared_bytes > 46 << 10) check(cudaFuncSetAttribute(direct_kernel<decltype(format)>, cudaFuncAttributeMaxDynamicSharedMemorySize, 62 << 10));
    launch(direct_kernel<decltype(format)>, grid, block, shared_bytes, queue, p, slots, span, ahead);
  });
}

}  // namespace moe
