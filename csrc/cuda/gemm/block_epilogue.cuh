// From a thread's accumulators to the output: scales and bias, the activation, quantisation, and the stores.
//
// A thread has 32 quads of accumulators, numbered (n, r, c): n counts 16 of the tensor cores' columns, r is the half of
// those or of its rows that holds the token, and c is one of two neighbouring columns. With swapped operands these are
// one quad of 32 tokens, and otherwise 16 quads of two tokens. A quad ends as one word of the output, whose rows
// therefore have N / 4 words. Eight neighbouring words leave a warp together, which fills whole sectors.
#pragma once
#include "block_tile.cuh"
#include "cuda/common/l2_policy.cuh"
#include "cuda/common/shared_memory.cuh"

namespace moe {

template <class MainLoop, bool kIsSwapped, class Params>
struct Epilogue {
  using T = typename MainLoop::T;

  float (&acc)[2][64];
  const Params& params;
  const Tile tile;
  EpilogueParams& shared;
  const int warp;
  const int lane;

  // Pair a, and pair b.
  struct Quad {
    float& a0;
    float& a1;
    float& b0;
    float& b1;
  };

  __device__ int token(int n, int r, int c) const {
    return 8 * r + (kIsSwapped ? 16 * n + lane % 4 * 2 + c : 16 * warp + lane / 4);
  }
  __device__ int quad(int n, int c) const { return kIsSwapped ? 8 * warp + lane / 4 : 8 * n + lane % 4 * 2 + c; }
  __device__ Quad at(int n, int r, int c) const {
    const int first = 8 * n + (kIsSwapped ? 4 : 2) * r + c;
    const int second = first + (kIsSwapped ? 2 : 4);
    return {acc[0][first], acc[0][second], acc[1][first], acc[1][second]};
  }

  template <class Work>
  __device__ void for_each_two_quads(Work work) const {
#pragma unroll
    for (int n = 0; n < (kIsSwapped ? MainLoop::kMaxSwappedWidth / 16 : 8); ++n) {
      if (kIsSwapped && n > 0 && 16 * n >= tile.count) break;
      work(n, 0);
      work(n, 1);
    }
  }

  template <class Work>
  __device__ void for_each_quad(Work work) const {
    for_each_two_quads([&](int n, int r) {
      work(at(n, r, 0), n, r, 0);
      work(at(n, r, 1), n, r, 1);
    });
  }

  // Stores make_word(quad) into row row_of_token(token) of a matrix whose rows are `pitch` words apart.
  template <class Word, class Row, class MakeWord>
  __device__ void store(Word* matrix, unsigned pitch, Row row_of_token, MakeWord make_word) const {
    struct alignas(2 * sizeof(Word)) TwoWords {
      Word first;
      Word second;
    };
    const int quads_left = params.gemm.w.n / 4 - tile.n_tile * kQuads;
    if (kIsSwapped && quad(0, 0) >= quads_left) return;
    matrix += tile.n_tile * kQuads + quad(0, 0);
    const int tokens_left = tile.count - token(0, 0, 0);
    auto address = [&](int n, int r, int c) {
      return row_at(matrix, row_of_token(token(n, r, c)), pitch * sizeof(Word));
    };
    Word* const first_rows[] = {address(0, 0, 0), address(0, 1, 0)};
    auto store_word = [eviction = params.gemm.evictions.output](Word* to, Word value) {
      if constexpr (std::is_same_v<Word, uint2>) store_pair(to, value, eviction);  // as the down GEMM's words are
      else *to = value;
    };
    for_each_two_quads([&](int n, int r) {
      const TwoWords words{make_word(at(n, r, 0)), make_word(at(n, r, 1))};
      auto is_inside = [&](int c) { return token(n, r, c) - token(0, 0, 0) < tokens_left; };
      if constexpr (kIsSwapped) {
        Word* const first = n ? address(n, r, 0) : first_rows[r];
        Word* const second = address(n, r, 1);
        if (is_inside(0)) store_word(first, words.first);
        if (is_inside(1)) store_word(second, words.second);
      } else {
        if (is_inside(0) && 8 * n < quads_left) *reinterpret_cast<TwoWords*>(first_rows[r] + 8 * n) = words;
      }
    });
  }

