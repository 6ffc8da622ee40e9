// The streaming kernel's main loop. For one N tile of 16 weight rows, and one K tile of 128 bytes of each:
//
//   acc[16 rows, 8 tokens] += dequantize(codes[16, kTileK]) * input[8 tokens, kTileK]^T, for up to 4 sets of 8 tokens
//
// Weights are the A operand of mma.sync and tokens the B operand. Lane 4g + t has the accumulators of rows 2g, 2g + 1.
//
// Every warp has its own pipeline of two stages in shared memory, which it refills by cp.async as it goes, from one N
// tile into its next. Warps therefore do not wait for each other, and short rows keep as many bytes in flight as long
// ones. More stages leave room for fewer warps, and are slower.
#pragma once
#include "cuda/common/dequantize.cuh"
#include "cuda/common/l2_policy.cuh"
#include "cuda/common/mma.cuh"
#include "scheduler.cuh"

namespace moe::streaming {

// A staged token's vectors of 16 bytes change places by this, which puts 8 tokens' reads into different banks.
__device__ inline unsigned swizzle_of(unsigned token) { return (token % 4 * 2 + token / 4 % 2) * 16; }

// Under `#pragma unroll`, nvcc leaves some of the loop over slices rolled, and its fragments in local memory.
template <int kCount, class Body>
__device__ __forceinline__ void static_for(Body body) {
  if constexpr (kCount > 1) static_for<kCount - 1>(body);
  body(kCount - 1);
}

template <class Format>
struct MainLoop {
  static constexpr int kTileK = 8 * kTileBytes / Format::kBits;
  static constexpr int kSlices = kTileK / 16;  // one mma.sync deep
  static constexpr int kGroups = Format::kScaleBytes ? kTileK / Format::kGroupInputs : 0;

  // A quad's lanes need the same scales and zero points, so of many groups each lane prepares a quarter.
  static constexpr bool kSharesGroups = kGroups >= 4;
  template <int kQuarters>
  static constexpr int kOwnGroups = kSharesGroups ? kGroups * kQuarters / 16 : 0;

  // A lane copies one group's scales for half of the N tile, whose 8 rows are neighbours even between gate and up.
  static constexpr int kHalfBytes = Format::kScaleBytes * (Format::kHasBlocks ? 1 : 8);
  using HalfScales = std::conditional_t<kHalfBytes == 16, uint4, std::conditional_t<kHalfBytes == 8, uint2, float>>;

  // A stage has the codes, then the scales and then the zero points, both by group and by half of the N tile.
  static constexpr int kScalesAt = kWarpN * kTileBytes;
  static constexpr int kZerosAt = kScalesAt + 2 * kGroups * kHalfBytes;
  static constexpr int kStageBytes = ceil_div(kZerosAt + Format::kHasZeros * kWarpN * kGroups, 128) * 128;

  static_assert(kWarpN == 16 && kTileBytes == 128, "each lane copies 16 bytes of four rows, in a swizzle of 128 bytes");
  static_assert(kNumStages == 2, "a stage's address is found from the other's");
  static_assert(2 * kGroups <= 32, "a lane copies the scales of one group and half");
  static_assert(kStageBytes <= kMaxStageBytes, "the planner counts on this");

  const Params& params;
  const unsigned lane = lane_id();

  // In a stage, a row's vector v lies at v ^ (row / 2), so that ldmatrix meets no bank conflict.
  const uint32_t write_offset = settled(lane / 8 * 4 * kTileBytes + ((lane % 8) ^ (lane / 8 * 2)) * 16);
  const uint32_t read_offset = settled((lane % 8 * 2 + lane / 8 % 2) * kTileBytes + ((lane / 16) ^ (lane % 8)) * 16);
  uint32_t stage;
  uint32_t both_stages;  // the sum of their addresses

  // The K tile that is to be loaded next.
  const char* values;
  int n_tiles_left;
  int k = 0;           // from the warp's first K tile
  int k_end;           // the k at which this lane's codes have left the row
  unsigned scale_k;    // an input of the group whose scales this lane copies, at k = 0
  unsigned scale_row;  // where those are in group 0: in halves of N tiles, or with blocks in rows

