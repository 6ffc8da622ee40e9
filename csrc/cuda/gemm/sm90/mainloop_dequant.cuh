// Weight-only formats. Codes become 16-bit floats in registers, a part of 32 inputs at a time, while the last part
// multiplies.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/mma.cuh"
#include "mainloop.cuh"

namespace moe {

template <class Format>
struct Expanded : ProductBase<typename Format::T, typename Format::T, 16 * Format::kBits, 2> {
  using T = typename Format::T;
  static constexpr bool kHasBlocks = Format::kHasBlocks, kMayShare = false;
  static constexpr int kScaleBytes = kHasBlocks ? 0 : Format::kScaleBytes;
  static constexpr int kNarrowest = Format::kBits == 4 ? 8 : 16, kGroupInputs = Format::kGroupInputs;
  static constexpr float kSumScale = Format::kSumScale;

  // A thread's quad of rows in one stage.
  struct Codes {
    const Job& job;
    const unsigned lane, warp;
    unsigned first_scale[2];  // by pair
    uint32_t words[4][4];     // by part, then by row
    Factors current[2], next[2];

    __device__ Codes(const Job& job, unsigned group)
        : job(job), lane(threadIdx.x % 32), warp(4 * group + threadIdx.x / 32 % 4) {
      const unsigned quad = 8 * warp + lane / 4;
      for (int pair = 0; pair < 2; ++pair)
        first_scale[pair] = has_halves(job.gemm) ? pair * kBlockN / 2 + 2 * quad : 4 * quad + 2 * pair;
      pin<2>(first_scale);
    }

    __device__ Factors read_factors(const Ring& ring, int k, int pair) const {
      const Weights& w = job.gemm.w;
      const unsigned index = first_scale[pair] + (Format::kHasZeros ? k >> w.group_shift : k / kGroupInputs) * kBlockN;
      const char* scales = ring.data() + job.scales_offset + index * kScaleBytes;
      Factors f = Format::absent(w);
      if (kHasBlocks) f.scales = __float_as_uint(ring.block_scales().weights[pair][warp]);
      if (kScaleBytes == 1) f.scales = *reinterpret_cast<const uint16_t*>(scales);
      if (kScaleBytes == 2 && w.group_scales) f.scales = *reinterpret_cast<const uint32_t*>(scales);
      if (Format::kHasZeros && w.zeros)
        f.zeros = *reinterpret_cast<const uint16_t*>(ring.data() + job.zeros_offset + index);
      return f;
    }

    __device__ void load(const Ring& ring) {
      for (int pair = 0; pair < 2; ++pair) next[pair] = read_factors(ring, 0, pair);
      if constexpr (Format::kBits == 4) {
        const uint32_t row = address_of(ring.data()) + (lane / 16 * 128 + 16 * warp + lane % 16) * 64;
#pragma unroll
        for (int i = 0; i < 4; ++i) load_matrices(words[i], row + (i ^ lane % 8 / 2) * 16);
      }
    }

    // a[slice][pair] is the operand for 16 inputs.
    __device__ void expand(const Ring& ring, int part, uint32_t (&a)[2][2][4]) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const int slice = j / 4, pair = j / 2 % 2, h = j % 2, k = 32 * part + 16 * slice;
        Factors& factors = current[pair];
        if (k % kGroupInputs == 0 && h == 0) {
          factors = Format::factors(next[pair], job.gemm.w);
          if (k + kGroupInputs < 128) next[pair] = read_factors(ring, k + kGroupInputs, pair);
        }
        uint32_t &low = a[slice][pair][h], &high = a[slice][pair][2 + h];
        if constexpr (Format::kBits == 4) {
          low = Format::expand(words[part][j % 4], 2 * slice, factors, h);
          high = Format::expand(words[part][j % 4], 2 * slice + 1, factors, h);
        } else {
          const unsigned row = 128 * pair + 16 * warp + 8 * h + lane / 4;
          const uint16_t* codes =
              reinterpret_cast<const uint16_t*>(ring.data()) + 64 * row + 8 * (k / 16 ^ lane / 4) + lane % 4;
          low = Format::expand(permute(codes[0], 0, signed_halves(0)), factors, h);
          high = Format::expand(permute(codes[4], 0, signed_halves(0)), factors, h);
        }
      }
      pin<16>(a[0][0]);
    }
  };

  // With few tokens a wgmma is mostly waiting, and a step would take as long as its bytes take to come from memory.
  // The warps' own products give the same bits.
  template <int kColumns>
  __device__ __forceinline__ static void multiply_few(float (&sums)[2][64], Ring& ring, Codes& codes) {
    const uint32_t own = codes.lane % 8 * kPanelBytes + (codes.lane / 8 ^ codes.lane % 8) * 16;
    for (int left = ring.job.steps; left--; ring.advance()) {
      ring.full().wait(ring.parity);
      codes.load(ring);
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        uint32_t a[2][2][4], b[kColumns][4];
        const uint32_t from = address_of(Expanded::panel(ring, part / 2)) + (own ^ part % 2 * 64);
        for (int n = 0; n < kColumns; ++n) load_matrices(b[n], from + 8 * n * kPanelBytes);
        codes.expand(ring, part, a);
#pragma unroll
        for (int i = 0; i < 4 * kColumns; ++i) {
          const int slice = i / (2 * kColumns), n = i / 2 % kColumns, pair = i % 2;
          mma<T>(sums[pair] + 4 * n, a[slice][pair], b[n][2 * slice], b[n][2 * slice + 1]);
        }
      }
      ring.empty().arrive();
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply_many(float (&sums)[2][64], Ring& ring, Codes& codes) {
    constexpr int kBuffers = kWidth <= 48 && Format::kBits == 4 ? 4 : 2;
    uint32_t a[kBuffers][2][2][4];
    ring.wait_until_full(), codes.load(ring), codes.expand(ring, 0, a[0]);
    for (int left = ring.job.steps; left--;) {
      Barrier& empty = ring.empty();
      const uint64_t panels[] = {operand(Expanded::panel(ring, 0)), operand(Expanded::panel(ring, 1))};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        begin_products();
#pragma unroll
        for (int i = 0; i < 4; ++i)
          wgmma<T, kWidth>(sums[i % 2], a[part % kBuffers][i / 2][i % 2],
                           panels[part / 2] + (part % 2 * 2 + i / 2) * kNextSlice);
        commit_products();
        if (part >= kBuffers - 1) wait_for_products<kBuffers - 1>();
        if (part < 3) codes.expand(ring, part + 1, a[(part + 1) % kBuffers]);
      }
      ring.advance();
      if (left) ring.wait_until_full(), codes.load(ring), codes.expand(ring, 0, a[0]);
      wait_for_products<0>();  // with a register operand in flight across the loop's end, ptxas serialises them all
      empty.arrive();
    }
    pin<kWidth / 2>(sums[0]), pin<kWidth / 2>(sums[1]);
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Ring& ring, int group) {
    Codes codes(ring.job, group);
#pragma unroll
    for (int i = 0; i < 8 * ceil_div(kWidth, 16); ++i) sums[0][i] = sums[1][i] = 0.f;  // the epilogue reads no others
    if constexpr (kWidth <= 16) multiply_few<kWidth / 8>(sums, ring, codes);
    else multiply_many<kWidth>(sums, ring, codes);
  }
};

}  // namespace moe
