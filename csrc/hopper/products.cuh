// The main loops. Each takes a tile's stages from the ring and leaves sums[pair] with two multiplying warpgroups.
//
// Weights are the tensor cores' M side and tokens their N side, in widths of 16, so that little is padding. A warpgroup
// then has 32 quads of all the tokens. Tiles wider than kWidest stand upright: it has all the quads of 64 tokens.
// Both ways do the same arithmetic on a token, so its result does not depend on the tile that it falls into.
#pragma once
#include "../formats.cuh"
#include "../mma.cuh"
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace moe {

constexpr int kUpright = 256;  // as a width

template <class Output, class Operand, int kBytesOfRow, int kPanelsOfStep>
struct ProductBase {
  using T = Output;
  using Input = Operand;
  static constexpr int kRowBytes = kBytesOfRow, kPanels = kPanelsOfStep;
  static constexpr int kStepInputs = kPanels * kPanelBytes / sizeof(Input);
  static constexpr int kNarrowest = 16, kWidest = kMaxTokens, kGrain = 16;
  static constexpr int kRegisters = 224;  // of a multiplying thread; the loaders get the rest
  static constexpr int kScaleBytes = 0;  // of a scale for each row and group
  static constexpr bool kHasBlocks = false, kScalesEachStep = false, kScalesTokensLast = false;
  static constexpr bool kEachLaneFrees = true;  // as racecheck needs, where lanes read a stage themselves
  static constexpr float kSumScale = 1.f;

  __device__ static char* panel(const Ring& ring, int index) {
    return ring.data() + kTileRows * kRowBytes + index * ring.job.sorted.capacity * kPanelBytes;
  }
  __device__ static uint64_t weights(const Ring& ring, int pair, int group = 0) {
    return operand(ring.data() + (2 * pair + group) * kQuads * kRowBytes);
  }
  __device__ static uint64_t tokens(const Ring& ring, int group = 0) {
    return operand(panel(ring, 0) + group * kMaxTokens / 2 * kPanelBytes);
  }
};

// Weights and tokens of one type, with no scale that changes along a row. Upright, shared memory is read a sixth less.
template <class T, class Input>
struct Plain : ProductBase<T, Input, 128, 1> {
  static constexpr int kWidest = 112, kRegisters = 216;
  static constexpr bool kScalesTokensLast = sizeof(Input) == 1, kEachLaneFrees = false;

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&result)[2][64], Ring& ring, int group) {
    constexpr bool kOverlapsSteps = kWidth > 64;  // narrow tiles wait for memory, so they free a stage at once
    constexpr int kSums = kWidth == kUpright ? 64 : kWidth / 2;
    std::conditional_t<std::is_same_v<Input, int8_t>, int, float> sums[2][64] = {};
    Barrier* last = nullptr;
    for (int step = 0; step < ring.job.steps; ++step, ring.advance()) {
      ring.wait_until_full();
      begin_products();
#pragma unroll
      for (int k = 0; k < 4 * kNextSlice; k += kNextSlice) {
        if constexpr (kWidth == kUpright) wgmma_256<Input>(sums, Plain::tokens(ring, group) + k, Plain::weights(ring, 0) + k);
        else
          for (int pair = 0; pair < 2; ++pair)
            wgmma<Input, kWidth>(sums[pair], Plain::weights(ring, pair, group) + k, Plain::tokens(ring) + k);
      }
      commit_products();
      wait_for_products<kOverlapsSteps>();
      if (!kOverlapsSteps) ring.empty().arrive_as_warp();
      else if (step) last->arrive_as_warp();
      last = &ring.empty();
    }
    wait_for_products<0>();
    if (kOverlapsSteps) last->arrive_as_warp();
    pin<kSums>(sums[0]), pin<kSums>(sums[1]);
#pragma unroll
    for (int i = 0; i < 128; ++i) result[i / 64][i % 64] = i % 64 < kSums ? sums[i / 64][i % 64] : 0;
    pin<kSums>(result[0]), pin<kSums>(result[1]);
  }
};

// FP8 with a scale for each 128 inputs, of a block of weights or of a token. On its side a thread reads a scale for
// every column, which saturates shared memory on wide tiles. Upright it needs those of two tokens.
template <class T>
struct Blockwise : ProductBase<T, fp8, 128, 1> {
  static constexpr int kWidest = 64, kGrain = 64;
  static constexpr bool kHasBlocks = true, kScalesEachStep = true;

  template <int kWidth>
  __device__ static void start(float (&part)[64], uint64_t a, uint64_t b) {
    begin_products();
#pragma unroll
    for (int k = 0; k < 4 * kNextSlice; k += kNextSlice) wgmma<fp8, kWidth>(part, a + k, b + k, k > 0);
    commit_products();
  }

