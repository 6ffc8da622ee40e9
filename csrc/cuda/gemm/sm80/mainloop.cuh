// The Ampere kernel's main loop. For one K tile of 64 inputs, a warp computes
//
//   acc[32 weight rows, up to 128 tokens] += dequantize(codes[32, 64]) * input[tokens, 64]^T
//
// Weights are the A operand of mma.sync, so each is dequantised once in the whole block, and tokens come in steps of
// 16, so a short tile costs what it holds. Lane 4g + t has quad g of the warp's 8, as block_tile.cuh describes.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/shared_memory.cuh"
#include "cuda/gemm/block_tile.cuh"

namespace moe::sm80 {

constexpr int kWarps = kMmaWarps;
constexpr int kWarpRows = kBlockN / kWarps;
constexpr int kBlockK = 64;
constexpr int kSlices = kBlockK / 16;  // one mma.sync deep
constexpr int kTokenBytes = 2 * kBlockK;
constexpr int kTokenStep = 16;
static_assert(kWarpRows == 32 && kTokenBytes == 128, "a warp has two mma tiles, and a token one swizzle");

struct Params {
  Gemm gemm;
  TileTable table;
  Config config;
  int num_n_tiles;
  int num_k_tiles;
  bool has_scale_or_bias;  // for the epilogue to apply
};

// Where a row's vector of 16 bytes lies in a stage. Eight rows' reads of one vector then meet no bank conflict.
template <int kRowBytes>
__device__ inline uint32_t swizzled(unsigned row, unsigned vector) {
  constexpr int kVectors = kRowBytes / 16;
  return row * kRowBytes + (vector ^ (row / (8 / kVectors) % kVectors)) * 16;
}

template <class Format>
struct MainLoop {
  using T = typename Format::T;
  using Input = T;
  static constexpr int kMaxSwappedWidth = kMaxBlockM;
  static constexpr bool kMaySplitK = may_split_k(Format::kBits);

  static constexpr int kRowBytes = kBlockK * Format::kBits / 8;
  static constexpr int kRowVectors = kRowBytes / 16;
  static constexpr int kGroups = Format::kScaleBytes ? ceil_div(kBlockK, Format::kGroupInputs) : 0;
  // Scales are copied in pieces of 8 rows, which are neighbours even between gate and up.
  static constexpr int kPieces = kWarpRows / 8;
  static constexpr int kPieceBytes = Format::kScaleBytes * (Format::kHasBlocks ? 1 : 8);
  using Piece = std::conditional_t<kPieceBytes == 16, uint4, std::conditional_t<kPieceBytes == 8, uint2, float>>;

  // A stage has the tokens, each warp's codes, and each warp's scales and zero points. A warp's row 16b + 8h + g is
  // row h of pair b of quad g.
  static constexpr int kCodesAt = kMaxBlockM * kTokenBytes;
  static constexpr int kQuantAt = kCodesAt + kBlockN * kRowBytes;
  static constexpr int kZerosAt = kGroups * kPieces * kPieceBytes;  // in a warp's part
  static constexpr int kWarpQuantBytes = kZerosAt + Format::kHasZeros * kGroups * kWarpRows;
  static constexpr int kStageBytes = kQuantAt + kWarps * kWarpQuantBytes;
  static constexpr int kStages = kSharedBytes / kStageBytes;
  static_assert(kStages >= 2 && kGroups * kPieces <= 32 && kStageBytes % 128 == 0);

  static constexpr int kTokensAtOnce = 32 * kWarps / (kTokenBytes / 16);  // that the block copies
  static constexpr int kTokensEach = kMaxBlockM / kTokensAtOnce;

  // What a warp takes from its own part of a stage, before it needs any token.
  struct Operands {
    QuantParams loaded[kGroups + !kGroups][2] = {};  // by group and pair; an array cannot be empty
    bool scales_sums = false;
    uint32_t a[2][kSlices][4];
  };

  const Params& params;
  const Tile& tile;
  const unsigned lane = threadIdx.x % 32;
  const unsigned warp;
  const bool has_rows;  // the last N tile may end before this warp's

  // Offsets in a stage.
  const uint32_t own_codes = kCodesAt + warp * kWarpRows * kRowBytes;
  const uint32_t own_quant = kQuantAt + warp * kWarpQuantBytes;
  const uint32_t codes_written = settled(own_codes + swizzled<kRowBytes>(lane / kRowVectors, lane % kRowVectors));
  const uint32_t tokens_written = settled(swizzled<kTokenBytes>(threadIdx.x / 8, lane % 8));
  const uint32_t codes_read = settled(own_codes + (Format::kBits == 8 ? swizzled<kRowBytes>(lane / 4, 0) + lane % 4 * 2
                                                                      : swizzled<kRowBytes>(lane % 16, lane / 16)));
  const uint32_t tokens_read = settled(swizzled<kTokenBytes>(lane / 16 * 8 + lane % 8, lane / 8 % 2));
  const unsigned quant_row = settled(has_halves(params.gemm) ? lane / 4 * 2 : lane / 4 * 4);  // of the first pair

