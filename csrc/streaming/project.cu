// One projection where each expert has few tokens, so that reading the weights is all the work.
#include <algorithm>

#include "epilogue.cuh"
#include "ring.cuh"

namespace moe::streaming {
namespace {

#ifdef MOE_TRACE
__constant__ long long* trace_buffer;
__shared__ __align__(128) long long stamps[16];
#define TRACE(i) if (threadIdx.y + threadIdx.z == 0) { long long t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t) :: "memory"); stamps[i] = t; }
#else
#define TRACE(i)
#endif
// Starts to copy `bytes` of each token, from byte `first`. Past the end of a row they are zeros.
__device__ inline void stage_tokens(const Projection& p, const Share& share, uint32_t to, unsigned first, unsigned bytes) {
  const unsigned row_bytes = 2 * p.w.columns;
#pragma unroll 1
  for (unsigned token = threadIdx.y; token < share.count; token += blockDim.y) {
    const char* from = row_at(p.input + first, __shfl_sync(kAllLanes, share.source, token), row_bytes);
    const uint32_t row = to + token * bytes, swizzle = swizzle_of(token);
#pragma unroll 1
    for (unsigned at = 16 * lane_id(); at < bytes; at += 512) copy_vector(row + (at ^ swizzle), from + at, first + at < row_bytes);
  }
  commit_copies();
}

// kColumns is the most that a tile can have. The second projection loads weights while the first still runs.
template <class Format, int kColumns>
__global__ void __launch_bounds__(kColumns == 1 ? 768 : 512, 1) project_kernel(const __grid_constant__ Job job) {
  if constexpr (is_compiled<typename Format::T>()) {
    extern __shared__ __align__(128) char memory[];
    constexpr unsigned kTokenBytes = 2 * Ring<Format>::kStepInputs;  // of a step
    const Projection& p = job.p;
    TRACE(0)
    if (is_first(p)) wait_for_previous_kernel();
    if (is_first(p) && job.cue < 0) let_next_kernel_start();
    TRACE(1)
    const bool is_sorted = kColumns > 1 || job.sorted.runs;
    Share share = is_sorted ? sorted_share(job) : unsorted_share(job);
    if (share.count == 0) return blockIdx.y == 0 ? wait_for_previous_kernel() : void();

    // A window is the bytes of each token that are staged at once. If that is all of them, they serve every round.
    const unsigned bytes = job.steps * kTokenBytes;
    unsigned window = bytes;
    if (share.count * job.steps > job.staged_steps) window = unsigned(job.staged_steps) / share.count * kTokenBytes;
    const uint32_t base = address_of(memory), staged = base + job.tokens_at + threadIdx.z * job.staged_steps * kTokenBytes;
    auto stage = [&](unsigned start) { stage_tokens(p, share, staged, share.split * bytes + start, window); };
    const bool stages_early = is_first(p) && !is_sorted && !(job.debug & 1);  // while the id is on its way
    if (stages_early) stage(0);
    if (!is_sorted) share.expert = expert_of(job.slots, share.expert);

    const int first_strip = share.part * job.rounds * blockDim.y + threadIdx.y;
    const int block_end = first_strip + job.rounds * blockDim.y, end = share.expert < 0 ? 0 : min(block_end, job.strips);
    const unsigned warp = threadIdx.z * blockDim.y + threadIdx.y;
    Ring<Format> ring(job, share, first_strip, end, base + warp * job.stages * Ring<Format>::kStageBytes);
    TRACE(2)
    Epilogue<Format, kColumns> epilogue(job, share, base + job.sums_at);
    uint32_t tokens[kColumns];
#pragma unroll
    for (int n = 0; n < kColumns; ++n) tokens[n] = settled(staged + min(8 * n + ring.own_token(), share.count - 1) * window + ring.own_offset());
    if (!is_first(p)) wait_for_previous_kernel(), let_next_kernel_start();
    TRACE(3)
    if (stages_early) ring.wait_for_stage();
    else stage(0), wait_for_copies<0>();
    __syncthreads();
    TRACE(4)

    int cue = job.cue;
#pragma unroll 1
    for (int strip = first_strip; strip < block_end; strip += blockDim.y) {
      const bool has_terms = job.has_terms && strip < end;
      if (has_terms) epilogue.load_terms(strip);
      float sums[kColumns][4] = {};
#pragma unroll 1
      for (unsigned start = 0; start < bytes; start += window) {
        if (window < bytes && (start || strip != first_strip)) __syncthreads(), stage(start), wait_for_copies<0>(), __syncthreads();
#pragma unroll 1
        for (unsigned at = 0, last = strip < end ? min(window, bytes - start) : 0; at < last; at += kTokenBytes) {
          if (cue-- == 0) let_next_kernel_start();
          ring.wait_for_stage();
          if (kColumns == 1 || share.count <= 8) ring.template multiply<1>(tokens, at, sums);
          else if (share.count <= 16) ring.template multiply<(kColumns + 1) / 2>(tokens, at, sums);
          else ring.template multiply<kColumns>(tokens, at, sums);
          __syncwarp();
          ring.refill();
        }
      }
      TRACE(5)
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        if (n > 0 && 8 * n >= share.count) break;
        epilogue.apply_terms(n, has_terms, sums[n]);
        if (blockDim.z > 1) epilogue.add_splits(sums[n]);
        if (threadIdx.z == 0 && strip < job.strips) epilogue.store(strip, n, sums[n]);
      }
    }
#ifdef MOE_TRACE
    TRACE(6)
    if (threadIdx.x + threadIdx.y + threadIdx.z == 0 && trace_buffer) { unsigned sm; asm("mov.u32 %0, %smid;" : "=r"(sm)); long long* to = trace_buffer + 8 + 8 * atomicAdd((int*)trace_buffer, 1); for (int i = 0; i < 7; ++i) to[i] = stamps[i]; to[7] = 2 * sm + is_first(p); }
#endif
  }
}

template <class Format>
void project(const Projection& p, const Slots& slots, const Sorted& sorted, const StreamPlan& plan, Queue queue) {
  const Weights& w = p.w;
  const int all_steps = ceil_div(w.columns, Ring<Format>::kStepInputs);
  const int together = sorted.runs || is_first(p) ? 1 : slots.top_k;
  Job job{p, slots, sorted, w.rows / kStripRows, plan.rounds, ceil_div(all_steps, plan.splits), plan.staged_steps, plan.stages};
  job.cue = job.rounds * job.steps - plan.lead;
  job.splits = ceil_div(all_steps, job.steps);
  job.inverse_splits = ceil_div(1 << 16, job.splits);
  job.strip_apart = has_halves(p) ? 8 : kStripRows, job.half_apart = has_halves(p) ? w.rows / 2 : 8;
  job.round_rows = plan.strips * job.strip_apart, job.round_bytes = job.round_rows * w.row_bytes - (job.steps - 1) * kStepBytes;
  job.group_apart = w.rows / 8, job.expert_scales = Format::kHasBlocks ? ceil_div(w.rows, kBlockRows) : w.groups * job.group_apart;
  job.last_input = w.columns - 1, job.output_pitch = 2 * output_width(p);
  job.has_terms = w.row_scales || w.bias.data, job.has_scales = w.group_scales, job.has_zeros = w.zeros;
  job.debug = plan.debug;

  const dim3 block(32, plan.strips, job.splits * together);
  const int parts = ceil_div(job.strips, plan.strips * plan.rounds), tiles = std::min(sorted.max_tiles, 1 << 15);
  const dim3 grid = sorted.runs ? dim3(parts, tiles, ceil_div(sorted.max_tiles, tiles)) : dim3(slots.top_k / together, slots.tokens, parts);
  job.tokens_at = block.y * block.z * job.stages * Ring<Format>::kStageBytes;
  job.sums_at = job.tokens_at + block.z * plan.staged_steps * 2 * Ring<Format>::kStepInputs;
  job.sums_bytes = block.z > 1 ? block.y * block.z * 32 * sizeof(float4) : 0;
  const int bytes = job.sums_at + 2 * job.sums_bytes;
  const auto kernel = sorted.capacity <= 8 ? project_kernel<Format, 1> : project_kernel<Format, 4>;
  if (bytes > 48 << 10) check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.most_shared_bytes - 128));
  if (plan.debug & 2) queue.overlaps = false;
  launch(kernel, grid, block, bytes, queue, job);
}

}  // namespace
}  // namespace moe::streaming

#ifdef MOE_TRACE
extern "C" __attribute__((visibility("default"))) void set_trace(long long* p) { cudaMemcpyToSymbol(moe::streaming::trace_buffer, &p, 8); }
#endif
void moe::stream_project(Projection p, Slots slots, Sorted sorted, StreamPlan plan, Queue queue) {
  with_format(p, [&](auto format) { streaming::project<decltype(format)>(p, slots, sorted, plan, queue); });
}
