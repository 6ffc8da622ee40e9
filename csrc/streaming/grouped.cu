// Few tokens for each expert, sorted, so that an expert's weights are streamed once for all of its tokens.
//
// A block takes a tile of up to 32 tokens and some strips of the weights, a warp for each. The warps share the staged
// tokens. Where that leaves too few warps, or too long a job for the last blocks, more warps split the inputs, and
// their sums meet in shared memory.
#include <algorithm>

#include "strip.cuh"

namespace moe {
namespace {

constexpr int kMaxWarps = 8;

// In vectors, for a token. The padding puts the two tokens that a quarter warp reads into different banks.
template <class Format>
constexpr int kPitch = Strip<Format>::kBatchVectors + 4;
__host__ __device__ constexpr int sums_pitch(int strips) { return strips * kStripRows + 4; }

template <class Format, int kColumns>
__global__ void __launch_bounds__(32 * kMaxWarps, MOE_BLOCKS)
    grouped_kernel(Projection p, Sorted sorted, int blocks_per_tile, int span, int ahead) {
  using T = typename Format::T;
  using Rows = Strip<Format>;
  if constexpr (is_compiled<T>()) {
    constexpr int kCapacity = 8 * kColumns;
    extern __shared__ uint4 staged[];
    __shared__ StripFactors factors[kMaxWarps];
    const unsigned lane = lane_id(), strips = blockDim.y, split = threadIdx.z;

    if (is_first(p)) wait_for_previous_kernel();
    let_next_kernel_start();
    const Tile tile = tile_of(run_of(sorted, blockIdx.x, blocks_per_tile), blockIdx.x, blocks_per_tile, kCapacity, 8);
    if (tile.count == 0) return blockIdx.x == 0 ? wait_for_previous_kernel() : void();

    // A warp past the last strip repeats it, so that it can keep staging tokens for the others.
    const unsigned strip = min(tile.strip * strips + threadIdx.y, p.w.rows / kStripRows - 1);
    const unsigned start = split * span, end = min(start + span, p.w.columns);
    const int own_place = tile.first_place + min(int(lane), tile.count - 1);
    const int own_source = is_first(p) ? __ldcg(sorted.tokens + own_place) : own_place;
    uint4* inputs = staged + split * kCapacity * kPitch<Format>;
    Rows rows(p, tile.expert, strip, factors[split * strips + threadIdx.y]);

    float sums[kColumns][4] = {};
#pragma unroll 1
    for (unsigned k = start; k < start + span; k += Rows::kBatchInputs) {
      rows.load(p.w, k, end);
      if (ahead) rows.prefetch(p.w, k + Rows::kBatchInputs, end);
      wait_for_previous_kernel();
      __syncthreads();
#pragma unroll 1
      for (int token = threadIdx.y; token < tile.count; token += strips) {
        const unsigned source = __shfl_sync(kAllLanes, own_source, token);
        Rows::stage(inputs + token * kPitch<Format>, reinterpret_cast<const T*>(p.input) + size_t(source) * unsigned(p.w.columns), k, end);
      }
      wait_for_copies();
      __syncthreads();
      // Columns past the tile's last token hold leftovers, which reach only sums that are never stored.
      rows.multiply(p.w, end - k, inputs + lane / 4 * kPitch<Format>, kPitch<Format>, sums);
      __syncwarp();
    }

    const unsigned row = row_of(p, strip, lane / 4 * 2);
    const RowTerms<Format> even(p.w, tile.expert, row, split == 0), odd(p.w, tile.expert, row + 1, split == 0);
    const float own_weight = p.weighted ? __ldcg(sorted.weights + own_place) : 1.f;
    float* partial = reinterpret_cast<float*>(staged);  // [split][token][row]
    const int pitch = sums_pitch(strips);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const int token = i / 2 * 8 + lane % 4 * 2 + i % 2;
      const float weight = __shfl_sync(kAllLanes, own_weight, token);
      *reinterpret_cast<float2*>(partial + (split * kCapacity + token) * pitch + threadIdx.y * kStripRows + lane / 4 * 2) = {
          even.apply(p, sums[i / 2][i % 2], weight), odd.apply(p, sums[i / 2][2 + i % 2], weight)};
    }
    __syncthreads();

    // A warp finishes the strip that it multiplied, for a share of the tokens. Each lane has two outputs.
    const int shift = 3 - is_gated(p), first_output = (lane & ((1 << shift) - 1)) * 2, tokens_at_once = 32 >> shift;
    if (tile.strip * strips + threadIdx.y != strip) return;
    for (int token = split * tokens_at_once + (lane >> shift); token < tile.count; token += blockDim.z * tokens_at_once) {
      auto sum = [&](int i) {
        float total = 0.f;
#pragma unroll 1
        for (int z = 0; z < blockDim.z; ++z) total += partial[(z * kCapacity + token) * pitch + threadIdx.y * kStripRows + i];
        return total;
      };
      T* to = reinterpret_cast<T*>(p.output) + size_t(tile.first_place + token) * output_width(p) + (strip << (shift + 1));
      *reinterpret_cast<uint32_t*>(to + first_output) = pack<T>(finish(p, first_output, sum), finish(p, first_output + 1, sum));
    }
  }
}

}  // namespace

void stream_grouped(Projection p, Sorted sorted, int strips, int splits, Queue queue) {
  const int ahead = splits >> 8;
  splits &= 255;
  with_format(p, [&](auto format) {
    using Format = decltype(format);
    const auto kernel = sorted.capacity == 8    ? grouped_kernel<Format, 1>
                        : sorted.capacity == 16 ? grouped_kernel<Format, 2>
                                                : grouped_kernel<Format, 4>;
    const int span = Strip<Format>::span(p.w.columns, splits), blocks_per_tile = ceil_div(p.w.rows / kStripRows, strips);
    const dim3 block(32, strips, ceil_div(p.w.columns, span));
    const int shared_bytes = block.z * sorted.capacity * std::max(kPitch<Format> * 16, sums_pitch(strips) * 4);
    launch(kernel, sorted.max_tiles * blocks_per_tile, block, shared_bytes, queue, p, sorted, blocks_per_tile, span, ahead);
  });
}

}  // namespace moe
