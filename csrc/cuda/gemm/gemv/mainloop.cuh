// The direct kernel's share of a strip that a warp has in flight, in registers.
//
// Lane 4g + t reads rows 2g and 2g + 1 in chunks of 16 bytes. A quad's four chunks are a unit, and a batch has up to
// four. There is one token for the 8 columns of an mma, so column 2u + h takes half h of each chunk of unit u. A lane
// then loads its inputs once for the whole batch, and the sums of unit t end in lane t of each quad.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/gemm/warp_tile.cuh"

namespace moe::gemv {

// Not through the read-only path: ptxas would move such a load below the wait for the previous kernel.
__device__ inline void load_chunk(uint32_t (&words)[4], const char* from, bool is_inside) {
  asm volatile(
      "{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(int(is_inside)));
}

template <class Format, int kUnits>
struct KTile {
  static constexpr int kBytes = 64 * kUnits;  // of a row
  static constexpr int kChunkInputs = 128 / Format::kBits, kUnitInputs = 4 * kChunkInputs,
                       kInputs = kUnits * kUnitInputs;
  static constexpr int kGroups = ceil_div(kChunkInputs, Format::kGroupInputs);  // of a chunk
  static constexpr bool kSharesFactors = Format::kGroupInputs >= 128;           // lane t then holds those of unit t

  const Weights& w;
  const int left;  // inputs from the batch's first to the warp's last; chunks past them meet inputs of zero
  const unsigned t = lane_id() % 4;
  uint32_t codes[kUnits][2][4] = {}, inputs[kChunkInputs / 4];
  Factors factors[kUnits * kGroups];

  __device__ bool is_inside(int input) const { return input < left - int(t * kChunkInputs); }

  __device__ void load_codes(const char* first_row) {
    const char* rows[] = {first_row, first_row + w.row_stride};
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i)
      load_chunk(codes[i / 2][i % 2], rows[i % 2] + i / 2 * 64, is_inside(i / 2 * kUnitInputs));
  }

  // Scales are counted in what a lane loads at once: those of its two rows, or of their block. A chunk past the end
  // of the row takes its last group's.
  __device__ void load_factors(unsigned first_input, unsigned first_scale, unsigned group_stride) {
    using Scales = std::conditional_t<Format::kScaleBytes == 1, uint16_t, uint32_t>;
    constexpr int kLoads = kSharesFactors ? 1 : kUnits * kGroups;
    const unsigned own = first_input + t * (kSharesFactors ? kUnitInputs : kChunkInputs);
    unsigned index[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned input = min(own + i / kGroups * kUnitInputs + i % kGroups * Format::kGroupInputs, w.k - 1u);
      index[i] =
          first_scale + (Format::kHasZeros ? input >> w.group_shift : input / Format::kGroupInputs) * group_stride;
      factors[i] = Format::absent(w);
    }
    if (Format::kScaleBytes == 1 || w.group_scales)
      for (int i = 0; i < kLoads; ++i)
        factors[i].scales = __ldca(reinterpret_cast<const Scales*>(w.group_scales) + index[i]);
    if (Format::kHasZeros && w.zeros)
      for (int i = 0; i < kLoads; ++i) factors[i].zeros = __ldca(reinterpret_cast<const uint16_t*>(w.zeros) + index[i]);
  }

  // Where in a batch this lane's inputs start.
  __device__ static unsigned own_input() {
    return lane_id() / 8 * kUnitInputs + lane_id() % 4 * kChunkInputs + lane_id() / 4 % 2 * kChunkInputs / 2;
  }

  __device__ void load_inputs(const char* own) {
    using Vector = std::conditional_t<Format::kBits == 16, uint2, uint4>;
#pragma unroll
    for (int i = 0; i < sizeof(inputs) / sizeof(Vector); ++i)
      reinterpret_cast<Vector*>(inputs)[i] =
          int(own_input()) < left ? __ldcg(reinterpret_cast<const Vector*>(own) + i) : Vector{};
  }

  // Inputs 2 * pair and 2 * pair + 1 of a chunk.
  __device__ static uint32_t expand(const uint32_t (&words)[4], int pair, Factors f, int row) {
    if constexpr (Format::kBits == 16) return words[pair];
    else if constexpr (Format::kBits == 8)
      return Format::expand(permute(words[pair / 2], 0, signed_halves(pair % 2)), f, row);
    else if constexpr (Format::kScalesSums) return Format::centre(words[pair % 4], pair / 4, f, row);
    else return Format::expand(words[pair % 4], pair / 4, f, row);
  }

  // Adds unit t of the lane's two rows to `sums`.
  __device__ void multiply(float2& sums) const {
    constexpr int kPairs = kChunkInputs / 4;  // of half a chunk
    const Factors own = kSharesFactors ? Format::factors(factors[0], w) : Factors{};
    float2 result{};
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit * kUnitInputs >= left) break;
      float parts[2][4] = {};
      Factors f[kGroups] = {};
      if (Format::kScalesSums) f[0].zeros = __shfl_sync(kAllLanes, own.zeros, unit, 4);
      else if (kSharesFactors) f[0].scales = __shfl_sync(kAllLanes, own.scales, unit, 4);
      else if (Format::kScaleBytes)
        for (int group = 0; group < kGroups; ++group) f[group] = Format::factors(factors[unit * kGroups + group], w);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const int half = i % 2, pair = i - half;
        uint32_t a[4];
        for (int j = 0; j < 4; ++j)
          a[j] = expand(codes[unit][j % 2], half * kPairs + pair + j / 2, f[half % kGroups], j % 2);
        mma<typename Format::T>(parts[half], a, inputs[pair], inputs[pair + 1]);
      }
      if (t == unit) result = {parts[0][0] + parts[1][1], parts[0][2] + parts[1][3]};
    }
    float2 scales{1.f, 1.f};
    if constexpr (Format::kScalesSums) scales = Format::scales_of_centred(factors[0], w);
    sums = {fmaf(result.x, scales.x, sums.x), fmaf(result.y, scales.y, sums.y)};
  }
};

}  // namespace moe::gemv