  unsigned sources[kTokensEach];  // of this lane's vectors in the first K tile, counted in vectors
  const char* values;             // of the first row that this lane copies
  unsigned first_scale;           // in pieces, or with blocks in scales

  __device__ MainLoop(const Params& params, const Tile& tile, unsigned warp)
      : params(params), tile(tile), warp(warp), has_rows((tile.n_tile * kWarps + warp) * kWarpRows < params.gemm.w.n) {
    const Gemm& gemm = params.gemm;
    const Weights& w = gemm.w;
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i) sources[i] = input_row(params, tile, i * kTokensAtOnce + threadIdx.x / 8);
    for (unsigned& source : sources)
      source = settled(source * (w.k / 8u * gemm.split_k) + first_input(gemm, tile) / 8u + lane % 8);
    const unsigned first_row = weight_row(gemm, tile.n_tile, 8 * warp, 0);
    values = w.values + tile.expert * w.expert_stride + lane % kRowVectors * 16;
    values = row_at(values, first_row + row_offset(lane / kRowVectors), w.row_stride);
    const unsigned piece = lane % kPieces;
    const unsigned piece_row = first_row + (has_halves(gemm) ? piece % 2 * 8 + piece / 2 * (w.n / 2) : 8 * piece);
    if (Format::kHasBlocks)
      first_scale = (tile.expert * ceil_div(w.n, kFp8Block) + piece_row / kFp8Block) * w.num_groups;
    else first_scale = tile.expert * w.num_groups * (w.n / 8u) + piece_row / 8;
  }

  // From the warp's first weight row to the one that a row of its stage holds. Each bit of `row` adds its own part.
  __device__ unsigned row_offset(unsigned row) const {
    return weight_row(params.gemm, 0, row % 8, row / 16) + row / 8 % 2;
  }

  // Starts to copy a K tile. What lies past the end of K is zeros, and tokens past the tile's last hold anything.
  __device__ void load(uint32_t stage, int k_tile) const {
    const Weights& w = params.gemm.w;
    const int k = k_tile * kBlockK;
    const int k_left = w.k - k;
    if (has_rows) {
      const bool is_inside = int(lane % kRowVectors * (kBlockK / kRowVectors)) < k_left;
      const char* const from = values + unsigned(k_tile * kRowBytes);
#pragma unroll
      for (int row = 0; row < kWarpRows; row += 32 / kRowVectors) {
        const uint32_t to = stage + (codes_written ^ swizzled<kRowBytes>(row, 0) % kRowBytes) + row * kRowBytes;
        copy_vector(to, row_at(from, row_offset(row), w.row_stride), is_inside);
      }
      if constexpr (kGroups > 0) load_quant(stage, k);
    }
    const char* const input = params.gemm.input + unsigned(k_tile * kTokenBytes);
#pragma unroll
    for (int i = 0; i < kTokensEach; ++i)
      if (i * kTokensAtOnce + 4 * warp < tile.count)
        copy_vector(stage + tokens_written + i * kTokensAtOnce * kTokenBytes, row_at(input, sources[i], 16),
                    int(lane % 8 * 8) < k_left);
  }

  __device__ void load_quant(uint32_t stage, int k) const {
    const Weights& w = params.gemm.w;
    const bool is_used = lane < kGroups * kPieces;
    const unsigned own_k = kGroups > 1 ? min(k + lane / kPieces * Format::kGroupInputs, w.k - 1) : k;
    const unsigned index = first_scale + (own_k >> w.group_shift) * (Format::kHasBlocks ? 1 : w.n / 8u);
    const uint32_t to = stage + own_quant;
    if (is_used && w.group_scales) copy<Piece>(to + lane * kPieceBytes, row_at(w.group_scales, index, kPieceBytes));
    if (Format::kHasZeros && is_used && w.zeros) copy<uint2>(to + kZerosAt + lane * 8, row_at(w.zeros, index, 8));
  }

  __device__ QuantParams read_quant(uint32_t stage, int group, int pair) const {
    const Weights& w = params.gemm.w;
    const unsigned row = group * kWarpRows + quant_row + pair * (has_halves(params.gemm) ? 16 : 2);
    const uint32_t scales = stage + own_quant;
    QuantParams quant = Format::absent(w);
    if (Format::kScaleBytes == 1) quant.scales = shared_at<uint16_t>(scales + row);
    else if (w.group_scales) quant.scales = shared_at<uint32_t>(scales + (Format::kHasBlocks ? row / 8 * 4 : 2 * row));
    if (Format::kHasZeros && w.zeros) quant.zeros = shared_at<uint16_t>(scales + kZerosAt + row);
    return quant;
  }

