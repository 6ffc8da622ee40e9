// Rounds activations to FP8 or INT8. A warp takes a row when the row has one scale, and otherwise 1,024 of its values.
#include "../launch.cuh"
#include "../numbers.cuh"

namespace moe {
namespace {

constexpr int kWarps = 4, kBatch = 4, kVectorsPerBatch = 32 * kBatch, kVectorsPerGroup = 128 / 8;

template <class T>
__device__ float largest(uint4 vector, float most) {
  float values[8];
  unpack<T>(vector, values);
  for (float value : values) most = fmaxf(most, fabsf(value));
  return most;
}

__device__ float largest_of_lanes(float most, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2)
    most = fmaxf(most, __shfl_xor_sync(kAllLanes, most, distance));
  return most;
}

__device__ uint32_t round_pair(float low, float high, bool to_integers) {
  if (!to_integers) return pack_fp8(low, high);
  return __byte_perm(__float2int_rn(low), __float2int_rn(high), 0x40) & 0xffff;
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    quantize_kernel(const uint4* input, int rows, int vectors, bool to_integers, uint2* codes, Scales scales,
                    bool follows_sort) {
  if (!follows_sort) wait_for_previous_kernel();  // the sort writes nothing that is read here
  let_next_kernel_start();
  const int lane = threadIdx.x, row = blockIdx.x * kWarps + threadIdx.y, start = blockIdx.y * kVectorsPerBatch;
  const int end = row >= rows ? 0 : scales.scheme == Scheme::kToken ? vectors : min(start + kVectorsPerBatch, vectors);
  const float range = to_integers ? 127.f : kFp8Max;
  input += size_t(row) * vectors, codes += size_t(row) * vectors;

  float scale = scales.scheme == Scheme::kStatic ? *scales.data : 0.f;
  if (scales.scheme == Scheme::kToken) {
    float most = kLeastMaximum;
#pragma unroll 4
    for (int i = lane; i < end; i += 32) most = largest<T>(input[i], most);
    scale = largest_of_lanes(most, 32) / range;
    if (lane == 0 && end) scales.data[row] = scale;
  }
  for (int first = start; first < end; first += kVectorsPerBatch) {
    uint4 batch[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) batch[j] = first + 32 * j + lane < end ? input[first + 32 * j + lane] : uint4{};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + 32 * j + lane;
      if (scales.scheme == Scheme::kGroup) {
        scale = largest_of_lanes(largest<T>(batch[j], kLeastMaximum), kVectorsPerGroup) * (1.f / kFp8Max);
        if (i < end && i % kVectorsPerGroup == 0)
          scales.data[size_t(row) * scales.row_stride + size_t(i / kVectorsPerGroup) * scales.group_stride] = scale;
      }
      const float inverse = __fdividef(1.f, scale);
      float values[8];
      unpack<T>(batch[j], values);
      auto pair = [&](int k) { return round_pair(values[k] * inverse, values[k + 1] * inverse, to_integers); };
      if (i < end) codes[i] = {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
    }
  }
  if (follows_sort && blockIdx.x == 0 && blockIdx.y == 0) wait_for_previous_kernel();
}

}  // namespace

void quantize(Floats input, int rows, int columns, Kind kind, char* codes, Scales scales, bool follows_sort,
              Queue queue) {
  const auto kernel = input.dtype == DType::kBf16 ? quantize_kernel<bf16> : quantize_kernel<half>;
  const dim3 grid(ceil_div(rows, kWarps),
                  scales.scheme == Scheme::kToken ? 1 : ceil_div(columns / 8, kVectorsPerBatch));
  launch(kernel, grid, dim3(32, kWarps), 0, queue, static_cast<const uint4*>(input.data), rows, columns / 8,
         kind == Kind::kInt8, reinterpret_cast<uint2*>(codes), scales, follows_sort);
}

}  // namespace moe
