#include "layer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "threads.h"

namespace moe::cpu {
namespace {

constexpr int64_t kCombineColumns = 256;

// A token's pick of an expert.
struct Pair {
  int64_t token, number;
  float weight;
};

// Pairs by expert, and within an expert in their own order.
struct SortedPairs {
  std::vector<Pair> pairs;
  std::vector<int64_t> offsets;
  double rows_per_expert;  // as the shapes predict
  bool weight_on_input;
};

// -1 for a pair that is skipped.
int64_t local_expert(const Experts& experts, int64_t token, int64_t j) {
  int64_t id = experts.topk_ids.integer(token, j);
  if (const Tensor& map = experts.expert_map) id = 0 <= id && id < map.shape[0] ? map.integer(id) : -1;
  return 0 <= id && id < experts.mlp.w1.values.shape[0] ? id : -1;
}

SortedPairs sort_pairs(const Context& context, const Experts& experts) {
  const int64_t tokens = experts.topk_ids.shape[0];
  const int64_t top_k = experts.topk_ids.shape[1];
  const int64_t count = experts.mlp.w1.values.shape[0];

  std::vector<int64_t> owners(tokens * top_k);
  std::vector<int64_t> offsets(count + 1);
  for (int64_t number = 0; number < tokens * top_k; ++number) {
    owners[number] = local_expert(experts, number / top_k, number % top_k);
    if (owners[number] >= 0) ++offsets[owners[number] + 1];
  }
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());

  std::vector<Pair> pairs(offsets.back());
  std::vector<int64_t> next = offsets;
  std::vector<float> weights(top_k);
  for (int64_t token = 0; token < tokens; ++token) {
    context.load_row(experts.topk_weights, token, weights.data());
    for (int64_t j = 0; j < top_k; ++j) {
      const int64_t number = token * top_k + j;
      if (owners[number] >= 0) pairs[next[owners[number]]++] = {token, number, weights[j]};
    }
  }
  return {std::move(pairs), std::move(offsets), experts.rows_per_expert, experts.weight_on_input};
}

// Every token picks the one shared expert, with the weight that its gate gives.
SortedPairs shared_pairs(const Context& context, const Moe& moe) {
  const int64_t tokens = moe.experts.x.shape[0];
  std::vector<float> gates(tokens);
  if (moe.shared_gate) {
    const Tensor out{reinterpret_cast<char*>(gates.data()), DType::kFp32, 4, {tokens, 1}, {4, 4}};
    grouped_gemm(context, moe.experts.x, *moe.shared_gate, {}, {}, 1, out);
  }
  std::vector<Pair> pairs(tokens);
  for (int64_t token = 0; token < tokens; ++token) {
    pairs[token] = {token, token, moe.shared_gate ? 1 / (1 + std::exp(-gates[token])) : 1};
  }
  return {std::move(pairs), {0, tokens}, double(tokens), false};
}

// Adds each pair's output to its token's total. A token takes its terms in the order of the experts, whatever the
// waves and the threads are.
void add_mlp(const Context& context, const Tensor& x, const Mlp& mlp, const SortedPairs& sorted, const Matrix& totals,
             const Tensor& saved) {
  const int64_t hidden = mlp.w1.k;
  const int64_t intermediate = mlp.w2.k;
  const int64_t widest = std::max(hidden, mlp.w1.n);
  const int64_t row_floats = mlp.w1.parts() * hidden + mlp.w2.parts() * intermediate + widest;
  const Schedule schedule(context, sorted.offsets, row_floats);
  Gemm gate_up(context, mlp.w1, sorted.rows_per_expert, schedule.max_rows);
  Gemm down(context, mlp.w2, sorted.rows_per_expert, schedule.max_rows);
  const Matrix staging(context.threads, widest);
  const Matrix results(schedule.max_rows, widest);  // of one GEMM and then of the other

  for (const Wave& wave : schedule.waves) {
    const Pair* pairs = &sorted.pairs[wave.first_row()];
    parallel_for(context.threads, wave.rows(), wave.rows() * hidden, [&](int64_t i, int thread) {
      context.load_row(x, pairs[i].token, staging[thread]);
      gate_up.set_input(i, wave.experts[i], staging[thread], sorted.weight_on_input ? pairs[i].weight : 1);
    });
    gate_up.run(wave, results);
    parallel_for(context.threads, wave.rows(), wave.rows() * mlp.w1.n, [&](int64_t i, int thread) {
      if (saved) context.store_row(results[i], saved, pairs[i].number);
      context.kernels.activate(mlp.activation, results[i], intermediate, staging[thread]);
      down.set_input(i, wave.experts[i], staging[thread], 1);
    });
    down.run(wave, results);
    // Split by columns, because two rows of a wave may belong to one token.
    parallel_for(context.threads, ceil_div(hidden, kCombineColumns), wave.rows() * hidden, [&](int64_t strip, int) {
      const int64_t first = strip * kCombineColumns;
      const int64_t count = std::min(kCombineColumns, hidden - first);
      for (int64_t i = 0; i < wave.rows(); ++i) {
        const float weight = sorted.weight_on_input ? 1 : pairs[i].weight;
        context.kernels.add_scaled(results[i] + first, weight, count, totals[pairs[i].token] + first);
      }
    });
  }
}

Matrix zeros_like(const Context& context, const Tensor& out) {
  Matrix totals(out.shape[0], out.shape[1]);
  parallel_for(context.threads, out.shape[0], out.shape[0] * out.shape[1],
               [&](int64_t token, int) { std::fill_n(totals[token], out.shape[1], 0.f); });
  return totals;
}

void store(const Context& context, const Matrix& totals, const Tensor& out) {
  parallel_for(context.threads, out.shape[0], out.shape[0] * out.shape[1],
               [&](int64_t token, int) { context.store_row(totals[token], out, token); });
}

}  // namespace

void fused_experts(const Context& context, const Experts& experts, const Tensor& out, const Tensor& saved) {
  const Matrix totals = zeros_like(context, out);
  add_mlp(context, experts.x, experts.mlp, sort_pairs(context, experts), totals, saved);
  store(context, totals, out);
}

void fused_moe(const Context& context, const Moe& moe, const Tensor& out, const Tensor& logits) {
  const Experts& experts = moe.experts;
  // The top-k reads the logits as stored, so near ties fall as in a model whose router rounds to that type.
  grouped_gemm(context, experts.x, moe.router, {}, {}, 1, logits);
  route(context, moe.routing, logits, experts.topk_weights, experts.topk_ids);

  const Matrix totals = zeros_like(context, out);
  add_mlp(context, experts.x, experts.mlp, sort_pairs(context, experts), totals, {});
  if (moe.shared) add_mlp(context, experts.x, *moe.shared, shared_pairs(context, moe), totals, {});
  store(context, totals, out);
}

}  // namespace moe::cpu