  template <class MakeWord>
  __device__ void store_output(MakeWord make_word) const {
    using Word = decltype(make_word(at(0, 0, 0)));
    auto row_of_token = [&](int token) { return tile.first_row + token; };
    store(reinterpret_cast<Word*>(params.gemm.output), params.gemm.w.n / 4, row_of_token, make_word);
  }

  __device__ static uint2 pack_quad(Quad q) { return {pack<T>(q.a0, q.a1), pack<T>(q.b0, q.b1)}; }

  __device__ void apply_scales_and_bias() const {
    for_each_quad([&](Quad q, int n, int r, int c) {
      const float4 scale = shared.scales[quad(n, c)];
      const float4 bias = shared.biases[quad(n, c)];
      const float2 factors = shared.token_factors[token(n, r, c)];
      auto apply = [&](float& value, float scale, float bias) {
        value = __fmul_rn(fmaf(value * scale, factors.x, bias), factors.y);
      };
      apply(q.a0, scale.x, bias.x);
      apply(q.a1, scale.y, bias.y);
      apply(q.b0, scale.z, bias.z);
      apply(q.b1, scale.w, bias.w);
    });
  }

  __device__ void save_preactivations() const {
    char* const saved = params.gemm.epilogue.saved;
    const int num_quads = params.gemm.w.n / 4;
    auto pair_of_token = [&](int token) { return shared.pairs[token]; };
    if (!has_halves(params.gemm)) return store(reinterpret_cast<uint2*>(saved), num_quads, pair_of_token, pack_quad);
    uint32_t* const gates = reinterpret_cast<uint32_t*>(saved);
    store(gates, 2 * num_quads, pair_of_token, [](Quad q) { return pack<T>(q.a0, q.a1); });
    store(gates + num_quads, 2 * num_quads, pair_of_token, [](Quad q) { return pack<T>(q.b0, q.b1); });
  }

  __device__ void store_partial_sums() const {
    auto row_of_token = [&](int token) { return tile.expert * params.table.dense_rows + tile.first_row + token; };
    // Adding 0 copies. Otherwise ptxas would try to keep a quad's accumulators in neighbouring registers, and spill.
    auto copy = [](Quad q) { return float4{q.a0 + 0.f, q.a1 + 0.f, q.b0 + 0.f, q.b1 + 0.f}; };
    store(reinterpret_cast<float4*>(params.gemm.output), params.gemm.w.n / 4, row_of_token, copy);
  }

  __device__ void apply_relu2() const {
    for_each_quad([](Quad q, auto...) {
      q.a0 = relu2(q.a0);
      q.a1 = relu2(q.a1);
      q.b0 = relu2(q.b0);
      q.b1 = relu2(q.b1);
    });
  }

  // Leaves a gated quad's two results in its first pair.
  __device__ void apply_gate() const {
    const FittedActivation& a = params.gemm.epilogue.activation;
    if (a.is_plain_silu) {
      unsigned lowest = 0;  // the bits of a negative float grow with its size
      for_each_quad(
          [&](Quad q, auto...) { lowest = __vimax3_u32(lowest, __float_as_uint(q.a0), __float_as_uint(q.a1)); });
      if (lowest <= __float_as_uint(kLeastFastGate))
        return for_each_quad([](Quad q, auto...) {
          q.a0 = fast_silu(q.a0) * q.b0;
          q.a1 = fast_silu(q.a1) * q.b1;
        });
      return for_each_quad([](Quad q, auto...) {
        q.a0 = silu(q.a0) * q.b0;
        q.a1 = silu(q.a1) * q.b1;
      });
    }
    for_each_quad([&](Quad q, auto...) {
      q.a0 = gate(a, q.a0, a.interleaved ? q.a1 : q.b0);
      q.a1 = gate(a, a.interleaved ? q.b0 : q.a1, q.b1);
    });
  }

