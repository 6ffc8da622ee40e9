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
#define MOE_WARPS 32
#define MOE_BLOCKS kColumns == 1 ? 4 : 3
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

// Blocks are 32 threads wide. Unsigned indices spare these short kernels much of their setting up.
__device__ inline unsigned lane_id() {
  __builtin_assume(threadIdx.x < 32);
  return threadIdx.x;
}

// Makes the compiler keep an address, where it would rather keep all of its parts.
template <class Value>
__device__ inline const Value* settled(const Value* address) {
  asm volatile("" : "+l"(address));
  return address;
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

template <class Word>
__device__ inline void copy(void* to, const char* from) {
#if __CUDA_ARCH__ >= 800
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(sizeof(Word)) : "memory");
#else
  *static_cast<Word*>(to) = *reinterpret_cast<const Word*>(from);
#endif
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
__device__ inline unsigned row_of(const Projection& p, unsigned strip, unsigned i) {
  return has_halves(p) ? strip * 8 + i % 8 + i / 8 * (p.w.rows >> 1) : strip * kStripRows + i;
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
  float scale = 1.f;
  uint32_t bias = 0;

  __device__ RowTerms(const Weights& w, unsigned expert, unsigned row, bool adds_bias) {
    const unsigned index = expert * w.rows + row;
    if (Format::kBits < 16 && w.row_scales) scale = __ldcg(w.row_scales + index);
    if (w.bias.data && adds_bias) bias = read_bits(w.bias, index);
  }

  __device__ float apply(const Projection& p, float sum, float router_weight) const {
    const float term = widen(bias, p.w.bias.dtype);
    return fmaf(sum * Format::kSumScale * scale, router_weight, is_first(p) ? term : term * router_weight);
  }
};

// The scales and zero points of a batch, by chunk and then by half of the strip. Registers are too scarce for them.
struct StripFactors {
  uint4 scales[8 * kBatchSteps];
  uint2 zeros[8 * kBatchSteps];
};

template <class Format>
struct Strip {
  using T = typename Format::T;
  static constexpr int kChunkInputs = 128 / Format::kBits, kSlices = kChunkInputs / 8;
  static constexpr int kStepInputs = 4 * kChunkInputs, kBatchInputs = kBatchSteps * kStepInputs;
  static constexpr int kBatchVectors = kBatchInputs / 8;
  static constexpr bool kHasTwoGroups = Format::kLeastGroup < kChunkInputs;  // the second's scales stand in `zeros`

  StripFactors& factors;
  const char* values;
  uint32_t first_scale;  // in units of 8 rows, or of a block
  // A lane past the end of its row keeps what it has. That is finite, and meets inputs of zero.
  uint4 chunks[kBatchSteps][2] = {};

  __device__ Strip(const Projection& p, unsigned expert, unsigned strip, StripFactors& own) : factors(own) {
    const Weights& w = p.w;
    const unsigned lane = lane_id(), half = row_of(p, strip, lane % 2 * 8);
    values = settled(w.values + expert * w.expert_bytes + size_t(row_of(p, strip, lane / 4 * 2)) * w.row_bytes + lane % 4 * 16);
    if (Format::kHasBlocks) first_scale = (expert * ceil_div(w.rows, kBlockRows) + half / kBlockRows) * w.groups;
    else first_scale = expert * w.groups * (w.rows >> 3) + half / 8;
    const auto [scales, zeros] = Format::absent(w);
    if (lane >= 8 * kBatchSteps) return;
    if ((Format::kHasZeros || Format::kHasBlocks) && !w.group_scales) factors.scales[lane] = {scales, scales, scales, scales};
    if (Format::kHasZeros && !w.zeros) factors.zeros[lane] = {zeros * 0x10001, zeros * 0x10001};
  }

  // Start to load the batch at input k.
  __device__ void load(const Weights& w, unsigned k, unsigned end) {
    const unsigned lane = lane_id();
    const int left = end - k - lane % 4 * kChunkInputs;
    const char *even = settled(values + k * Format::kBits / 8), *odd = settled(even + w.row_bytes);
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      if (step * kStepInputs < left) load_chunk(chunks[step][0], even + 64 * step), load_chunk(chunks[step][1], odd + 64 * step);
    if (Format::kScaleBytes == 0 || lane >= 8 * kBatchSteps) return;
    const unsigned group = min(k + lane / 2 * kChunkInputs, w.columns - kChunkInputs) >> w.group_shift;
    const size_t index = first_scale + group * (Format::kHasBlocks ? 1 : w.rows >> 3);
    using Scales = std::conditional_t<Format::kHasBlocks, float, std::conditional_t<Format::kScaleBytes == 2, uint4, uint2>>;
    if (w.group_scales) copy<Scales>(factors.scales + lane, w.group_scales + sizeof(Scales) * index);
    if (Format::kHasZeros && w.zeros) copy<uint2>(factors.zeros + lane, w.zeros + 8 * index);
    if (kHasTwoGroups) copy<uint2>(factors.zeros + lane, w.group_scales + 8 * index + w.rows);
  }

  // Has L2 fetch the batch at input k, which takes no registers.
  __device__ void prefetch(const Weights& w, unsigned k, unsigned end) const {
    const unsigned t = lane_id() % 4;
    if (t / 2 * 2 >= kBatchSteps || (k += t / 2 * 2 * kStepInputs) >= end) return;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(values + (t % 2 * w.row_bytes + k * Format::kBits / 8 - 16 * t)));
  }

  __device__ Factors loaded(int step) const {
    const unsigned lane = lane_id(), index = 8 * step + lane % 4 * 2 + lane / 16, pair = lane / 4 % 4;
    const void *scales = factors.scales + index, *zeros = factors.zeros + index;
    return {Format::kScaleBytes == 1 ? static_cast<const uint16_t*>(scales)[pair]
                                     : static_cast<const uint32_t*>(scales)[Format::kHasBlocks ? 0 : pair],
            static_cast<const uint16_t*>(zeros)[pair]};
  }

  // Start to copy one token's inputs of the batch at k. The slices that four lanes read together end up side by side.
  __device__ static void stage(uint4* to, const T* token, unsigned k, unsigned end) {
    const unsigned lane = lane_id(), in_step = lane % (4 * kSlices);
    to += lane - in_step + in_step % kSlices * 4 + in_step / kSlices;
#pragma unroll
    for (int first = 0; first < kBatchVectors; first += 32) {
      const unsigned input = k + 8 * (first + lane);
      if (first + lane < kBatchVectors)
        copy_or_zero(to + first, reinterpret_cast<const uint4*>(token + min(input, end - 8)), input < end);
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
      const Factors first = Format::factors(loaded(step), w);
      const Factors second = kHasTwoGroups ? Format::factors({loaded(step).zeros}, w) : first;
#pragma unroll
      for (int s = 0; s < kSlices; ++s) {
        const Factors f = 2 * s < kSlices ? first : second;
        const uint4 even = slice(chunks[step][0], s, f, 0), odd = slice(chunks[step][1], s, f, 1);
#pragma unroll
        for (int n = 0; n < kColumns; ++n) {
          const uint4 x = staged[8 * n * pitch + 4 * (step * kSlices + s) + lane_id() % 4];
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
