// A warp's part in the streaming kernels: 16 weight rows go from global memory through registers into mma.sync, as
// its M side. Tokens are its N side, 8 to an instruction, and come from shared memory.
//
// Lane 4g + t holds rows 2g and 2g + 1 of the strip. In one step it loads a chunk of 16 bytes from each, the t-th of
// four in a row. A dot product may take its inputs in any order, so the lane multiplies its whole chunk, a slice of 8
// inputs at a time, by the same inputs of token g. A batch of steps is loaded before the first is used: with all the
// warps of a multiprocessor, that keeps enough bytes in flight to fill the memory bus.
#pragma once
#include "../formats.cuh"
#include "../routing.cuh"

namespace moe {

constexpr int kStripRows = 16;
#ifndef MOE_STEPS
#define MOE_STEPS 4
#endif
constexpr int kBatchSteps = MOE_STEPS;

// Turing has no bf16 instructions. Its bf16 kernels are empty, and never chosen.
template <class T>
__device__ constexpr bool is_compiled() {
#if __CUDA_ARCH__ < 800
  return !kIsBf16<T>;
#else
  return true;
#endif
}

// These loads are volatile and not `ld.global.nc`, which ptxas would move below the wait for the previous kernel.
__device__ inline void load_chunk(uint4& chunk, const char* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
#else
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
#endif
               : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
               : "l"(from));
}

template <int kBytes>
__device__ inline void load_bits(uint32_t& bits, const char* from) {
  if (kBytes == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(bits) : "l"(from));
  else asm volatile("ld.global.u32 %0, [%1];" : "=r"(bits) : "l"(from));
}

__device__ inline void copy_or_zero(uint4* to, const uint4* from, bool copies) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(copies ? 16 : 0) : "memory");
#else
  *to = copies ? __ldcg(from) : uint4{};
#endif
}

__device__ inline void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

template <class T>
__device__ inline void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
#define MOE_MMA(TYPE)                                                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                     \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                        \
      : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsBf16<T>) MOE_MMA("bf16");
  else MOE_MMA("f16");
#else
  for (int half = 0; half < 2; ++half)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(half ? a2 : a0), "r"(half ? a3 : a1), "r"(half ? b1 : b0));
#endif
#undef MOE_MMA
}

// Row i of a strip. A gated strip has 8 gate rows and their up rows, so that it yields 8 outputs on its own.
__device__ inline int row_of(const Projection& p, int strip, int i) {
  return has_halves(p) ? strip * 8 + i % 8 + i / 8 * (p.w.rows / 2) : strip * kStripRows + i;
}

// Output i of a strip, from a function that gives the sum of any of its rows.
template <class Sum>
__device__ inline float finish(const Projection& p, int i, Sum sum) {
  if (!is_gated(p)) return is_first(p) ? relu2(sum(i)) : sum(i);
  return has_halves(p) ? gate(p.activation, sum(i), sum(i + 8)) : gate(p.activation, sum(2 * i), sum(2 * i + 1));
}

// A row's scale and bias. Of the warps that split a row's inputs, the first adds the bias.
template <class Format>
struct RowTerms {
  float scale, bias;

  __device__ RowTerms(const Weights& w, int expert, int row, bool adds_bias) {
    const size_t index = size_t(expert) * w.rows + row;
    scale = w.row_scales ? __ldcg(w.row_scales + index) : 1.f;
    bias = w.bias.data && adds_bias ? read(w.bias, index) : 0.f;
  }

  __device__ float apply(const Projection& p, float sum, float router_weight) const {
    return fmaf(sum * Format::kSumScale * scale, router_weight, is_first(p) ? bias : bias * router_weight);
  }
};

template <class Format>
struct Strip {
  using T = typename Format::T;
  static constexpr int kChunkInputs = 128 / Format::kBits, kSlices = kChunkInputs / 8;
  static constexpr int kStepInputs = 4 * kChunkInputs, kBatchInputs = kBatchSteps * kStepInputs;
  static constexpr int kBatchVectors = kBatchInputs / 8;
  static constexpr bool kHasTwoGroups = Format::kLeastGroup < kChunkInputs;  // the second's scales stand in `zeros`
  static constexpr int kPairBytes = Format::kHasBlocks ? 4 : 2 * Format::kScaleBytes;