  // A gated N tile yields exactly one group for each token. Divides it by its scale, and stores that.
  __device__ void scale_by_group() const {
    static_assert(kBlockN / 2 == kFp8Block);
    float by_token[kIsSwapped ? MainLoop::kMaxSwappedWidth / 16 : 1][2][2] = {};  // the maximum, and then 1 / scale
    auto of_token = [&](int n, int r, int c) -> float& { return kIsSwapped ? by_token[n][r][c] : by_token[0][r][0]; };
    auto for_each_token = [&](auto work) {
      if constexpr (kIsSwapped) {
        for_each_quad([&](Quad, int n, int r, int c) { work(n, r, c); });
      } else {
        work(0, 0, 0);
        work(0, 1, 0);
      }
    };
    for_each_quad([&](Quad q, int n, int r, int c) {
      of_token(n, r, c) = fmaxf(of_token(n, r, c), fmaxf(fabsf(q.a0), fabsf(q.a1)));
    });
    for_each_token([&](int n, int r, int c) {
      float& maximum = of_token(n, r, c);
#pragma unroll
      for (int distance = kIsSwapped ? 4 : 1; distance < (kIsSwapped ? 32 : 4); distance *= 2)
        maximum = fmaxf(maximum, __shfl_xor_sync(kAllLanes, maximum, distance));
      if (kIsSwapped && lane < 4) atomicMax(shared.maxima + token(n, r, c), __float_as_uint(maximum));
    });
    if (kIsSwapped) named_barrier_sync<32 * kMmaWarps>(1);
    const Scales& scales = params.gemm.epilogue.output_scales;
    for_each_token([&](int n, int r, int c) {
      const float maximum = kIsSwapped ? __uint_as_float(shared.maxima[token(n, r, c)]) : of_token(n, r, c);
      const float scale = fmaxf(maximum, kLeastMaximum) * (1.f / kFp8Max);
      if (quad(0, 0) == 0 && token(n, r, c) < tile.count)
        scales.data[(tile.first_row + token(n, r, c)) * scales.row_stride + tile.n_tile * scales.group_stride] = scale;
      of_token(n, r, c) = __fdividef(1.f, scale);
    });
    for_each_quad([&](Quad q, int n, int r, int c) {
      q.a0 *= of_token(n, r, c);
      q.a1 *= of_token(n, r, c);
    });
  }

  __device__ void scale_statically() const {
    const float inverse = __fdividef(1.f, __ldg(params.gemm.epilogue.output_scales.data));
    for_each_quad([&](Quad q, auto...) {
      q.a0 = scale_for_fp8(q.a0, inverse);
      q.a1 = scale_for_fp8(q.a1, inverse);
    });
  }

  __device__ void run() const {
    if (params.has_scale_or_bias) apply_scales_and_bias();
    if constexpr (MainLoop::kMaySplitK)
      if (params.gemm.split_k > 1) return store_partial_sums();
    if (params.gemm.epilogue.saved) save_preactivations();
    if (!is_gated(params.gemm)) {
      if (is_relu2(params.gemm)) apply_relu2();
      return store_output(pack_quad);
    }
    apply_gate();
    if constexpr (std::is_same_v<typename MainLoop::Input, fp8>) {
      const Scales& scales = params.gemm.epilogue.output_scales;
      if constexpr (MainLoop::kHasGroupScales)
        if (scales.scaling == Scaling::kGroup) scale_by_group();
      if (scales.scaling == Scaling::kStatic) scale_statically();
      if (scales.scaling != Scaling::kNone) return store_output([&](Quad q) { return uint16_t(pack_fp8(q.a0, q.a1)); });
    }
    store_output([](Quad q) { return pack<T>(q.a0, q.a1); });
  }
};

}  // namespace moe
