// The GEMV kernel's main loop: one K tile of a warp's 16 weight rows, which goes from memory straight to registers.
//
//   sums[16 rows] += dequantize(codes[16, kInputs]) * input[kInputs]
//
// Lane 4g + t reads rows 2g and 2g + 1 in chunks of 16 bytes. A quad's four chunks are a unit, and a K tile has up to
// four units. There is one token for the 8 columns of an mma, so column 2u + h takes half h of each chunk of unit u.
// A lane then loads its inputs once for the whole K tile, and the sums of unit t end in lane t of each quad.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/gemm/warp_tile.cuh"

namespace moe::gemv {

// Caches evict it first. Not through the read-only path: ptxas would move such a load below the wait for the previous
// kernel.
__device__ inline void load_chunk(uint32_t (&words)[4], const char* from, bool is_inside) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.cs.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(from), "r"(int(is_inside)));
}

template <class Format, int kUnits>
struct KTile {
  static constexpr int kChunkBytes = 16;
  static constexpr int kUnitBytes = 4 * kChunkBytes;
  static constexpr int kBytes = kUnits * kUnitBytes;  // of a row
  static constexpr int kChunkInputs = 8 * kChunkBytes / Format::kBits;
  static constexpr int kUnitInputs = 4 * kChunkInputs;
  static constexpr int kInputs = kUnits * kUnitInputs;
  static constexpr int kPairs = kChunkInputs / 4;                               // of inputs, in half a chunk
  static constexpr int kGroups = ceil_div(kChunkInputs, Format::kGroupInputs);  // of a chunk
  static constexpr bool kHasUnitScales = Format::kGroupInputs >= 128;           // lane t then holds those of unit t
  static_assert(kUnits <= 4 && kBytes <= kTileBytes, "an mma has two columns for each unit");
  static_assert(kGroups <= 2, "half a chunk lies in one group");

  const Weights& w;
  const int k_left;  // from the K tile's first input to the warp's last; chunks past that meet inputs of zero
  const unsigned t = lane_id() % 4;
  uint32_t codes[kUnits][2][4] = {};  // by unit and row
  uint32_t inputs[kPairs];
  QuantParams quant[kUnits * kGroups];

