// From the router's partial sums to a token's logits, its best experts and their weights, by the rules of `route`.
//
// A block takes a token, and a thread an expert. Picking the best one k times would be k reductions in a row, so every
// thread ranks itself instead. It first compares its key with the best key of each lane: if k of those are better, it
// is out. The few that are left compare with each other. A tie goes to the lower index.
#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"

namespace moe::router {
namespace {

constexpr float kLargest = 1e30f;  // a sum of two such stays finite
constexpr unsigned kIneligible = 0;

struct Shared {
  alignas(16) unsigned lane_best[32];
  unsigned long long candidates[kMaxColumns];  // key, then inverted index
  int num_candidates;
  float picked[kMaxTopK];  // by rank: the score, or its logarithm if it is to be renormalised
  float2 warp_softmax[32];
  unsigned keys[kMaxColumns];
  float group_scores[kMaxGroups];
};

__device__ float finite(float value) {
  return value > -kLargest ? fminf(value, kLargest) : -kLargest;
}  // NaN is lowest

// Integers in the order of the floats, with both zeros equal.
__device__ unsigned key_of(float value) {
  const unsigned bits = __float_as_uint(value + 0.f);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float value_of(unsigned key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

__device__ float round_to(DType dtype, float value) {
  if (dtype == DType::kBf16) return __bfloat162float(__float2bfloat16_rn(value));
  return dtype == DType::kFp16 ? __half2float(__float2half_rn(value)) : value;
}

__device__ void write(void* floats, DType dtype, size_t index, float value) {
  if (dtype == DType::kBf16) static_cast<bf16*>(floats)[index] = __float2bfloat16_rn(value);
  else if (dtype == DType::kFp16) static_cast<half*>(floats)[index] = __float2half_rn(value);
  else static_cast<float*>(floats)[index] = value;
}

__device__ float sigmoid(float value) { return 1.f / (1.f + expf(-value)); }

__device__ unsigned warp_max(unsigned key) {
#if __CUDA_ARCH__ >= 800
  return __reduce_max_sync(kAllLanes, key);
#else
  for (int distance = 1; distance < 32; distance *= 2) key = max(key, __shfl_xor_sync(kAllLanes, key, distance));
  return key;
#endif
}

__device__ float warp_max(float value) { return value_of(warp_max(key_of(value))); }

__device__ float block_softmax(Shared& shared, float logit, bool is_expert) {
  const int lane = threadIdx.x % 32;
  const float warp_largest = warp_max(is_expert ? logit : -kLargest);
  const float warp_total = warp_sum(is_expert ? expf(logit - warp_largest) : 0.f);
  if (lane == 0) shared.warp_softmax[threadIdx.x / 32] = {warp_largest, warp_total};
  __syncthreads();
  const float2 part = lane < blockDim.x / 32 ? shared.warp_softmax[lane] : float2{-kLargest, 0.f};
  const float largest = warp_max(part.x);
  return expf(logit - largest) / warp_sum(part.y * expf(part.x - largest));
}

// A group counts as its best key, or with a selection bias as the sum of its best two. A warp scores a group.
__device__ bool is_in_best_groups(Shared& shared, const Selection& args, int group_size, int own_group, unsigned key) {
  static_assert(kMaxGroups == 32, "a lane ranks a group");
  const int lane = threadIdx.x % 32;
  shared.keys[threadIdx.x] = key;
  __syncthreads();
#pragma unroll 1
  for (int group = threadIdx.x / 32; group < args.rule.num_groups; group += blockDim.x / 32) {
    unsigned best = kIneligible;
    unsigned second = kIneligible;
#pragma unroll 1
    for (int i = lane; i < group_size; i += 32) {
      const unsigned member = shared.keys[group * group_size + i];
      second = max(second, min(best, member));
      best = max(best, member);
    }
    const unsigned group_best = warp_max(best);
    const bool holds_best = lane == __ffs(__ballot_sync(kAllLanes, best == group_best)) - 1;
    const unsigned group_second = warp_max(holds_best ? second : best);
    const bool counts_two = args.selection_bias.data && group_size > 1;
    if (lane == 0) shared.group_scores[group] = value_of(group_best) + (counts_two ? value_of(group_second) : 0.f);
  }
  __syncthreads();
  const float score = shared.group_scores[min(lane, args.rule.num_groups - 1)];
  int rank = 0;
#pragma unroll 4
  for (int group = 0; group < args.rule.num_groups; ++group) {
    const float other = shared.group_scores[group];
    rank += other > score || (other == score && group < lane);
  }
  return __shfl_sync(kAllLanes, rank, own_group) < args.rule.top_groups;
}

// The thread's place among the experts if that is below `top_k`, and otherwise at least `top_k`.
__device__ int rank_of(Shared& shared, unsigned key, int top_k) {
  atomicMax(shared.lane_best + threadIdx.x % 32, key);
  __syncthreads();
  int better_lanes = 0;
#pragma unroll
  for (int lane = 0; lane < 32; ++lane) better_lanes += shared.lane_best[lane] > key;
  const bool is_candidate = key != kIneligible && better_lanes < top_k;
  const unsigned long long own = static_cast<unsigned long long>(key) << 32 | ~threadIdx.x;
  if (is_candidate) shared.candidates[atomicAdd(&shared.num_candidates, 1)] = own;
  __syncthreads();
  if (!is_candidate) return top_k;
  int rank = 0;
#pragma unroll 4
  for (int i = 0; i < shared.num_candidates; ++i) rank += shared.candidates[i] > own;
  return rank;
}

// What a thread knows of its column before the router's GEMM has ended.
struct Column {
  int index;
  bool is_expert;
  int group_size;
  int group;
  float router_bias;
  float selection_bias;
};

__device__ float sum_partial_logits(const Router& router, int num_splits) {
  constexpr int kLoadsInFlight = 8;
  const float* partial = router.partial_logits + size_t(blockIdx.x) * router.num_columns() + threadIdx.x;
  const size_t split_stride = size_t(router.tokens) * router.num_columns();
  float sum = 0.f;
  int first = 0;
#pragma unroll 1
  do {
    float parts[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i)
      parts[i] = first + i < num_splits ? __ldcg(partial + (first + i) * split_stride) : 0.f;
#pragma unroll
    for (float part : parts) sum += part;
    first += kLoadsInFlight;
  } while (first < num_splits);
  return sum;
}

__device__ void pick_experts(Shared& shared, const Router& router, const Selection& args, const Column& column,
                             float sum) {
  const RoutingRule& rule = args.rule;
  const int token = blockIdx.x;
  if (column.index == router.experts && router.gate) args.gates[token] = sigmoid(finite(round_to(router.dtype, sum)));
  // Rounded as the model's own router does it, or near ties would pick other experts.
  sum += round_to(args.logits_dtype, column.router_bias);
  if (column.is_expert) write(args.logits, args.logits_dtype, size_t(token) * router.experts + column.index, sum);
  const float logit = finite(round_to(args.logits_dtype, sum));

  // Logits order experts as scores do, and still differ where scores have saturated.
  float score = 0.f;
  if (args.selection_bias.data || !rule.renormalize)
    score = rule.is_softmax ? block_softmax(shared, logit, column.is_expert) : sigmoid(logit);
  unsigned key = key_of(args.selection_bias.data ? finite(score + column.selection_bias) : logit);
  if (!column.is_expert) key = kIneligible;
  if (rule.top_groups < rule.num_groups && !is_in_best_groups(shared, args, column.group_size, column.group, key))
    key = kIneligible;

  const int rank = rank_of(shared, key, rule.top_k);
  if (rank < rule.top_k) {
    args.ids[token * rule.top_k + rank] = column.index;
    // Renormalising goes through logarithms, so that scores that underflow keep their proportions.
    if (!rule.renormalize) shared.picked[rank] = score;
    else shared.picked[rank] = rule.is_softmax ? logit : fminf(logit, 0.f) - log1pf(expf(-fabsf(logit)));
  }
  __syncthreads();
  static_assert(kMaxTopK == 32, "one warp holds the picks");
  if (column.index >= 32) return;
  const bool is_pick = column.index < rule.top_k;
  float weight = is_pick ? shared.picked[column.index] : -kLargest;
  if (rule.renormalize) {
    const float largest = warp_max(weight);
    weight = is_pick ? expf(weight - largest) : 0.f;
    weight /= warp_sum(weight);
  }
  if (is_pick) args.weights[token * rule.top_k + column.index] = weight * rule.scale;
}

__global__ void __launch_bounds__(kMaxColumns)
    top_k_kernel(const __grid_constant__ Router router, const __grid_constant__ Selection args) {
  __shared__ Shared shared;
  pdl_launch_dependents();
  Column column{.index = int(threadIdx.x), .is_expert = threadIdx.x < router.experts};
  column.group_size = router.experts / args.rule.num_groups;
  column.group = min(column.index, router.experts - 1) / column.group_size;
  // The router's GEMM has waited for whatever wrote the call's arguments.
  if (column.is_expert && args.router_bias.data) column.router_bias = read(args.router_bias, column.index);
  if (column.is_expert && args.selection_bias.data) column.selection_bias = read(args.selection_bias, column.index);
  const int num_splits = column.index < router.num_columns() ? ceil_div(router.k, kSplitK) : 0;
  if (column.index < 32) shared.lane_best[column.index] = kIneligible;
  if (column.index == 0) shared.num_candidates = 0;
  __syncthreads();
  pdl_wait();
  pick_experts(shared, router, args, column, sum_partial_logits(router, num_splits));
}

}  // namespace
}  // namespace moe::router

void moe::select_top_k(const Router& router, const Selection& selection, Stream stream) {
  launch(router::top_k_kernel, router.tokens, ceil_div(router.num_columns(), 32) * 32, 0, stream, router, selection);
}