  const char* values;
  size_t first_scale;
  // A lane past the end of its row keeps what it has. That is finite, and meets inputs of zero.
  uint4 chunks[kBatchSteps][2] = {};
  Factors loaded[kBatchSteps];

  __device__ Strip(const Weights& w, int expert, int row) {
    values = w.values + expert * w.expert_bytes + row * w.row_bytes + threadIdx.x % 4 * 16;
    if (Format::kHasBlocks) first_scale = (size_t(expert) * ceil_div(w.rows, w.block_rows) + row / w.block_rows) * w.groups;
    else first_scale = size_t(expert) * w.groups * w.rows + row;
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) loaded[step] = Format::absent(w);
  }

  // Start to load the batch at input k.
  __device__ void load(const Weights& w, int k, int end) {
    const char* first = values + k / 8 * Format::kBits;
    k += threadIdx.x % 4 * kChunkInputs;
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      if (k + step * kStepInputs >= end) continue;
      load_chunk(chunks[step][0], first + 64 * step);
      load_chunk(chunks[step][1], first + w.row_bytes + 64 * step);
    }
    if constexpr (Format::kScaleBytes > 0) {
      const char *scales = w.group_scales + first_scale * Format::kScaleBytes, *zeros = w.zeros + first_scale;
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        const bool is_inside = k + step * kStepInputs < end;
        const uint32_t offset = ((k + step * kStepInputs) >> w.group_shift) * (Format::kHasBlocks ? 1 : w.rows);
        if (is_inside && w.group_scales)
          load_bits<kPairBytes>(loaded[step].scales, scales + size_t(offset) * Format::kScaleBytes);
        if (is_inside && Format::kHasZeros && w.zeros) load_bits<2>(loaded[step].zeros, zeros + offset);
        if (is_inside && kHasTwoGroups) load_bits<2>(loaded[step].zeros, scales + offset + w.rows);
      }
    }
  }

  // Start to copy one token's inputs of the batch at k. The slices that four lanes read together end up side by side.
  __device__ static void stage(uint4* to, const T* token, int k, int end) {
#pragma unroll
    for (int first = 0; first < kBatchVectors; first += 32) {
      const int i = first + threadIdx.x, in_step = i % (4 * kSlices), input = k + 8 * i;
      if (i < kBatchVectors)
        copy_or_zero(to + i - in_step + in_step % kSlices * 4 + in_step / kSlices,
                     reinterpret_cast<const uint4*>(token + (input < end ? input : 0)), input < end);
    }
  }

  __device__ static uint4 slice(const uint4& c, int s, Factors f, int row) {
    if constexpr (Format::kBits == 16) {
      return c;
    } else if constexpr (Format::kBits == 8) {
      auto pair = [&](int i) { return Format::expand(permute(s ? c.z : c.x, s ? c.w : c.y, signed_halves(i)), f, row); };
      return {pair(0), pair(1), pair(2), pair(3)};
    } else {
      auto pair = [&](uint32_t word) { return Format::expand(word, s, f, row); };
      return {pair(c.x), pair(c.y), pair(c.z), pair(c.w)};
    }
  }

  // sums[n] += the batch times tokens 8n to 8n + 7. `staged` is this lane's token, and those lie `pitch` apart.
  template <int kColumns>
  __device__ void multiply(const Weights& w, int inputs, const uint4* staged, int pitch, float (&sums)[kColumns][4]) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      if (step * kStepInputs >= inputs) break;
      const Factors first = Format::factors(loaded[step], w);
      const Factors second = kHasTwoGroups ? Format::factors({loaded[step].zeros}, w) : first;
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        const Factors f = 2 * s < kSlices ? first : second;
        const uint4 even = slice(chunks[step][0], s, f, 0), odd = slice(chunks[step][1], s, f, 1);
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          const uint4 x = staged[8 * n * pitch + 4 * (step * kSlices + s) + threadIdx.x % 4];
          mma<T>(sums[n], even.x, odd.x, even.y, odd.y, x.x, x.y);
          mma<T>(sums[n], even.z, odd.z, even.w, odd.w, x.z, x.w);
        }
      }
    }
  }

  // The inputs that each of `splits` warps takes.
  static int span(int columns, int splits) { return ceil_div(ceil_div(columns, kStepInputs), splits) * kStepInputs; }
};

}  // namespace moe