  __device__ MainLoop(const Params& params, int expert, int first_n_tile, int end, uint32_t memory)
      : params(params),
        stage(memory),
        both_stages(settled(2 * memory + kStageBytes)),
        n_tiles_left(end - first_n_tile) {
    const Weights& w = params.gemm.w;
    const unsigned warp_k = threadIdx.z * kTileK;
    const unsigned lane_k = warp_k + lane % 8 * (kTileK / 8);
    values = w.values + unsigned(expert) * w.expert_stride + lane_k * Format::kBits / 8;
    values = row_at(values, params.warp_tiles.row(first_n_tile, lane / 8 * 4), w.row_stride);
    k_end = settled(w.k - lane_k);
    scale_k = settled(warp_k + lane / 2 * Format::kGroupInputs);
    const unsigned first_scale = expert * params.expert_scales;
    const unsigned row = params.warp_tiles.row(first_n_tile, lane % 2 * 8);
    scale_row = Format::kHasBlocks ? first_scale * kFp8Block + row : first_scale + row / 8;
  }

  __device__ void wait_for_stage() const {
    wait_for_copies<kNumStages - 1>();
    __syncwarp();
  }

  // Starts to load the next K tile into the current stage, and moves on. Codes past the end of a row are zeros.
  __device__ void refill() {
    if (n_tiles_left > 0) {
      const char* from = values;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t to = ((stage + write_offset) ^ (i / 2 * 16)) + i * kTileBytes;
        copy_vector(to, from, k < k_end, params.gemm.evictions.weights);
        from += params.gemm.w.row_stride;
      }
      if constexpr (kGroups > 0) refill_quant();
      k += params.k_stride;
      const bool ends_n_tile = k > params.last_k;
      values += ends_n_tile ? params.round_bytes : params.k_stride_bytes;
      if (ends_n_tile) {
        k = 0;
        n_tiles_left -= blockDim.y;
        scale_row += Format::kHasBlocks ? params.round_rows : params.round_rows / 8;
      }
    }
    commit_copies();
    stage = both_stages - stage;
  }

  __device__ void refill_quant() const {
    const Weights& w = params.gemm.w;
    const unsigned group = min(scale_k + k, params.last_input) >> w.group_shift;
    const unsigned index =
        Format::kHasBlocks ? scale_row / kFp8Block * w.num_groups + group : group * params.group_stride + scale_row;
    const bool is_used = lane < 2 * kGroups;
    if (is_used && params.has_scales)
      copy<HalfScales>(stage + kScalesAt + lane * kHalfBytes, row_at(w.group_scales, index, kHalfBytes));
    if (Format::kHasZeros && is_used && params.has_zeros)
      copy<uint2>(stage + kZerosAt + lane * 8, row_at(w.zeros, index, 8));
  }

  __device__ QuantParams read_quant(int group) const {
    const uint32_t scales = stage + kScalesAt + 2 * kHalfBytes * group;
    const uint32_t zeros = stage + kZerosAt + kWarpN * group;
    const unsigned g = lane / 4;
    QuantParams quant = Format::absent(params.gemm.w);
    if (Format::kScaleBytes == 1) quant.scales = shared_at<uint16_t>(scales + 2 * g);
    else if (params.has_scales) quant.scales = shared_at<uint32_t>(scales + 4 * (Format::kHasBlocks ? g / 4 : g));
    if (Format::kHasZeros && params.has_zeros) quant.zeros = shared_at<uint16_t>(zeros + 2 * g);
    return quant;
  }

  // Which of an mma's tokens this lane reads, and where it starts to. A dot product may take its inputs in any order,
  // so with 8-bit codes a lane takes four neighbouring ones.
  __device__ unsigned own_token() const { return Format::kBits == 8 ? lane / 4 : lane % 8; }
  __device__ unsigned own_offset() const {
    return (Format::kBits == 8 ? lane % 4 * 8 : lane / 8 * 16) ^ swizzle_of(own_token());
  }

  // acc[n] += the current stage times the 8 tokens of mma n, which this lane reads from tokens[n] + offset.
  template <int kMmas, int kQuarters = 4>
  __device__ void multiply(const uint32_t* tokens, unsigned offset, float (*acc)[4]) const {
    QuantParams own[kOwnGroups<kQuarters> + 1];  // an array cannot be empty
#pragma unroll
    for (int i = 0; i < kOwnGroups<kQuarters>; ++i) own[i] = read_quant(4 * i + lane % 4);

    if constexpr (Format::kHasMisfits && !Format::kScalesSums) {
      static_assert(kSharesGroups, "the warp finds misfits among the scales that its lanes share");
      uint32_t misfits = 0;
#pragma unroll
      for (int i = 0; i < kOwnGroups<kQuarters>; ++i) misfits |= Format::misfits(own[i].scales, params.gemm.w);
      if (__builtin_expect(__any_sync(kAllLanes, misfits), false))
        return multiply_stage<kMmas, kQuarters, true>(tokens, offset, own, acc);
    }
    multiply_stage<kMmas, kQuarters, Format::kScalesSums>(tokens, offset, own, acc);
  }

