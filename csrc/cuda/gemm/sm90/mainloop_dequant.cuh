// The weight-only (mixed-input) main loop:
//
//   acc[256 rows, tokens] += dequantize(codes[256, 128]) * input[tokens, 128]^T, for each K tile of 128
//
// Weights are the A operand, which wgmma can take from registers. Each of the two warpgroups has 128 rows, and each
// thread a quad of them. A K tile has four parts of 32 inputs, and one is dequantised while the last one multiplies.
//
// wgmma leaves no room for partial sums, so group scales go to the weights. Before each K tile a warpgroup checks that
// its scales fit T. From the first that does not, it finishes the tile with mma.sync, which scales the sums instead.
// That depends on the weights alone, so a token's bits still do not depend on the others.
#pragma once
#include "cuda/common/mma.cuh"
#include "mainloop.cuh"
#include "weight_reader.cuh"

namespace moe {

template <class Format>
struct DequantMainLoop : MainLoopBase<typename Format::T, typename Format::T, 16 * Format::kBits, 2> {
  using T = typename Format::T;
  static constexpr bool kHasBlocks = Format::kHasBlocks;
  static constexpr bool kSkipsEmptyHalf = true;
  static constexpr bool kMayCluster = false;
  static constexpr bool kMaySplitK = sm90::may_split_k(sm90::MainLoop::kDequant, kHasBlocks);
  static constexpr int kScaleBytes = WeightReader<Format>::kScaleBytes;
  static constexpr int kMinWidth = Format::kBits == 4 ? 8 : 16;
  static constexpr float kSumScale = Format::kSumScale;

  using Reader = WeightReader<Format>;
  static_assert(DequantMainLoop::kBlockK == Reader::kBlockK && DequantMainLoop::kRowBytes == Reader::kRowBytes);
  static_assert(kBlockN == 256 && kMaxBlockM == 128, "a thread has 2 by 64 accumulators");

  // The address from which ldmatrix takes a part's B operands for the first 8 tokens.
  __device__ static uint32_t input_address(const PipelineState& pipe, int part, unsigned lane) {
    const uint32_t own = lane % 8 * kPanelBytes + ((lane / 8) ^ (lane % 8)) * 16;
    return address_of(DequantMainLoop::panel(pipe, part / 2)) + (own ^ (part % 2 * 64));
  }

  // With few tokens a wgmma is mostly waiting, and a K tile would take as long as its bytes take to come from memory.
  // mma.sync gives the same bits. Like the next function, this returns the number of K tiles that it has done.
  template <int kColumns>
  __device__ __forceinline__ static int multiply_few(float (&acc)[2][64], PipelineState& pipe, Reader& weights) {
    int k_tile = 0;
    for (; k_tile < pipe.params.num_k_tiles; ++k_tile) {
      pipe.full().wait(pipe.parity);
      weights.load(pipe);
      if (!weights.scales_fit(pipe, k_tile)) break;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        uint32_t b[kColumns][4];
        for (int n = 0; n < kColumns; ++n)
          load_matrices(b[n], input_address(pipe, part, weights.lane) + 8 * n * kPanelBytes);
        Fragments a;
        weights.dequantize(pipe, part, a);
#pragma unroll
        for (int i = 0; i < 4 * kColumns; ++i) {
          const int slice = i / (2 * kColumns);
          const int n = i / 2 % kColumns;
          const int pair = i % 2;
          mma<T>(acc[pair] + 4 * n, a[slice][pair], b[n][2 * slice], b[n][2 * slice + 1]);
        }
      }
      pipe.empty().arrive();
      pipe.advance();
    }
    return k_tile;
  }

