// The router's GEMM, split along K so that its few rows still spread over the SMs:
//
//   partial_logits[split, token, expert] = x[token, the split's K] . router[expert, the split's K]
//
// A shared expert's gate is one more row of the router. Tokens are the M side of mma.sync and experts its N side. A
// block takes one split of a tile, and each warp an eighth of that, straight from memory to registers and all in flight
// at once. A dot product may take its inputs in any order, so a lane loads 8 neighbouring values of both operands.
// top_k.cu adds up the splits.
#include "cuda/common/launch.cuh"
#include "cuda/common/mma.cuh"
#include "cuda/common/shared_memory.cuh"

namespace moe::router {
namespace {

constexpr int kWarps = 8;
constexpr int kQuadK = 32;  // what a quad's four lanes load of a row at once
constexpr int kLoads = kSplitK / kWarps / kQuadK;
static_assert(kLoads * kWarps * kQuadK == kSplitK);

template <class T, int kBlockM, int kBlockN>
__global__ void __launch_bounds__(32 * kWarps, 1) router_kernel(const __grid_constant__ Router args) {
  if constexpr (is_compiled<T>()) {
    constexpr int kTokenRows = kBlockM / 8;  // of a lane
    constexpr int kExpertRows = kBlockN / 8;
    __shared__ float parts[kWarps][kBlockM][kBlockN];
    const int g = threadIdx.x % 32 / 4;
    const int t = threadIdx.x % 4;
    const int warp = threadIdx.x / 32;
    const int first_expert = blockIdx.x * kBlockN;
    const int first_token = blockIdx.z * kBlockM;
    const int first_k = blockIdx.y * kSplitK + warp * kLoads * kQuadK;
    const size_t row_bytes = sizeof(T) * args.k;
    const int num_columns = args.num_columns();

    const char* rows[kExpertRows];  // null past the last
#pragma unroll
    for (int n = 0; n < kExpertRows; ++n) {
      const int expert = first_expert + 8 * n + g;
      rows[n] = expert < args.experts ? args.weight + expert * row_bytes : expert < num_columns ? args.gate : nullptr;
    }
    // L2 stays coherent, so it may fetch both operands while the last kernel runs.
    if (const int k = first_k + t * kQuadK; k < args.k) {
      for (const char* row : rows)
        if (row) prefetch_to_l2(row + sizeof(T) * k);
      for (int token = first_token + g; token < min(first_token + kBlockM, args.tokens) && blockIdx.x == 0; token += 8)
        prefetch_to_l2(args.x + token * row_bytes + sizeof(T) * k);
    }
    pdl_wait();
    pdl_launch_dependents();

    uint4 a[kLoads][kTokenRows];
    uint4 b[kLoads][kExpertRows];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = first_k + i * kQuadK + 8 * t;
      auto load = [&](const char* row, bool exists) {
        return exists && k < args.k ? __ldcg(reinterpret_cast<const uint4*>(row + sizeof(T) * k)) : uint4{};
      };
#pragma unroll
      for (int n = 0; n < kExpertRows; ++n) b[i][n] = load(rows[n], rows[n]);
#pragma unroll
      for (int m = 0; m < kTokenRows; ++m) {
        const int token = first_token + 8 * m + g;
        a[i][m] = load(args.x + token * row_bytes, token < args.tokens);
      }
    }

    __syncthreads();  // or ptxas would save registers by waiting for each load before it starts the next

#pragma unroll
    for (int tile = 0; tile < kTokenRows / 2 * kExpertRows; ++tile) {
      const int m = tile / kExpertRows * 2;
      const int n = tile % kExpertRows;
      float acc[4] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const uint4 top = a[i][m];
        const uint4 bottom = a[i][m + 1];
        mma<T>(acc, {top.x, bottom.x, top.y, bottom.y}, b[i][n].x, b[i][n].y);
        mma<T>(acc, {top.z, bottom.z, top.w, bottom.w}, b[i][n].z, b[i][n].w);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) parts[warp][8 * (m + i / 2) + g][8 * n + 2 * t + i % 2] = acc[i];
    }
    __syncthreads();

    for (int i = threadIdx.x; i < kBlockM * kBlockN; i += 32 * kWarps) {
      const int token = first_token + i / kBlockN;
      const int expert = first_expert + i % kBlockN;
      float sum = 0.f;
#pragma unroll
      for (int other = 0; other < kWarps; ++other) sum += parts[other][i / kBlockN][i % kBlockN];
      if (token < args.tokens && expert < num_columns)
        args.partial_logits[(size_t(blockIdx.y) * args.tokens + token) * num_columns + expert] = sum;
    }
  }
}

template <int kBlockM, int kBlockN>
void launch_router(const Router& args, Stream stream) {
  const auto kernel =
      args.dtype == DType::kBf16 ? router_kernel<bf16, kBlockM, kBlockN> : router_kernel<half, kBlockM, kBlockN>;
  const dim3 grid(ceil_div(args.num_columns(), kBlockN), ceil_div(args.k, kSplitK), ceil_div(args.tokens, kBlockM));
  launch(kernel, grid, 32 * kWarps, 0, stream, args);
}

}  // namespace
}  // namespace moe::router

void moe::router_gemm(const Router& args, const router::Config& config, Stream stream) {
  using namespace router;
  if (config.has_large_tiles) launch_router<kLargeBlock, kLargeBlock>(args, stream);
  else launch_router<kSmallBlockM, kSmallBlockN>(args, stream);
}
