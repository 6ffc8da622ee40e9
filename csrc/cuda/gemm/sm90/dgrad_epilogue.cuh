// The epilogues of the dgrad kernel. Each has warps of its own, which take a tile of results from shared memory while
// the tensor cores work on the next.
#pragma once
#include "cuda/common/launch.cuh"
#include "cuda/common/numbers.cuh"
#include "cuda/common/shared_memory.cuh"

namespace moe {

// One block's part of the result.
struct BlockTile {
  int first_row;
  int num_rows;
  int first_column;
};

// A tile of results in shared memory, by rows of 16-byte vectors, which are swizzled against bank conflicts.
template <int kBlockN>
__device__ inline uint32_t staged_address(uint32_t staging, unsigned row, unsigned vector) {
  return staging + row * 2 * kBlockN + (vector ^ row % 8) * 16;
}

// Stores the results as they are.
template <int kBlockN, int kNumThreads>
__device__ inline void store_rows(const Dgrad& dgrad, BlockTile tile, uint32_t staging, unsigned thread) {
  constexpr int kVectors = kBlockN / 8;
  constexpr int kRowsAtOnce = kNumThreads / kVectors;
  constexpr int kBatch = 8;
  const unsigned vector = thread % kVectors;
  const int column = tile.first_column + 8 * vector;
  if (column >= dgrad.n) return;
  char* const out = dgrad.out + 2 * (size_t(tile.first_row) * dgrad.n + column);
  for (int first = thread / kVectors; first < tile.num_rows; first += kBatch * kRowsAtOnce) {
    uint4 batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      batch[i] = shared_at<uint4>(staged_address<kBlockN>(staging, first + i * kRowsAtOnce, vector));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsAtOnce;
      uint4* const to = reinterpret_cast<uint4*>(row_at(out, row, 2 * dgrad.n));
      if (row < tile.num_rows) __stcs(to, batch[i]);
    }
  }
}

// Takes the results as the gradient of h, and stores that of the pre-activations. A warp takes every fourth row, and a
// lane 8 columns of it.
template <class T, int kBlockN>
class ActivationGradEpilogue {
 public:
  static constexpr int kNumWarps = 4;
  static constexpr int kMaxRows = 32 * kNumWarps;  // each lane looks up the pair of one
  static_assert(kBlockN == 8 * 32);

  // This needs no results, so its loads can be in flight while the tile is still being multiplied.
  __device__ ActivationGradEpilogue(const Dgrad& dgrad, BlockTile tile, int warp)
      : dgrad_(dgrad), tile_(tile), warp_(warp), num_own_rows_(ceil_div(tile.num_rows - warp, kNumWarps)) {
    if (lane_ < num_own_rows_) {
      pair_ = __ldg(dgrad.rows.order + tile.first_row + warp + kNumWarps * lane_);
      if (dgrad.activation_grad.weights) weight_ = __ldg(dgrad.activation_grad.weights + pair_);
    }
    load_batch(0);
  }

  __device__ void run(uint32_t staging) {
    const FittedActivation& a = activation();
    if (a.is_plain_silu) run(staging, [](float gate, float up) { return differentiate_silu(gate, up); });
    else if (a.is_gated) run(staging, [&](float gate, float up) { return differentiate_gate(a, gate, up); });
    else run(staging, [](float x, float) { return differentiate_relu2(x); });
  }

 private:
  static constexpr int kBatch = 4;  // rows whose pre-activations are in flight

  // A lane's 16 pre-activations: 8 gates and 8 up values, or else their interleaving.
  struct Vectors {
    uint4 first;
    uint4 second;
  };

  __device__ const FittedActivation& activation() const { return dgrad_.activation_grad.activation; }
  __device__ int column() const { return tile_.first_column + 8 * lane_; }
  __device__ bool is_inside() const { return column() < dgrad_.n; }

  // Where the lane's two vectors lie in a row of pre-activations, in bytes.
  __device__ unsigned row_bytes() const { return 2 * dgrad_.n << activation().is_gated; }
  __device__ unsigned first_offset() const { return 2 * min(column(), dgrad_.n - 8) << activation().interleaved; }
  __device__ unsigned second_offset() const { return activation().interleaved ? 16 : 2 * dgrad_.n; }