  template <int kWidth>
  __device__ __forceinline__ static int multiply_many(float (&acc)[2][64], PipelineState& pipe, Reader& weights) {
    constexpr int kBuffers = kWidth <= 48 && Format::kBits == 4 ? 4 : 2;
    Fragments a[kBuffers];
    int left = pipe.params.num_k_tiles;
    bool fits;
    // Between two K tiles no wgmma is in flight, so what the next one needs is worked out before the last wait.
    uint64_t panels[2];
    PipelineState next = pipe;
    auto start_k_tile = [&]() __attribute__((always_inline)) {
      pipe.wait_until_full();
      weights.load(pipe);
      fits = weights.scales_fit(pipe, pipe.params.num_k_tiles - left);
      next.advance();
      for (int i = 0; i < 2; ++i) panels[i] = smem_descriptor(DequantMainLoop::panel(pipe, i));
      weights.dequantize(pipe, 0, a[0]);
    };
    start_k_tile();
    while (left && fits) {
      Barrier& empty = pipe.empty();
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int slice = i / 2;
          const int pair = i % 2;
          const uint64_t b = panels[part / 2] + (part % 2 * 2 + slice) * kDescriptorStep;
          wgmma<T, kWidth>(acc[pair], a[part % kBuffers][slice][pair], b);
        }
        wgmma_commit();
        if (part >= kBuffers - 1) wgmma_wait<kBuffers - 1>();
        if (part + 1 < kParts) weights.dequantize(pipe, part + 1, a[(part + 1) % kBuffers]);
      }
      pipe.stage = next.stage;
      pipe.parity = next.parity;
      if (--left) start_k_tile();
      wgmma_wait<0>();  // with a register operand in flight across the loop's end, ptxas serialises them all
      empty.arrive();
    }
    pin_registers<kWidth / 2>(acc[0]);
    pin_registers<kWidth / 2>(acc[1]);
    return pipe.params.num_k_tiles - left;
  }

  // One K tile of any width, for any scales. mma.sync has the same layout of accumulators as wgmma.
  __device__ __forceinline__ static void multiply_scaling_sums(float (&acc)[2][64], PipelineState& pipe,
                                                               Reader& weights, int num_tokens) {
    static_assert(Format::kGroupInputs >= Reader::kBlockK / kParts, "a part has one scale");
    pipe.full().wait(pipe.parity);
    weights.load(pipe);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Fragments a;
      weights.template dequantize<true>(pipe, part, a);
#pragma unroll
      for (int n = 0; n < kMaxBlockM / 8; ++n) {
        if (n % 2 == 0 && 8 * n >= num_tokens) break;
        uint32_t b[4];
        load_matrices(b, input_address(pipe, part, weights.lane) + 8 * n * kPanelBytes);
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          float partial_sums[4] = {};
          mma<T>(partial_sums, a[0][pair], b[0], b[1]);
          mma<T>(partial_sums, a[1][pair], b[2], b[3]);
          add_scaled(acc[pair] + 4 * n, partial_sums, weights.sum_scales[pair]);
        }
      }
    }
    pipe.empty().arrive();
    pipe.advance();
  }

  // Takes the narrowest loop that holds the tokens.
  template <int kWidth = kMinWidth>
  __device__ __forceinline__ static int multiply_scaling_weights(float (&acc)[2][64], PipelineState& pipe,
                                                                 int warpgroup, Tile tile) {
    if constexpr (kWidth < kMaxBlockM)
      if (tile.count > kWidth) return multiply_scaling_weights<kWidth / 16 * 16 + 16>(acc, pipe, warpgroup, tile);
    Reader weights(pipe.params, warpgroup, tile.n_tile);
#pragma unroll
    for (int i = 0; i < 8 * ceil_div(kWidth, 16); ++i) acc[0][i] = acc[1][i] = 0.f;  // the epilogue reads no others
    int done;
    if constexpr (kWidth <= 16) done = multiply_few<kWidth / 8>(acc, pipe, weights);
    else done = multiply_many<kWidth>(acc, pipe, weights);
    weights.template spoil<kWidth>(acc);
    return done;
  }

  __device__ __forceinline__ static void multiply_tile(float (&acc)[2][64], PipelineState& pipe, int warpgroup,
                                                       Tile tile) {
    const int done = multiply_scaling_weights(acc, pipe, warpgroup, tile);
    if constexpr (Format::kHasMisfits) {
      if (__builtin_expect(done == pipe.params.num_k_tiles, true)) return;
      Reader weights(pipe.params, warpgroup, tile.n_tile);
#pragma unroll 1
      for (int k_tile = done; k_tile < pipe.params.num_k_tiles; ++k_tile)
        multiply_scaling_sums(acc, pipe, weights, tile.count);
      weights.template spoil<kMaxBlockM>(acc);
    }
  }
};

}  // namespace moe
