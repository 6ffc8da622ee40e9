// From a thread's sums to the output: scales and bias, the activation, rounding, and the stores.
//
// A thread has 32 quads of sums, numbered (n, r, c). On its side these are one quad of 32 tokens, and upright 16 quads
// of two tokens. A quad ends as one word of the output, whose rows are therefore a quarter as many words as there are
// rows of weights. Eight neighbouring words leave a warp together, which fills whole sectors.
#pragma once
#include "pipeline.cuh"
#include "wgmma.cuh"

namespace moe {

template <class Product, bool kIsUpright>
struct Epilogue {
  using T = typename Product::T;

  float (&sums)[2][64];
  const Job& job;
  const Tile tile;
  Terms& terms;
  const int warp, lane;

  struct Quad {
    float &a0, &a1, &b0, &b1;  // the two pairs
  };

  __device__ int token(int n, int r, int c) const {
    return 8 * r + (kIsUpright ? 16 * warp + lane / 4 : 16 * n + lane % 4 * 2 + c);
  }
  __device__ int quad(int n, int c) const { return kIsUpright ? 8 * n + lane % 4 * 2 + c : 8 * warp + lane / 4; }
  __device__ Quad at(int n, int r, int c) const {
    const int i = 8 * n + (kIsUpright ? 2 : 4) * r + c, j = i + (kIsUpright ? 4 : 2);
    return {sums[0][i], sums[0][j], sums[1][i], sums[1][j]};
  }

  template <class Work>
  __device__ void each_two(Work work) const {
#pragma unroll
    for (int n = 0; n < (kIsUpright ? 8 : Product::kWidest / 16); ++n) {
      if (!kIsUpright && n > 0 && 16 * n >= tile.count) break;
      work(n, 0), work(n, 1);
    }
  }

  template <class Work>
  __device__ void each(Work work) const {
    each_two([&](int n, int r) { work(at(n, r, 0), n, r, 0), work(at(n, r, 1), n, r, 1); });
  }

  // Stores word(quad) into row row_of_token(token) of a matrix whose rows are `pitch` words apart.
  template <class Word, class Row, class MakeWord>
  __device__ void store(Word* matrix, unsigned pitch, Row row_of_token, MakeWord word) const {
    struct alignas(2 * sizeof(Word)) Both {
      Word first, second;
    };
    const int quads = job.gemm.w.n / 4 - tile.strip * kQuads;
    if (!kIsUpright && quad(0, 0) >= quads) return;
    matrix += tile.strip * kQuads + quad(0, 0);
    const int tokens = tile.count - token(0, 0, 0);
    auto to = [&](int n, int r, int c) { return row_at(matrix, row_of_token(token(n, r, c)), pitch * sizeof(Word)); };
    Word* const rows[] = {to(0, 0, 0), to(0, 1, 0)};
    auto put = [reused = Reused(job.config.keeps_output)](Word* to, Word value) {
      if constexpr (std::is_same_v<Word, uint2>) reused.store(to, value);  // as the second projection's words are
      else *to = value;
    };
    each_two([&](int n, int r) {
      const Both both{word(at(n, r, 0)), word(at(n, r, 1))};
      auto is_inside = [&](int c) { return token(n, r, c) - token(0, 0, 0) < tokens; };
      if constexpr (kIsUpright) {
        if (is_inside(0) && 8 * n < quads) *reinterpret_cast<Both*>(rows[r] + 8 * n) = both;
      } else {
        Word *first = n ? to(n, r, 0) : rows[r], *second = to(n, r, 1);
        if (is_inside(0)) put(first, both.first);
        if (is_inside(1)) put(second, both.second);
      }
    });
  }

  template <class MakeWord>
  __device__ void store_output(MakeWord word) const {
    using Word = decltype(word(at(0, 0, 0)));
    auto place = [&](int token) { return tile.first_row + token; };
    store(reinterpret_cast<Word*>(job.gemm.output), job.gemm.w.n / 4, place, word);
  }

  __device__ static uint2 whole(Quad q) { return {pack<T>(q.a0, q.a1), pack<T>(q.b0, q.b1)}; }

  __device__ void apply_terms() const {
    each([&](Quad q, int n, int r, int c) {
      const float4 scale = terms.scales[quad(n, c)], bias = terms.biases[quad(n, c)];
      const float2 of_token = terms.tokens[token(n, r, c)];
      auto apply = [&](float& sum, float scale, float bias) {
        sum = __fmul_rn(fmaf(sum * scale, of_token.x, bias), of_token.y);
      };
      apply(q.a0, scale.x, bias.x), apply(q.a1, scale.y, bias.y);
      apply(q.b0, scale.z, bias.z), apply(q.b1, scale.w, bias.w);
    });
  }

