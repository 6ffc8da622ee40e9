#include "route.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "threads.h"

namespace moe::cpu {
namespace {

constexpr float kFar = 1e30f;
constexpr int kWorkPerExpert = 32;  // an exponential and a few comparisons, in values of a row

// Makes every key comparable, so that a row of NaN still gets distinct ids.
float bounded(float key) { return std::isnan(key) ? -kFar : std::clamp(key, -kFar, kFar); }

void softmax(std::span<float> values) {
  const float peak = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (float& value : values) sum += value = std::exp(value - peak);
  for (float& value : values) value /= sum;
}

// Moves the indices of the `count` largest keys to the front of `order`, best first. A tie goes to the lower index.
void rank(std::span<const float> keys, int count, std::vector<int>& order) {
  const auto end = order.begin() + keys.size();
  std::iota(order.begin(), end, 0);
  std::partial_sort(order.begin(), order.begin() + count, end,
                    [&](int a, int b) { return keys[a] > keys[b] || (keys[a] == keys[b] && a < b); });
}

// One thread's working memory, and what it does for a token.
struct Router {
  const Routing& routing;
  std::span<const float> bias;
  std::vector<float> logits, scores, keys, group_keys, weights;
  std::vector<int> order;

  Router(const Routing& routing, std::span<const float> bias, int experts)
      : routing(routing),
        bias(bias),
        logits(experts),
        scores(experts),
        keys(experts),
        group_keys(routing.num_groups),
        weights(routing.top_k),
        order(experts) {}

  void score() {
    std::copy(logits.begin(), logits.end(), scores.begin());
    if (routing.is_softmax) return softmax(scores);
    for (float& score : scores) score = 1 / (1 + std::exp(-score));
  }

  void keep_best_groups() {
    const size_t size = keys.size() / routing.num_groups;
    for (int group = 0; group < routing.num_groups; ++group) {
      const std::span<const float> members(&keys[group * size], size);
      const bool takes_two = !bias.empty() && size > 1;
      rank(members, takes_two ? 2 : 1, order);
      group_keys[group] = members[order[0]] + (takes_two ? members[order[1]] : 0);
    }
    rank(group_keys, routing.top_groups, order);
    for (int i = routing.top_groups; i < routing.num_groups; ++i) std::fill_n(&keys[order[i] * size], size, -INFINITY);
  }

  // From `logits`, leaves the ids at the front of `order`, and `weights` before the routing's scale.
  void pick() {
    for (float& logit : logits) logit = bounded(logit);
    if (!bias.empty() || !routing.renormalize) score();
    // Logits order experts as scores do, and still differ where scores have saturated.
    for (size_t e = 0; e < keys.size(); ++e) keys[e] = bias.empty() ? logits[e] : bounded(scores[e] + bias[e]);
    if (routing.num_groups > 1) keep_best_groups();
    rank(keys, routing.top_k, order);
    if (!routing.renormalize) {
      for (int j = 0; j < routing.top_k; ++j) weights[j] = scores[order[j]];
      return;
    }
    // From logarithms, so that scores that underflow keep their proportions.
    for (int j = 0; j < routing.top_k; ++j) {
      const float logit = logits[order[j]];
      weights[j] = routing.is_softmax ? logit : std::min(logit, 0.f) - std::log1p(std::exp(-std::abs(logit)));
    }
    softmax(weights);
  }
};

}  // namespace

void route(const Context& context, const Routing& routing, const Tensor& logits, const Tensor& weights,
           const Tensor& ids) {
  const int64_t tokens = logits.shape[0];
  const int experts = logits.shape[1];
  const Tensor& given = routing.selection_bias;
  std::vector<float> bias(given ? experts : 0);
  context.kernels.load(given.data, given.dtype, given.stride[0], bias.size(), bias.data());

  const int threads = tokens > 1 ? context.threads : 1;
  std::vector<Router> routers(threads, Router(routing, bias, experts));
  parallel_for(threads, tokens, tokens * experts * kWorkPerExpert, [&](int64_t token, int thread) {
    Router& router = routers[thread];
    context.load_row(logits, token, router.logits.data());
    router.pick();
    for (int j = 0; j < routing.top_k; ++j) {
      write<float>(weights.at(token, j), router.weights[j] * routing.scale);
      write<int32_t>(ids.at(token, j), router.order[j]);
    }
  });
}

}  // namespace moe::cpu