  __device__ void load_codes(const char* first_row) {
    const char* rows[] = {first_row, first_row + w.row_stride};
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) {
      const int unit = i / 2;
      const int row = i % 2;
      const bool is_inside = unit * kUnitInputs < k_left - int(t * kChunkInputs);
      load_chunk(codes[unit][row], rows[row] + unit * kUnitBytes, is_inside);
    }
  }

  // Scales are counted in what a lane loads at once: those of its two rows, or of their block. A chunk past the end
  // of the row takes its last group's.
  __device__ void load_quant(unsigned first_k, unsigned first_scale, unsigned group_stride) {
    using Scales = std::conditional_t<Format::kScaleBytes == 1, uint16_t, uint32_t>;
    constexpr int kLoads = kHasUnitScales ? 1 : kUnits * kGroups;
    const unsigned own_k = first_k + t * (kHasUnitScales ? kUnitInputs : kChunkInputs);
    unsigned index[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned k = min(own_k + i / kGroups * kUnitInputs + i % kGroups * Format::kGroupInputs, w.k - 1u);
      const unsigned group = Format::kHasZeros ? k >> w.group_shift : k / Format::kGroupInputs;
      index[i] = first_scale + group * group_stride;
      quant[i] = Format::absent(w);
    }
    if (Format::kScaleBytes == 1 || w.group_scales)
      for (int i = 0; i < kLoads; ++i)
        quant[i].scales = __ldca(reinterpret_cast<const Scales*>(w.group_scales) + index[i]);
    if (Format::kHasZeros && w.zeros)
      for (int i = 0; i < kLoads; ++i) quant[i].zeros = __ldca(reinterpret_cast<const uint16_t*>(w.zeros) + index[i]);
  }

  // Where in a K tile this lane's inputs start.
  __device__ static unsigned own_input() {
    const unsigned unit = lane_id() / 8;
    const unsigned half = lane_id() / 4 % 2;
    const unsigned chunk = lane_id() % 4;
    return unit * kUnitInputs + chunk * kChunkInputs + half * kChunkInputs / 2;
  }

  __device__ void load_inputs(const char* own) {
    using Vector = std::conditional_t<Format::kBits == 16, uint2, uint4>;
    const bool is_inside = int(own_input()) < k_left;
#pragma unroll
    for (int i = 0; i < sizeof(inputs) / sizeof(Vector); ++i)
      reinterpret_cast<Vector*>(inputs)[i] = is_inside ? __ldcg(reinterpret_cast<const Vector*>(own) + i) : Vector{};
  }

  // The lane's two rows times a unit, in the columns of `b`: lane t gets columns 2t and 2t + 1, added up. `As` is the
  // format's policy for the type of `b`.
  template <bool kScalesSums, class As = Format>
  __device__ float2 multiply_unit(int unit, const QuantParams (&prepared)[kGroups], const uint32_t (&b)[kPairs]) const {
    NanWatch<As> nans[2];
    float sums[2][4] = {};  // by half of the chunks
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int half = i % 2;
      const int first_pair = i - half;
      uint32_t a[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int row = j % 2;
        const int pair = half * kPairs + first_pair + j / 2;  // inputs 2 * pair and 2 * pair + 1 of the chunk
        const int word = Format::kBits == 8 ? pair / 2 : pair % 4;
        const int r = Format::kBits == 8 ? pair % 2 : pair / 4;
        a[j] = weight_pair<As, kScalesSums>(codes[unit][row][word], r, prepared[half % kGroups], row);
        nans[row].see(codes[unit][row][word], r);
        if (i == kPairs - 1 && j >= 2) a[j] = nans[row].spoil(a[j]);
      }
      mma<typename As::T>(sums[half], a, b[first_pair], b[first_pair + 1]);
    }
    return {sums[0][0] + sums[1][1], sums[0][2] + sums[1][3]};
  }

  // Lane t gets the sums of unit t. Scales go to the weights, or, where a unit has but one, to its sums.
  template <bool kScalesSums, class As = Format>
  __device__ void multiply_by_unit(float2& sums, const uint32_t (&b)[kPairs], float factor = 1.f) const {
    const QuantParams own = kHasUnitScales ? Format::prepare(quant[0], w) : QuantParams{};
    float2 result{};
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit * kUnitInputs >= k_left) break;
      QuantParams prepared[kGroups] = {};
      if constexpr (kHasUnitScales && Format::kHasZeros) prepared[0].zeros = __shfl_sync(kAllLanes, own.zeros, unit, 4);
      if constexpr (!kHasUnitScales && Format::kScaleBytes)
        for (int group = 0; group < kGroups; ++group)
          prepared[group] = Format::prepare(quant[unit * kGroups + group], w);
      const float2 product = multiply_unit<kScalesSums, As>(unit, prepared, b);
      if (t == unit) result = product;
    }
    float2 scales{1.f, 1.f};
    if constexpr (kScalesSums) scales = As::sum_scales(quant[0], w);
    sums = {fmaf(result.x * factor, scales.x, sums.x), fmaf(result.y * factor, scales.y, sums.y)};
  }

  // FP8 codes take one instruction to become float16, and over four to become bfloat16. So the inputs are converted
  // instead, times the power of two that puts the largest at 2^14. That is exact unless they span more than 2^31, and
  // then this does nothing and returns false.
  __device__ bool multiply_in_float16(float2& sums) const {
    __nv_bfloat162 sizes = __habs2(bits_as<__nv_bfloat162>(inputs[0]));
#pragma unroll
    for (int i = 1; i < kPairs; ++i) sizes = __hmax2(sizes, __habs2(bits_as<__nv_bfloat162>(inputs[i])));
    const uint32_t own = bits_as<uint32_t>(sizes);
    // Biased, and at least 32, so that both factors and the product with kSumScale are normal numbers.
    const uint32_t exponent = max(__reduce_max_sync(kAllLanes, max(own, own << 16)) >> 23, 32u);
    const float factor = __uint_as_float((127 + 127 + 14 - exponent) << 23);
    const float inverse = __uint_as_float((exponent - 14) << 23);
    uint32_t b[kPairs];
    uint32_t differences = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 values = unpack<bf16>(inputs[i]);
      b[i] = pack<half>(values.x * factor, values.y * factor);
      const float2 kept = unpack<half>(b[i]);
      differences |= pack<bf16>(kept.x * inverse, kept.y * inverse) ^ inputs[i];
    }
    if (__builtin_expect(__any_sync(kAllLanes, differences), false)) return false;
    multiply_by_unit<true, Fp8<half>>(sums, b, inverse * Fp8<half>::kSumScale);
    return true;
  }

  // To scale the sums of small groups, an mma must not add up a unit's chunks. So for each unit, column 2t + h takes
  // half h of chunk t and zeros for the other chunks. Lane t gets the sums of its own chunk, whose scales it holds.
  __device__ void multiply_by_chunk(float2& sums) const {
    static_assert(kGroups == 1 && !kHasUnitScales);
    const unsigned lane = lane_id();
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit > 0 && unit * kUnitInputs >= k_left) break;
      uint32_t b[kPairs];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const uint32_t pair = __shfl_sync(kAllLanes, inputs[i], 8 * unit + lane % 8);
        b[i] = lane / 8 == t ? pair : 0;
      }
      const float2 product = multiply_unit<true>(unit, {Format::prepare(quant[unit], w)}, b);
      const float2 scales = Format::sum_scales(quant[unit], w);
      sums = {fmaf(product.x, scales.x, sums.x), fmaf(product.y, scales.y, sums.y)};
    }
  }

  // Adds to `sums` this lane's part of its two rows times the input. The parts of a quad's lanes add up to the whole.
  __device__ void multiply(float2& sums) const {
    static_assert(Format::kScalesSums || !kHasUnitScales, "large groups' scales are not passed among the lanes");
    if constexpr (Format::kScalesSums && !kHasUnitScales) {
      multiply_by_chunk(sums);
    } else if constexpr (Format::kHasMisfits && !Format::kScalesSums) {
      uint32_t misfits = 0;
#pragma unroll
      for (const QuantParams& loaded : quant) misfits |= Format::misfits(loaded.scales, w);
      if (__builtin_expect(__any_sync(kAllLanes, misfits), false)) multiply_by_chunk(sums);
      else multiply_by_unit<false>(sums, inputs);
    } else {
      if constexpr (kConvertsFp8 && std::is_same_v<Format, Fp8<bf16>>)
        if (multiply_in_float16(sums)) return;
      multiply_by_unit<Format::kScalesSums>(sums, inputs);
    }
  }
};

}  // namespace moe::gemv
