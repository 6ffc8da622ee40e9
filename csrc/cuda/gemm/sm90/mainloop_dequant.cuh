// Weight-only formats. Codes become 16-bit floats in registers, a part of 32 inputs at a time, while the last part
// multiplies.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/mma.cuh"
#include "mainloop.cuh"

namespace moe {

template <class Format>
struct DequantMainLoop : MainLoopBase<typename Format::T, typename Format::T, 16 * Format::kBits, 2> {
  using T = typename Format::T;
  static constexpr bool kHasBlocks = Format::kHasBlocks, kMayCluster = false;
  static constexpr int kScaleBytes = kHasBlocks ? 0 : Format::kScaleBytes;
  static constexpr int kMinWidth = Format::kBits == 4 ? 8 : 16, kGroupInputs = Format::kGroupInputs;
  static constexpr float kSumScale = Format::kSumScale;

  // A thread's quad of rows in one stage.
  struct Codes {
    const Params& params;
    const unsigned lane, warp;
    unsigned first_scale[2];  // by pair
    uint32_t words[4][4];     // by part, then by row
    Factors current[2], next[2];

    __device__ Codes(const Params& params, unsigned group)
        : params(params), lane(threadIdx.x % 32), warp(4 * group + threadIdx.x / 32 % 4) {
      const unsigned quad = 8 * warp + lane / 4;
      for (int pair = 0; pair < 2; ++pair)
        first_scale[pair] = has_halves(params.gemm) ? pair * kBlockN / 2 + 2 * quad : 4 * quad + 2 * pair;
      pin_registers<2>(first_scale);
    }

    __device__ Factors read_factors(const PipelineState& pipe, int k, int pair) const {
      const Weights& w = params.gemm.w;
      const unsigned index = first_scale[pair] + (Format::kHasZeros ? k >> w.group_shift : k / kGroupInputs) * kBlockN;
      const char* scales = pipe.data() + params.scales_offset + index * kScaleBytes;
      Factors f = Format::absent(w);
      if (kHasBlocks) f.scales = __float_as_uint(pipe.block_scales().weights[pair][warp]);
      if (kScaleBytes == 1) f.scales = *reinterpret_cast<const uint16_t*>(scales);
      if (kScaleBytes == 2 && w.group_scales) f.scales = *reinterpret_cast<const uint32_t*>(scales);
      if (Format::kHasZeros && w.zeros)
        f.zeros = *reinterpret_cast<const uint16_t*>(pipe.data() + params.zeros_offset + index);
      return f;
    }

    __device__ void load(const PipelineState& pipe) {
      for (int pair = 0; pair < 2; ++pair) next[pair] = read_factors(pipe, 0, pair);
      if constexpr (Format::kBits == 4) {
        const uint32_t row = address_of(pipe.data()) + (lane / 16 * 128 + 16 * warp + lane % 16) * 64;
#pragma unroll
        for (int i = 0; i < 4; ++i) load_matrices(words[i], row + (i ^ lane % 8 / 2) * 16);
      }
    }

    // a[slice][pair] is the operand for 16 inputs.
    __device__ void expand(const PipelineState& pipe, int part, uint32_t (&a)[2][2][4]) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int slice = j / 4, pair = j / 2 % 2, h = j % 2, k = 32 * part + 16 * slice;
        Factors& factors = current[pair];
        if (k % kGroupInputs == 0 && h == 0) {
          factors = Format::factors(next[pair], params.gemm.w);
          if (k + kGroupInputs < 128) next[pair] = read_factors(pipe, k + kGroupInputs, pair);
        }
        uint32_t &low = a[slice][pair][h], &high = a[slice][pair][2 + h];
        if constexpr (Format::kBits == 4) {
          low = Format::expand(words[part][j % 4], 2 * slice, factors, h);
          high = Format::expand(words[part][j % 4], 2 * slice + 1, factors, h);
        } else {
          const unsigned row = 128 * pair + 16 * warp + 8 * h + lane / 4;
          const uint16_t* codes =
              reinterpret_cast<const uint16_t*>(pipe.data()) + 64 * row + 8 * (k / 16 ^ lane / 4) + lane % 4;
          low = Format::expand(permute(codes[0], 0, signed_halves(0)), factors, h);
          high = Format::expand(permute(codes[4], 0, signed_halves(0)), factors, h);
        }
      }
      pin_registers<16>(a[0][0]);
    }
  };

  // With few tokens a wgmma is mostly waiting, and a step would take as long as its bytes take to come from memory.
  // The warps' own products give the same bits.
  template <int kColumns>
  __device__ __forceinline__ static void multiply_few(float (&acc)[2][64], PipelineState& pipe, Codes& codes) {
    const uint32_t own = codes.lane % 8 * kPanelBytes + (codes.lane / 8 ^ codes.lane % 8) * 16;
    for (int left = pipe.params.num_k_tiles; left--; pipe.advance()) {
      pipe.full().wait(pipe.parity);
      codes.load(pipe);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        uint32_t a[2][2][4], b[kColumns][4];
        const uint32_t from = address_of(DequantMainLoop::panel(pipe, part / 2)) + (own ^ part % 2 * 64);
        for (int n = 0; n < kColumns; ++n) load_matrices(b[n], from + 8 * n * kPanelBytes);
        codes.expand(pipe, part, a);
#pragma unroll
        for (int i = 0; i < 4 * kColumns; ++i) {
          const int slice = i / (2 * kColumns), n = i / 2 % kColumns, pair = i % 2;
          mma<T>(acc[pair] + 4 * n, a[slice][pair], b[n][2 * slice], b[n][2 * slice + 1]);
        }
      }
      pipe.empty().arrive();
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply_many(float (&acc)[2][64], PipelineState& pipe, Codes& codes) {
    constexpr int kBuffers = kWidth <= 48 && Format::kBits == 4 ? 4 : 2;
    uint32_t a[kBuffers][2][2][4];
    pipe.wait_until_full(), codes.load(pipe), codes.expand(pipe, 0, a[0]);
    for (int left = pipe.params.num_k_tiles; left--;) {
      Barrier& empty = pipe.empty();
      const uint64_t panels[] = {smem_descriptor(DequantMainLoop::panel(pipe, 0)),
                                 smem_descriptor(DequantMainLoop::panel(pipe, 1))};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; ++i)
          wgmma<T, kWidth>(acc[i % 2], a[part % kBuffers][i / 2][i % 2],
                           panels[part / 2] + (part % 2 * 2 + i / 2) * kDescriptorStep);
        wgmma_commit();
        if (part >= kBuffers - 1) wgmma_wait<kBuffers - 1>();
        if (part < 3) codes.expand(pipe, part + 1, a[(part + 1) % kBuffers]);
      }
      pipe.advance();
      if (left) pipe.wait_until_full(), codes.load(pipe), codes.expand(pipe, 0, a[0]);
      wgmma_wait<0>();  // with a register operand in flight across the loop's end, ptxas serialises them all
      empty.arrive();
    }
    pin_registers<kWidth / 2>(acc[0]), pin_registers<kWidth / 2>(acc[1]);
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&acc)[2][64], PipelineState& pipe, int group) {
    Codes codes(pipe.params, group);
#pragma unroll
    for (int i = 0; i < 8 * ceil_div(kWidth, 16); ++i) acc[0][i] = acc[1][i] = 0.f;  // the epilogue reads no others
    if constexpr (kWidth <= 16) multiply_few<kWidth / 8>(acc, pipe, codes);
    else multiply_many<kWidth>(acc, pipe, codes);
  }
};

}  // namespace moe
