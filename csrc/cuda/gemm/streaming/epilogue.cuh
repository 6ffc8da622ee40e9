// From the streaming kernel's accumulators to the output: scales and bias, the split-K sum, the activation, the stores.
//
// Lane 4g + t holds weight rows 2g and 2g + 1 for tokens 2t and 2t + 1 of each mma's 8, as acc[2 * row + token].
#pragma once
#include "scheduler.cuh"

namespace moe::streaming {

template <class Format, int kMmas>
struct Epilogue {
  using T = typename Format::T;
  static constexpr int kWarpBytes = 32 * sizeof(float4);
  static_assert(2 * kWarpBytes == kSplitKBytes);

  const Params& params;
  const MTile& tile;
  const unsigned g = lane_id() / 4;
  const unsigned first_token = lane_id() % 4 * 2;
  float router_weights[kMmas][2];
  float scales[2];
  uint32_t biases[2];
  uint32_t exchange;  // this lane's address in the first of two split-K buffers, which take turns
  bool is_second_buffer = false;

  __device__ Epilogue(const Params& params, const MTile& tile, uint32_t memory)
      : params(params),
        tile(tile),
        exchange(memory + 16 * (32 * (threadIdx.y * blockDim.z + threadIdx.z) + lane_id())) {
    const float own = is_weighted(params.gemm) ? widen(tile.weight, tile.weight_dtype) : 1.f;
#pragma unroll
    for (int i = 0; i < 2 * kMmas; ++i)
      router_weights[i / 2][i % 2] = __shfl_sync(kAllLanes, own, i / 2 * kMmaTokens + first_token + i % 2);
  }

  // Of the warps that split K, the first adds the bias.
  __device__ void load_row_terms(unsigned n_tile) {
    const Weights& w = params.gemm.w;
    const size_t index = size_t(tile.expert) * w.n + params.warp_tiles.row(n_tile, 2 * g);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      scales[row] = Format::kBits < 16 && w.row_scales ? __ldcg(w.row_scales + index + row) : 1.f;
      biases[row] = w.bias.data && threadIdx.z == 0 ? read_bits(w.bias, index + row) : 0;
    }
  }

  __device__ void scale(int mma, bool has_row_terms, float (&acc)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = acc[i] * Format::kSumScale * router_weights[mma][i % 2];
    if (!has_row_terms) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = widen(biases[i / 2], params.gemm.w.bias.dtype);
      acc[i] = fmaf(acc[i], scales[i / 2], weights_bias(params.gemm) ? bias * router_weights[mma][i % 2] : bias);
    }
  }

  // Leaves the sum of all splits with the first.
  __device__ void reduce_split_k(float (&acc)[4]) {
    const uint32_t own = exchange + (is_second_buffer ? params.split_k_bytes : 0);
    is_second_buffer = !is_second_buffer;
    shared_at<float4>(own) = {acc[0], acc[1], acc[2], acc[3]};
    __syncthreads();
    if (threadIdx.z) return;
#pragma unroll 4
    for (unsigned split = 1; split < blockDim.z; ++split) {
      const float4 other = shared_at<float4>(own + kWarpBytes * split);
      acc[0] += other.x;
      acc[1] += other.y;
      acc[2] += other.z;
      acc[3] += other.w;
    }
  }

  __device__ void store(unsigned n_tile, int mma, float (&acc)[4]) const {
    const Gemm& gemm = params.gemm;
    const int token = kMmaTokens * mma + first_token;
    // A lane's two weight rows make one word of the output, and a tile has 8 words.
    auto store_words = [&](unsigned index, auto make_word) {
      using Word = decltype(make_word(0.f, 0.f));
      for (int i = 0; i < 2; ++i) {
        const unsigned row = __shfl_sync(kAllLanes, tile.row, token + i);
        Word* words = reinterpret_cast<Word*>(row_at(gemm.output, row, params.output_pitch));
        if (token + i < tile.count) words[8 * n_tile + index] = make_word(acc[i], acc[2 + i]);
      }
    };
    if (gemm.epilogue.activation.function == Function::kIdentity)
      return store_words(g, [](float even, float odd) { return pack<T>(even, odd); });
    if (is_relu2(gemm)) return store_words(g, [](float even, float odd) { return pack<T>(relu2(even), relu2(odd)); });
    // A lane gives one of its rows for one of the other half, and then has a gate and its up.
    if (has_halves(gemm))
      for (int i = 0; i < 2; ++i) {
        const bool has_gates = g < 4;
        const float other = __shfl_xor_sync(kAllLanes, has_gates ? acc[2 + i] : acc[i], 16);
        acc[i] = has_gates ? acc[i] : other;
        acc[2 + i] = has_gates ? other : acc[2 + i];
      }
    store_words(has_halves(gemm) ? g % 4 * 2 + g / 4 : g,
                [&](float first, float second) { return T(gate(gemm.epilogue.activation, first, second)); });
  }
};

}  // namespace moe::streaming