  __device__ void save() const {
    const int quads = job.gemm.w.n / 4;
    auto slot = [&](int token) { return terms.slots[token]; };
    if (!has_halves(job.gemm)) return store(reinterpret_cast<uint2*>(job.gemm.epilogue.saved), quads, slot, whole);
    uint32_t* gates = reinterpret_cast<uint32_t*>(job.gemm.epilogue.saved);
    store(gates, 2 * quads, slot, [](Quad q) { return pack<T>(q.a0, q.a1); });
    store(gates + quads, 2 * quads, slot, [](Quad q) { return pack<T>(q.b0, q.b1); });
  }

  // Leaves a gated quad's two results in its first pair.
  __device__ void apply_gate() const {
    const FittedActivation& a = job.gemm.epilogue.activation;
    if (a.is_plain_silu) return each([](Quad q, auto...) { q.a0 = silu(q.a0, q.b0), q.a1 = silu(q.a1, q.b1); });
    each([&](Quad q, auto...) {
      q.a0 = gate(a, q.a0, a.interleaved ? q.a1 : q.b0);
      q.a1 = gate(a, a.interleaved ? q.b0 : q.a1, q.b1);
    });
  }

  // A gated strip yields exactly one group of 128 for each token. Divides it by its scale, and stores that.
  __device__ void scale_by_group() const {
    float most[kIsUpright ? 1 : Product::kWidest / 16][2][2] = {};
    auto most_of = [&](int n, int r, int c) -> float& { return kIsUpright ? most[0][r][0] : most[n][r][c]; };
    auto each_token = [&](auto work) {
      if constexpr (kIsUpright) work(0, 0, 0), work(0, 1, 0);
      else each([&](Quad, int n, int r, int c) { work(n, r, c); });
    };
    each([&](Quad q, int n, int r, int c) {
      most_of(n, r, c) = fmaxf(most_of(n, r, c), fmaxf(fabsf(q.a0), fabsf(q.a1)));
    });
    each_token([&](int n, int r, int c) {
      float& own = most_of(n, r, c);
#pragma unroll
      for (int distance = kIsUpright ? 1 : 4; distance < (kIsUpright ? 4 : 32); distance *= 2)
        own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, distance));
      if (!kIsUpright && lane < 4) atomicMax(terms.maxima + token(n, r, c), __float_as_uint(own));
    });
    if (!kIsUpright) asm volatile("bar.sync 1, %0;" ::"n"(32 * kMultiplyingWarps) : "memory");
    const Scales& scales = job.gemm.epilogue.output_scales;
    each_token([&](int n, int r, int c) {
      const float largest = kIsUpright ? most_of(n, r, c) : __uint_as_float(terms.maxima[token(n, r, c)]);
      const float scale = fmaxf(largest, kLeastMaximum) * (1.f / kFp8Max);
      if (quad(0, 0) == 0 && token(n, r, c) < tile.count)
        scales.data[(tile.first_row + token(n, r, c)) * scales.row_stride + tile.strip * scales.group_stride] = scale;
      most_of(n, r, c) = __fdividef(1.f, scale);
    });
    each([&](Quad q, int n, int r, int c) { q.a0 *= most_of(n, r, c), q.a1 *= most_of(n, r, c); });
  }

  __device__ void run() const {
    if (job.has_terms) apply_terms();
    if (job.gemm.epilogue.saved) save();
    if (!is_gated(job.gemm)) {
      if (is_relu2(job.gemm))
        each([](Quad q, auto...) { q.a0 = relu2(q.a0), q.a1 = relu2(q.a1), q.b0 = relu2(q.b0), q.b1 = relu2(q.b1); });
      return store_output(whole);
    }
    apply_gate();
    if constexpr (std::is_same_v<typename Product::Input, fp8>) {
      const Scales& scales = job.gemm.epilogue.output_scales;
      if constexpr (Product::kScalesEachStep)
        if (scales.scaling == Scaling::kGroup) scale_by_group();
      const float factor = scales.scaling == Scaling::kStatic ? __fdividef(1.f, __ldg(scales.data)) : 1.f;
      if (scales.scaling != Scaling::kNone)
        return store_output([&](Quad q) { return uint16_t(pack_fp8(q.a0 * factor, q.a1 * factor)); });
    }
    store_output([](Quad q) { return pack<T>(q.a0, q.a1); });
  }
};

}  // namespace moe