  // Lanes without a row hold pair 0, so rows past the last are safe to read.
  __device__ void load_batch(int first_index) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int pair = __shfl_sync(kAllLanes, pair_, first_index + i);
      const char* const from = row_at(dgrad_.activation_grad.saved + first_offset(), pair, row_bytes());
      next_[i].first = __ldcs(reinterpret_cast<const uint4*>(from));
      if (activation().is_gated) next_[i].second = __ldcs(reinterpret_cast<const uint4*>(from + second_offset()));
    }
  }

  __device__ static Vectors deinterleave(Vectors v) {
    auto halves = [&](unsigned selector) {
      return uint4{__byte_perm(v.first.x, v.first.y, selector), __byte_perm(v.first.z, v.first.w, selector),
                   __byte_perm(v.second.x, v.second.y, selector), __byte_perm(v.second.z, v.second.w, selector)};
    };
    return {halves(0x5410), halves(0x7632)};
  }

  __device__ static uint4 pack_vector(const float (&v)[8]) {
    return {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])};
  }

  __device__ static uint4 pack_interleaved(const float* a, const float* b) {
    return {pack<T>(a[0], b[0]), pack<T>(a[1], b[1]), pack<T>(a[2], b[2]), pack<T>(a[3], b[3])};
  }

  // Returns the lane's part of dot(h, its gradient).
  template <class Differentiate>
  __device__ float process_row(uint32_t staging, int index, Vectors saved, Differentiate differentiate) const {
    const int row = warp_ + kNumWarps * index;
    const float weight = __shfl_sync(kAllLanes, weight_, index);
    if (activation().interleaved) saved = deinterleave(saved);
    float grad_h[8];
    float gate[8];
    float up[8];
    unpack<T>(shared_at<uint4>(staged_address<kBlockN>(staging, row, lane_)), grad_h);
    unpack<T>(saved.first, gate);
    unpack<T>(saved.second, up);

    float h[8];
    float grad_gate[8];
    float grad_up[8];
    float dot = 0.f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const Derivatives d = differentiate(gate[i], up[i]);
      const float upstream = grad_h[i] * weight;
      dot = fmaf(grad_h[i], d.value, dot);
      h[i] = d.value * weight;
      grad_gate[i] = upstream * d.by_gate;
      grad_up[i] = upstream * d.by_up;
    }
    if (!is_inside() || index >= num_own_rows_) return 0.f;

    Vectors result{pack_vector(grad_gate), pack_vector(grad_up)};
    if (activation().interleaved)
      result = {pack_interleaved(grad_gate, grad_up), pack_interleaved(grad_gate + 4, grad_up + 4)};
    char* const to = row_at(dgrad_.out + first_offset(), tile_.first_row + row, row_bytes());
    __stcs(reinterpret_cast<uint4*>(to), result.first);
    if (activation().is_gated) __stcs(reinterpret_cast<uint4*>(to + second_offset()), result.second);
    if (char* const all_h = dgrad_.activation_grad.h)
      __stcs(reinterpret_cast<uint4*>(row_at(all_h + 2 * column(), tile_.first_row + row, 2 * dgrad_.n)),
             pack_vector(h));
    return dot;
  }

  template <class Differentiate>
  __device__ void run(uint32_t staging, Differentiate differentiate) {
    float own_dot = 0.f;
#pragma unroll 1
    for (int first_index = 0; first_index < num_own_rows_; first_index += kBatch) {
      Vectors batch[kBatch];
      float dots[kBatch];
      for (int i = 0; i < kBatch; ++i) batch[i] = next_[i];
      if (first_index + kBatch < num_own_rows_) load_batch(first_index + kBatch);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) dots[i] = process_row(staging, first_index + i, batch[i], differentiate);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        dots[i] = warp_sum(dots[i]);
        if (lane_ == first_index + i) own_dot = dots[i];
      }
    }
    float* const dots = dgrad_.activation_grad.dots + size_t(tile_.first_column / kBlockN) * dgrad_.rows.num_rows;
    if (lane_ < num_own_rows_) dots[pair_] = own_dot;
  }

  const Dgrad& dgrad_;
  const BlockTile tile_;
  const int warp_;
  const int lane_ = threadIdx.x % 32;
  const int num_own_rows_;
  int pair_ = 0;
  float weight_ = 1.f;
  Vectors next_[kBatch] = {};
};

}  // namespace moe