  __device__ static constexpr int group_of(int slice) { return kGroups ? 16 * slice / Format::kGroupInputs : 0; }

  // The A operands of one pair of each quad.
  template <bool kScalesSums>
  __device__ __forceinline__ void dequantize_pair(uint32_t stage, int pair, Operands& operands) const {
    constexpr int kPairsOfWord = 16 / Format::kBits;
    const uint32_t codes = stage + codes_read + 16 * pair * kRowBytes;
    auto& a = operands.a[pair];
    uint32_t words[4];
    QuantParams quant;
    NanWatch<Format> nans[2];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == 0 || group_of(slice) != group_of(slice - 1))
        quant = Format::prepare(operands.loaded[group_of(slice)][pair], params.gemm.w);
      // One ldmatrix brings two vectors of each row, which hold as many slices as a word has pairs of inputs.
      if (Format::kBits != 8 && slice % kPairsOfWord == 0) load_matrices(words, codes ^ slice / kPairsOfWord * 32);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int h = i % 2;
        if constexpr (Format::kBits == 8) {
          // ldmatrix would give a lane four neighbouring inputs, where mma.sync takes two and two.
          const uint32_t two = shared_at<uint16_t>((codes ^ slice * 16) + 8 * h * kRowBytes + i / 2 * 8);
          nans[h].see(two, 0);
          a[slice][i] = weight_pair<Format, kScalesSums>(two, 0, quant, h);
        } else {
          const int inputs = 2 * slice % (2 * kPairsOfWord) + i / 2;
          a[slice][i] =
              weight_pair<Format, kScalesSums>(words[inputs / kPairsOfWord * 2 + h], inputs % kPairsOfWord, quant, h);
        }
      }
    }
    for (int h = 0; h < 2; ++h) a[0][h] = nans[h].spoil(a[0][h]);
  }

  // Whether a warp scales the sums depends on its weights alone, so a token's bits do not depend on the batch.
  __device__ __forceinline__ Operands dequantize(uint32_t stage) const {
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) operands.loaded[i / 2][i % 2] = read_quant(stage, i / 2, i % 2);
    if constexpr (Format::kHasMisfits) {
      constexpr uint32_t kToWord = Format::kScaleBytes == 1 ? kBothHalves : 1;  // repeats a lane's two bytes
      uint32_t misfits = 0;
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i)
        misfits |= Format::misfits(operands.loaded[i / 2][i % 2].scales * kToWord, params.gemm.w);
      operands.scales_sums = __any_sync(kAllLanes, misfits);
      if (__builtin_expect(operands.scales_sums, false)) {
        dequantize_pair<true>(stage, 0, operands);
        dequantize_pair<true>(stage, 1, operands);
        return operands;
      }
    }
    dequantize_pair<false>(stage, 0, operands);
    dequantize_pair<false>(stage, 1, operands);
    // Or the compiler would put the arithmetic off until it is needed, which is past the block's barrier.
#pragma unroll
    for (int i = 0; i < 8 * kSlices; ++i) asm volatile("" : "+r"(operands.a[i / 16][i / 4 % 4][i % 4]));
    return operands;
  }

  template <bool kScalesSums>
  __device__ __forceinline__ void multiply_tokens(uint32_t stage, const Operands& operands, float (&acc)[2][64]) const {
    // The B operands of a slice are reloaded for the next step as soon as they are used.
    uint32_t b[kSlices][4];
    auto load_tokens = [&](int step, int slice) {
      load_matrices(b[slice], ((stage + tokens_read) ^ slice * 32) + step * kTokenStep * kTokenBytes);
    };
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) load_tokens(0, slice);
#pragma unroll
    for (int step = 0; step < kMaxBlockM / kTokenStep; ++step) {
      if (step > 0 && step * kTokenStep >= tile.count) break;
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int pair = i % 2;
          const int half = i / 2;
          float* const sums = acc[pair] + 8 * step + 4 * half;
          float partial_sums[4] = {};
          mma<T>(kScalesSums ? partial_sums : sums, operands.a[pair][slice], b[slice][2 * half],
                 b[slice][2 * half + 1]);
          if constexpr (kScalesSums)
            add_scaled(sums, partial_sums, Format::sum_scales(operands.loaded[group_of(slice)][pair], params.gemm.w));
        }
        if ((step + 1) * kTokenStep < kMaxBlockM) load_tokens(step + 1, slice);
      }
    }
  }

  __device__ __forceinline__ void multiply(uint32_t stage, const Operands& operands, float (&acc)[2][64]) const {
    if constexpr (Format::kHasMisfits)
      if (__builtin_expect(operands.scales_sums, false)) return multiply_tokens<true>(stage, operands, acc);
    multiply_tokens<false>(stage, operands, acc);
  }
};

}  // namespace moe::sm80