  // A warpgroup cannot multiply while it scales, so the next stage is awaited and addressed while a product runs.
  __device__ __forceinline__ static void multiply_upright(float (&sums)[2][64], Ring& ring, int group) {
    const int token = 64 * group + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    float part[64] = {};
    uint64_t next_tokens, next_weights;
    auto await = [&] { ring.wait_until_full(), next_tokens = Blockwise::tokens(ring, group), next_weights = Blockwise::weights(ring, 0); };
    await();
    for (int left = ring.job.steps; left--;) {
      const uint64_t tokens = next_tokens, weights = next_weights;
      const BlockScales& scales = ring.block_scales();
      Barrier& empty = ring.empty();
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        start<128>(part, tokens, weights + pair * (2 * kQuads * 128 >> 4));
        float factors[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) factors[i] = __fmul_rn(scales.weights[pair][i / 2 * 4], scales.tokens[token + i % 2 * 8]);
        pin<4>(factors);
        if (pair) ring.advance();
        if (pair && left) await();
        wait_for_products<0>();
        pin<64>(part);
        if (pair) empty.arrive();
#pragma unroll
        for (int i = 0; i < 64; ++i) sums[pair][i] = fmaf(part[i], factors[i / 32 * 2 + i / 2 % 2], sums[pair][i]);
        pin<64>(sums[pair]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply_sideways(float (&sums)[2][64], Ring& ring, int group) {
    const int lane = threadIdx.x % 32, warp = 4 * group + threadIdx.x / 32 % 4;
    float parts[2][64] = {};
    for (int step = 0; step < ring.job.steps; ++step, ring.advance()) {
      ring.wait_until_full();
      for (int pair = 0; pair < 2; ++pair)
        start<kWidth>(parts[pair], Blockwise::weights(ring, pair, group), Blockwise::tokens(ring));
      const BlockScales& scales = ring.block_scales();
      const float of_weights[] = {scales.weights[0][warp], scales.weights[1][warp]};
      float of_tokens[kWidth / 4];
#pragma unroll
      for (int i = 0; i < kWidth / 4; ++i) of_tokens[i] = scales.tokens[i / 2 * 8 + lane % 4 * 2 + i % 2];
      wait_for_products<0>();
      pin<kWidth / 2>(parts[0]), pin<kWidth / 2>(parts[1]);
      ring.empty().arrive();
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        const int pair = j % 2, i = j / 2;
        sums[pair][i] = fmaf(parts[pair][i], __fmul_rn(of_weights[pair], of_tokens[i / 4 * 2 + i % 2]), sums[pair][i]);
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Ring& ring, int group) {
#pragma unroll
    for (int i = 0; i < 128; ++i) sums[i / 64][i % 64] = 0.f;
    if constexpr (kWidth == kUpright) multiply_upright(sums, ring, group);
    else multiply_sideways<kWidth>(sums, ring, group);
  }
};

// Weight-only formats. Codes become 16-bit floats in registers, a part of 32 inputs at a time, while the last part
// multiplies.
template <class Format>
struct Expanded : ProductBase<typename Format::T, typename Format::T, 16 * Format::kBits, 2> {
  using T = typename Format::T;
  static constexpr bool kHasBlocks = Format::kHasBlocks;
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

    __device__ Codes(const Job& job, unsigned group) : job(job), lane(threadIdx.x % 32), warp(4 * group + threadIdx.x / 32 % 4) {
      const unsigned box = job.groups_per_step * kTileRows / 2, quad = 8 * warp + lane / 4;
      for (int pair = 0; pair < 2; ++pair)
        first_scale[pair] = has_halves(job.p) ? pair * box + 2 * quad : group * box + 4 * (quad % 32) + 2 * pair;
      pin<2>(first_scale);
    }

    __device__ Factors read_factors(const Ring& ring, int k, int pair) const {
      const Weights& w = job.p.w;
      const unsigned index = first_scale[pair] + (Format::kHasZeros ? k >> w.group_shift : k / kGroupInputs) * (kTileRows / 2);
      const char* scales = ring.data() + job.scales_offset + index * kScaleBytes;
      Factors f = Format::absent(w);
      if (kHasBlocks) f.scales = __float_as_uint(ring.block_scales().weights[pair][warp]);
      if (kScaleBytes == 1) f.scales = *reinterpret_cast<const uint16_t*>(scales);
      if (kScaleBytes == 2 && w.group_scales) f.scales = *reinterpret_cast<const uint32_t*>(scales);
      if (Format::kHasZeros && w.zeros) f.zeros = *reinterpret_cast<const uint16_t*>(ring.data() + job.zeros_offset + index);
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
          factors = Format::factors(next[pair], job.p.w);
          if (k + kGroupInputs < 128) next[pair] = read_factors(ring, k + kGroupInputs, pair);
        }
        uint32_t &low = a[slice][pair][h], &high = a[slice][pair][2 + h];
        if constexpr (Format::kBits == 4) {
          low = Format::expand(words[part][j % 4], 2 * slice, factors, h);
          high = Format::expand(words[part][j % 4], 2 * slice + 1, factors, h);
        } else {
          const unsigned row = 128 * pair + 16 * warp + 8 * h + lane / 4;
          const uint16_t* codes = reinterpret_cast<const uint16_t*>(ring.data()) + 64 * row + 8 * (k / 16 ^ lane / 4) + lane % 4;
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
          wgmma<T, kWidth>(sums[i % 2], a[part % kBuffers][i / 2][i % 2], panels[part / 2] + (part % 2 * 2 + i / 2) * kNextSlice);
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
    for (int i = 0; i < 128; ++i) sums[i / 64][i % 64] = 0.f;
    if constexpr (kWidth <= 16) multiply_few<kWidth / 8>(sums, ring, codes);
    else multiply_many<kWidth>(sums, ring, codes);
  }
};

}  // namespace moe
