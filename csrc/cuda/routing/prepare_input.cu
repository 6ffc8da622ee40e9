// Prepares a GEMM's input: quantises it to FP8 or INT8, permutes it to the rows of its pairs, or both.
//
//   scale = max |x| / the largest code, over a token or each 128 values of it, unless it is static
//   code = round(x / scale)
//
// A warp takes a whole token if that has one dynamic scale, and otherwise 1,024 of its values.
#include "cuda/common/rows.cuh"

namespace moe {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 4;  // vectors of 8 values that a lane has in flight
constexpr int kVectorsPerBatch = 32 * kBatch;
constexpr int kVectorsPerGroup = kFp8Block / 8;
static_assert(32 % kVectorsPerGroup == 0, "a group lies in neighbouring lanes");

// INT8 has no NaN, so a NaN or an infinity reaches the result through its token's scale.
__device__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

template <class T>
__device__ float max_magnitude(uint4 vector, float maximum) {
  float values[8];
  unpack<T>(vector, values);
  for (float value : values) maximum = max_or_nan(maximum, fabsf(value));
  return maximum;
}

__device__ float max_of_lanes(float maximum, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2)
    maximum = max_or_nan(maximum, __shfl_xor_sync(kAllLanes, maximum, distance));
  return maximum;
}

__device__ uint32_t quantize_pair(float low, float high, float inverse, bool to_integers) {
  if (!to_integers) return pack_fp8(scale_for_fp8(low, inverse), scale_for_fp8(high, inverse));
  return __byte_perm(__float2int_rn(low * inverse), __float2int_rn(high * inverse), 0x40) & 0xffff;
}

template <class T>
__device__ uint2 quantize_vector(uint4 vector, float scale, bool to_integers) {
  const float inverse = __fdividef(1.f, scale);
  float values[8];
  unpack<T>(vector, values);
  auto pair = [&](int k) { return quantize_pair(values[k], values[k + 1], inverse, to_integers); };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

template <class T>
__device__ void prepare_row(const uint4* input, int row, int vectors, bool to_integers, const Prepared& out) {
  const Scaling scaling = out.scales.scaling;
  const int lane = threadIdx.x;
  const int start = blockIdx.y * kVectorsPerBatch;
  const int end = scaling == Scaling::kToken ? vectors : min(start + kVectorsPerBatch, vectors);
  input += size_t(row) * vectors;

  float scale = scaling == Scaling::kStatic ? *out.scales.data : 0.f;
  if (scaling == Scaling::kToken) {
    float maximum = kLeastMaximum;
#pragma unroll 4
    for (int i = lane; i < end; i += 32) maximum = max_magnitude<T>(input[i], maximum);
    scale = max_of_lanes(maximum, 32) / (to_integers ? 127.f : kFp8Max);
  }
  for (int first = start; first < end; first += kVectorsPerBatch) {
    uint4 batch[kBatch];
    uint2 codes[kBatch];
    float scales[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) batch[j] = first + 32 * j + lane < end ? input[first + 32 * j + lane] : uint4{};
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (scaling == Scaling::kGroup)
        scale = max_of_lanes(max_magnitude<T>(batch[j], kLeastMaximum), kVectorsPerGroup) * (1.f / kFp8Max);
      if (scaling != Scaling::kNone) {
        scales[j] = scale;
        codes[j] = quantize_vector<T>(batch[j], scale, to_integers);
      }
    }
    if (out.pair_to_row) pdl_wait();
    for (int pick = 0; pick < (out.pair_to_row ? out.top_k : 1); ++pick) {
      const int64_t to = out.pair_to_row ? __ldcg(out.pair_to_row + row * out.top_k + pick) : row;
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int i = first + 32 * j + lane;
        if (to < 0 || i >= end) break;
        if (scaling == Scaling::kNone) reinterpret_cast<uint4*>(out.rows)[to * vectors + i] = batch[j];
        else reinterpret_cast<uint2*>(out.rows)[to * vectors + i] = codes[j];
        const bool stores_scale =
            scaling == Scaling::kGroup ? i % kVectorsPerGroup == 0 : scaling == Scaling::kToken && i == 0;
        const size_t group = i / kVectorsPerGroup;
        if (stores_scale) out.scales.data[to * out.scales.row_stride + group * out.scales.group_stride] = scales[j];
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    prepare_kernel(const uint4* input, int vectors, bool to_integers, Prepared out, bool follows_sort) {
  if (!follows_sort) pdl_wait();  // of what is read here, the sort writes only `pair_to_row`
  pdl_launch_dependents();
  const int count = count_of(out.source, blockIdx.z);
  const int first_row = blockIdx.z * out.source.capacity;
  for (int i = blockIdx.x * kWarps + threadIdx.y; i < count; i += gridDim.x * kWarps)
    prepare_row<T>(input, first_row + i, vectors, to_integers, out);
  if (follows_sort && (blockIdx.x | blockIdx.y | blockIdx.z) == 0) pdl_wait();
}

}  // namespace

void prepare(Floats input, int columns, Kind kind, Prepared output, bool follows_sort, Stream stream) {
  const auto kernel = input.dtype == DType::kBf16 ? prepare_kernel<bf16> : prepare_kernel<half>;
  const dim3 grid(ceil_div(output.usual_count, kWarps),
                  output.scales.scaling == Scaling::kToken ? 1 : ceil_div(columns / 8, kVectorsPerBatch),
                  output.source.experts);
  launch(kernel, grid, dim3(32, kWarps), 0, stream, static_cast<const uint4*>(input.data), columns / 8,
         kind == Kind::kInt8, output, follows_sort);
}

}  // namespace moe