  // A group's parameters, ready for use.
  struct Group {
    QuantParams quant;
    float2 sum_scales;
  };

  template <bool kScalesSums>
  __device__ Group prepare(QuantParams loaded) const {
    Group group{Format::prepare(loaded, params.gemm.w)};
    if constexpr (kScalesSums) group.sum_scales = Format::sum_scales(loaded, params.gemm.w);
    return group;
  }

  // What another lane of the quad has prepared. Shuffles are never optimised away, so only what is used goes.
  template <bool kScalesSums>
  __device__ static Group take_from(const Group& own, int source) {
    auto take = [&](auto value) { return __shfl_sync(kAllLanes, value, source, 4); };
    Group group{};
    if constexpr (kScalesSums) group.sum_scales = {take(own.sum_scales.x), take(own.sum_scales.y)};
    else group.quant.scales = take(own.quant.scales);
    if constexpr (Format::kHasZeros) group.quant.zeros = take(own.quant.zeros);
    return group;
  }

  // The A operand for a slice of 16 inputs, from a quarter of the stage.
  template <bool kScalesSums>
  __device__ static void weight_fragment(const uint32_t (&words)[4], int slice, QuantParams quant,
                                         NanWatch<Format> (&nans)[2], uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      constexpr int kPairsOfWord = 16 / Format::kBits;
      const int row = i % 2;
      const int pair = 2 * slice + i / 2;
      const uint32_t word = words[pair / kPairsOfWord * 2 + row];
      a[i] = weight_pair<Format, kScalesSums>(word, pair % kPairsOfWord, quant, row);
      nans[row].see(word, pair % kPairsOfWord);
    }
  }

  template <int kMmas, int kQuarters, bool kScalesSums>
  __device__ void multiply_stage(const uint32_t* tokens, unsigned offset, const QuantParams* own_loaded,
                                 float (*acc)[4]) const {
    constexpr int kSlicesOfQuarter = kSlices / 4;
    constexpr int kSlicesOfGroup = Format::kGroupInputs / 16;
    constexpr int kLastSlice = kQuarters * kSlicesOfQuarter - 1;
    Group own[kOwnGroups<kQuarters> + 1];
#pragma unroll
    for (int i = 0; i < kOwnGroups<kQuarters>; ++i) own[i] = prepare<kScalesSums>(own_loaded[i]);

    Group group;
    NanWatch<Format> nans[2];
    uint32_t words[4];
    uint32_t b[kMmas][4];
    float partial_sums[kMmas][4];
    static_for<kLastSlice + 1>([&](const int slice) __attribute__((always_inline)) {
      const bool starts_group = slice % kSlicesOfGroup == 0;
      const bool ends_group = (slice + 1) % kSlicesOfGroup == 0;
      if (slice % kSlicesOfQuarter == 0) load_matrices(words, (stage + read_offset) ^ (slice / kSlicesOfQuarter * 32));
      if (kGroups > 0 && starts_group) {
        const int index = slice / kSlicesOfGroup;
        if constexpr (kSharesGroups) group = take_from<kScalesSums>(own[index / 4], index % 4);
        else group = prepare<kScalesSums>(read_quant(index));
      }
      uint32_t a[4];
      weight_fragment<kScalesSums>(words, slice % kSlicesOfQuarter, group.quant, nans, a);
      if (slice == kLastSlice)
        for (int row = 0; row < 2; ++row) a[row] = nans[row].spoil(a[row]);

#pragma unroll
      for (int n = 0; n < kMmas; ++n) {
        const uint32_t from = ((tokens[n] + offset) ^ (slice % 4 * 32)) + slice / 4 * 128;
        const int first = slice % 2 * 2;  // one ldmatrix serves two slices
        if constexpr (Format::kBits == 8) reinterpret_cast<uint2&>(b[n][first]) = shared_at<uint2>(from);
        else if (first == 0) load_matrices(b[n], from);
        if (starts_group)
          for (float& sum : partial_sums[n]) sum = 0.f;
        mma<typename Format::T>(kScalesSums ? partial_sums[n] : acc[n], a, b[n][first], b[n][first + 1]);
        if (kScalesSums && ends_group) add_scaled(acc[n], partial_sums[n], group.sum_scales);
      }
    });
  }
};

}  // namespace moe::streaming
