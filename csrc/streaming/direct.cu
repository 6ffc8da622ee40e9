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

constexpr int kMaxWarps = MOE_STEPS > 4 ? 16 : 32;

template <class Format>
__global__ void __launch_bounds__(32 * kMaxWarps) direct_kernel(Projection p, Slots s, int span) {
  using T = typename Format::T;
  using Rows = Strip<Format>;
  if constexpr (is_compiled<T>()) {
    extern __shared__ uint4 staged[];
    __shared__ float partial[kMaxWarps][kStripRows];
    const int lane = threadIdx.x, warp = threadIdx.z * blockDim.y + threadIdx.y, strip = blockIdx.y;
    const int slot = blockIdx.x * blockDim.z + threadIdx.z;
    const int own_row = lane / 4 * 2 + lane % 2;  // every column holds the same token, so each lane has both its rows
    int k = threadIdx.y * span;
    const int end = min(k + span, p.w.columns);
    const T* input = reinterpret_cast<const T*>(p.input) + size_t(is_first(p) ? slot / s.top_k : slot) * p.w.columns;
    uint4* own_inputs = staged + warp * Rows::kBatchVectors;

    if (is_first(p)) wait_for_previous_kernel();
    let_next_kernel_start();
    const int expert = expert_of(s, id_of(s, slot));
    float result = 0.f;
    if (expert >= 0) {
      Rows rows(p.w, expert, row_of(p, strip, lane / 4 * 2));
      rows.load(p.w, k, end);
      if (is_first(p)) Rows::stage(own_inputs, input, k, end);
      const RowTerms<Format> terms(p.w, expert, row_of(p, strip, own_row), threadIdx.y == 0);
      const float router_weight = p.weighted ? read(s.weights, slot) : 1.f;
      if (!is_first(p)) wait_for_previous_kernel(), Rows::stage(own_inputs, input, k, end);
      float sums[1][4] = {};
      while (true) {
        wait_for_copies();
        __syncwarp();
        rows.multiply(p.w, end - k, own_inputs, 0, sums);
        if ((k += Rows::kBatchInputs) >= end) break;
        rows.load(p.w, k, end);
        __syncwarp();
        Rows::stage(own_inputs, input, k, end);
      }
      result = terms.apply(p, lane % 2 ? sums[0][2] : sums[0][0], router_weight);
    } else {
      wait_for_previous_kernel();  // `out` may be the first projection's input
    }
    if (lane % 4 < 2) partial[warp][own_row] = result;
    __syncthreads();

    const int outputs = kStripRows >> is_gated(p), warps = blockDim.y * blockDim.z;
    if (warp > 0) return;
    float total = 0.f;  // two lanes share a row
    for (int i = lane / kStripRows; i < warps; i += 2) total += partial[i][lane % kStripRows];
    total += __shfl_xor_sync(kAllLanes, total, kStripRows);
    const float value = finish(p, lane % outputs, [&](int row) { return __shfl_sync(kAllLanes, total, row); });
    if (lane < outputs) reinterpret_cast<T*>(p.output)[size_t(blockIdx.x) * output_width(p) + strip * outputs + lane] = value;
  }
}

}  // namespace

void stream_direct(Projection p, Slots slots, int splits, Queue queue) {
  with_format(p, [&](auto format) {
    using Rows = Strip<decltype(format)>;
    const int span = Rows::span(p.w.columns, splits), together = is_first(p) ? 1 : slots.top_k;
    const dim3 grid(slots.tokens * slots.top_k / together, p.w.rows / kStripRows);
    const dim3 block(32, ceil_div(p.w.columns, span), together);
    const int shared_bytes = block.y * block.z * Rows::kBatchVectors * sizeof(uint4);
    launch(direct_kernel<decltype(format)>, grid, block, shared_bytes, queue, p, slots, span);
  });
}

}  // namespace moe
