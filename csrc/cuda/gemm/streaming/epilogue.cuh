// From the grouped kernel's sums to the output: scales and bias, the sum over splits, the activation, and the stores.
#pragma once
#include "scheduler.cuh"

namespace moe::streaming {

template <class Format, int kColumns>
struct Epilogue {
  using T = typename Format::T;

  const Job& job;
  const Tile& tile;
  const unsigned g = lane_id() / 4, first_token = lane_id() % 4 * 2;
  float weights[kColumns][2];
  float scales[2];
  uint32_t biases[2];
  uint32_t exchange;  // this lane's place for sums, in one of two buffers that take turns
  bool is_second_buffer = false;

  __device__ Epilogue(const Job& job, const Tile& tile, uint32_t memory)
      : job(job), tile(tile), exchange(memory + 16 * (32 * (threadIdx.y * blockDim.z + threadIdx.z) + lane_id())) {
    const float own = is_weighted(job.gemm) ? widen(tile.weight, tile.weight_dtype) : 1.f;
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i)
      weights[i / 2][i % 2] = __shfl_sync(kAllLanes, own, i / 2 * 8 + first_token + i % 2);
  }

  // Of the warps that split a row's inputs, the first adds the bias.
  __device__ void load_terms(unsigned strip) {
    const Weights& w = job.gemm.w;
    const size_t index = size_t(tile.expert) * w.n + job.layout.row(strip, 2 * g);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      scales[h] = Format::kBits < 16 && w.row_scales ? __ldcg(w.row_scales + index + h) : 1.f;
      biases[h] = w.bias.data && threadIdx.z == 0 ? read_bits(w.bias, index + h) : 0;
    }
  }

  __device__ void apply_terms(int column, bool has_terms, float (&sums)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = sums[i] * Format::kSumScale * weights[column][i % 2];
    if (!has_terms) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float bias = widen(biases[i / 2], job.gemm.w.bias.dtype);
      sums[i] = fmaf(sums[i], scales[i / 2], weights_bias(job.gemm) ? bias * weights[column][i % 2] : bias);
    }
  }

  // Leaves the sums of all splits with the first.
  __device__ void add_splits(float (&sums)[4]) {
    const uint32_t own = exchange + (is_second_buffer ? job.sums_bytes : 0);
    is_second_buffer = !is_second_buffer;
    shared_at<float4>(own) = {sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (threadIdx.z) return;
#pragma unroll 4
    for (unsigned z = 1; z < blockDim.z; ++z) {
      const float4 other = shared_at<float4>(own + 512 * z);
      sums[0] += other.x, sums[1] += other.y, sums[2] += other.z, sums[3] += other.w;
    }
  }

  __device__ void store(unsigned strip, int column, float (&sums)[4]) const {
    const Gemm& gemm = job.gemm;
    const int token = 8 * column + first_token;
    auto each_token = [&](unsigned at, auto word) {
      for (int i = 0; i < 2; ++i) {
        const unsigned place = __shfl_sync(kAllLanes, tile.place, token + i);
        auto* to = reinterpret_cast<decltype(word(0.f, 0.f))*>(row_at(gemm.output, place, job.output_pitch));
        if (token + i < tile.count) to[8 * strip + at] = word(sums[i], sums[2 + i]);
      }
    };
    if (gemm.epilogue.activation.function == Function::kIdentity)
      return each_token(g, [](float even, float odd) { return pack<T>(even, odd); });
    if (is_relu2(gemm)) return each_token(g, [](float even, float odd) { return pack<T>(relu2(even), relu2(odd)); });
    if (has_halves(gemm))  // a lane gives one of its rows for one of the other half, and then has a gate and its up
      for (int i = 0; i < 2; ++i) {
        const float other = __shfl_xor_sync(kAllLanes, g < 4 ? sums[2 + i] : sums[i], 16);
        sums[i] = g < 4 ? sums[i] : other, sums[2 + i] = g < 4 ? other : sums[2 + i];
      }
    each_token(has_halves(gemm) ? g % 4 * 2 + g / 4 : g,
               [&](float first, float second) { return T(gate(gemm.epilogue.activation, first, second)); });
  }
};

}  // namespace moe::streaming
