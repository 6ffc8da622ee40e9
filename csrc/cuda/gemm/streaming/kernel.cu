// One projection where each expert has few tokens, so that reading its weights once is all the work.
#include <algorithm>

#include "epilogue.cuh"
#include "mainloop.cuh"

namespace moe::streaming {
namespace {

// The block starts to copy `bytes` of each token, from byte `first`. Past the end of a row they are zeros.
__device__ inline void stage_tokens(const Gemm& gemm, const Tile& tile, uint32_t to, unsigned first, unsigned bytes) {
  const unsigned row_bytes = 2 * gemm.w.k;
#pragma unroll 1
  for (unsigned token = threadIdx.y; token < tile.count; token += blockDim.y) {
    const char* from = row_at(gemm.input + first, __shfl_sync(kAllLanes, tile.source, token), row_bytes);
    const uint32_t row = to + token * bytes, swizzle = swizzle_of(token);
#pragma unroll 1
    for (unsigned at = 512 * threadIdx.z + 16 * lane_id(); at < bytes; at += 512 * blockDim.z)
      copy_vector(row + (at ^ swizzle), from + at, first + at < row_bytes);
  }
  commit_copies();
}

// kColumns is the most that a tile can have. The second projection loads weights while the first still runs.
// Strips vary fastest in the grid, so that blocks whose scales share a cache line run together.
template <class Format, int kColumns>
__global__ void __launch_bounds__(256, kColumns == 1 ? 3 : 2) grouped_kernel(const __grid_constant__ Job job) {
  if constexpr (is_compiled<typename Format::T>()) {
    extern __shared__ __align__(128) char memory[];
    constexpr unsigned kTokenBytes = 2 * Ring<Format>::kStepInputs;           // of a step
    constexpr bool kSkipsHalves = kColumns == 1 && Format::kScaleBytes == 1;  // of a last step: FP4 is dear to expand
    const Gemm& gemm = job.gemm;
    const bool awaits_input = gemm.dependency == Dependency::kInput;
    if (!awaits_input) pdl_wait(), pdl_launch_dependents();
    Share share{int(blockIdx.z * gridDim.y + blockIdx.y), int(blockIdx.x), int(gridDim.x)};
    const Tile tile = kColumns > 1 || !job.is_unsorted ? sorted_tile(job, share.tile) : unsorted_tile(job, share);
    if (tile.count == 0) return share.tile == 0 ? pdl_wait() : void();

    const int first_strip = share.first_strip(job) + threadIdx.y, end = share.first_strip(job, 1);
    const int block_end = end + threadIdx.y;
    const uint32_t base = address_of(memory), warp = threadIdx.z * blockDim.y + threadIdx.y;
    Ring<Format> ring(job, tile.expert, first_strip, end, base + warp * 2 * Ring<Format>::kStageBytes);
    ring.refill();
    Epilogue<Format, kColumns> epilogue(job, tile, base + job.sums_at);

    // A window is the bytes of each token that are staged at once. If that is all of them, they serve every round.
    const unsigned stride = 2 * job.step_inputs, bytes = job.steps * stride;
    unsigned window = bytes;
    if (tile.count * job.steps > job.staged_steps) window = unsigned(job.staged_steps) / tile.count * stride;
    auto stage = [&](unsigned start) { stage_tokens(gemm, tile, base + job.tokens_at, start, window); };
    const uint32_t staged = base + job.tokens_at + threadIdx.z * kTokenBytes;
    uint32_t tokens[kColumns];
#pragma unroll
    for (int n = 0; n < kColumns; ++n)
      tokens[n] =
          settled(staged + min(kColumnTokens * n + ring.own_token(), tile.count - 1) * window + ring.own_offset());
    const int last_half = settled(2 * gemm.w.k - threadIdx.z * kTokenBytes - kTokenBytes / 2);

    // Copies end in order, so the first projection's tokens go ahead of its second step. The second projection lets the
    // next kernel start only after its wait, or that one's blocks would take the room of its own.
    if (!awaits_input) stage(0);
    ring.refill();
    if (awaits_input) pdl_wait(), pdl_launch_dependents(), stage(0), commit_copies();
    wait_for_copies<1>();
    __syncthreads();

#pragma unroll 1
    for (int strip = first_strip; strip < block_end; strip += blockDim.y) {
      const bool has_terms = job.has_terms && strip < end;
      if (has_terms) epilogue.load_terms(strip);
      float sums[kColumns][4] = {};
#pragma unroll 1
      for (unsigned start = 0; start < bytes; start += window) {
        if (window < bytes && (start || strip != first_strip))
          __syncthreads(), stage(start), wait_for_copies<0>(), __syncthreads();
#pragma unroll 1
        for (unsigned at = 0, last = strip < end ? min(window, bytes - start) : 0; at < last; at += stride) {
          ring.wait_for_stage();
          if (kSkipsHalves && int(start + at) >= last_half) ring.template multiply<1, 2>(tokens, at, sums);
          else if (kColumns == 1 || tile.count <= kColumnTokens) ring.template multiply<1>(tokens, at, sums);
          else if (tile.count <= 2 * kColumnTokens) ring.template multiply<(kColumns + 1) / 2>(tokens, at, sums);
          else ring.template multiply<kColumns>(tokens, at, sums);
          __syncwarp();
          ring.refill();
        }
      }
#pragma unroll
      for (int n = 0; n < kColumns; ++n) {
        if (n > 0 && kColumnTokens * n >= tile.count) break;
        epilogue.apply_terms(n, has_terms, sums[n]);
        if (blockDim.z > 1) epilogue.add_splits(sums[n]);
        if (threadIdx.z == 0 && strip < end) epilogue.store(strip, n, sums[n]);
      }
    }
  }
}

template <class Format>
void project(const Gemm& gemm, const TopK& slots, const TileTable& table, const Config& plan, Stream stream) {
  const Weights& w = gemm.w;
  const int all_steps = ceil_div(w.k, Ring<Format>::kStepInputs), steps = ceil_div(all_steps, plan.split_k);
  Job job{gemm, slots, table, Strips::of(gemm), w.n / kStripRows, plan.blocks_n, steps, plan.staged_k_tiles};
  const dim3 block(32, plan.warps_n, ceil_div(all_steps, steps));
  job.step_inputs = block.z * Ring<Format>::kStepInputs, job.step_bytes = block.z * kStepBytes;
  job.last_step = (steps - 1) * job.step_inputs;
  job.round_rows = plan.warps_n * job.layout.apart;
  job.round_bytes = job.round_rows * w.row_stride - (steps - 1) * job.step_bytes;
  job.group_apart = w.n / 8;
  job.expert_scales = Format::kHasBlocks ? ceil_div(w.n, kFp8Block) : w.num_groups * job.group_apart;
  job.last_input = w.k - 1, job.output_pitch = 2 * output_width(gemm);
  job.has_terms = w.row_scales || w.bias.data, job.has_scales = w.group_scales, job.has_zeros = w.zeros;

  const int tiles = std::min(table.max_tiles, 1 << 15);
  job.is_unsorted = plan.unsorted_blocks > 0;
  const dim3 grid =
      !job.is_unsorted ? dim3(plan.blocks_n, tiles, ceil_div(table.max_tiles, tiles)) : dim3(plan.unsorted_blocks);
  job.tokens_at = block.y * block.z * 2 * Ring<Format>::kStageBytes;
  job.sums_at = job.tokens_at + block.z * plan.staged_k_tiles * 2 * Ring<Format>::kStepInputs;
  job.sums_bytes = block.z > 1 ? block.y * block.z * 32 * sizeof(float4) : 0;
  const int bytes = job.sums_at + 2 * job.sums_bytes;
  const auto kernel = table.block_m <= kColumnTokens ? grouped_kernel<Format, 1> : grouped_kernel<Format, 4>;
  if (bytes > 48 << 10)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, plan.max_shared_bytes));
  launch(kernel, grid, block, bytes, stream, job);
}

}  // namespace
}  // namespace moe::streaming

void moe::streaming_gemm(const Gemm& gemm, const TopK& slots, const TileTable& table, const streaming::Config& plan,
                         Stream stream) {
  with_format(gemm, [&](auto format) { streaming::project<decltype(format)>(gemm, slots, table, plan, stream); });
}
