// wgmma, the warpgroup's matrix instruction: acc[64, N] += a[64, 32 bytes] * b[N, 32 bytes].
//
// Lane 4g + t of warp w holds, as acc[4j + 2h + c], row 16w + 8h + g and column 8j + 2t + c.
#pragma once
#include "cuda/common/numbers.cuh"
#include "ptx.cuh"

namespace moe {

// The descriptor of an operand in shared memory: rows of 128 swizzled bytes. Adding kDescriptorStep moves on by 32
// bytes.
constexpr int kDescriptorStep = 2;
__device__ inline uint64_t smem_descriptor(const char* first_row) {
  return (address_of(first_row) >> 4 & 0x3fff) | uint64_t(1024 >> 4) << 32 | 1ull << 62;
}

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the arithmetic on these registers across a fence or a wait.
template <int kCount, class Value>
__device__ inline void pin_registers(Value* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if constexpr (std::is_same_v<Value, float>) asm volatile("" : "+f"(values[i])::"memory");
    else asm volatile("" : "+r"(values[i])::"memory");
  }
}

// Every width up to 128 lists 64 accumulators as its operands, so that the operands after them keep their numbers.
// clang-format off
#define MOE_ACC_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MOE_ACC_32 MOE_ACC_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MOE_ACC_48 MOE_ACC_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MOE_ACC_64 MOE_ACC_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MOE_ACC_80 MOE_ACC_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MOE_ACC_96 MOE_ACC_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MOE_ACC_112 MOE_ACC_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MOE_ACC_128 MOE_ACC_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MOE_ACC_144 MOE_ACC_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MOE_ACC_160 MOE_ACC_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MOE_ACC_176 MOE_ACC_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MOE_ACC_192 MOE_ACC_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MOE_ACC_208 MOE_ACC_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define MOE_ACC_224 MOE_ACC_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define MOE_ACC_240 MOE_ACC_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define MOE_ACC_256 MOE_ACC_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define MOE_8(AS, d, i) AS(d[i]), AS(d[i + 1]), AS(d[i + 2]), AS(d[i + 3]), AS(d[i + 4]), AS(d[i + 5]), AS(d[i + 6]), AS(d[i + 7])
#define MOE_32(AS, d, i) MOE_8(AS, d, i), MOE_8(AS, d, i + 8), MOE_8(AS, d, i + 16), MOE_8(AS, d, i + 24)
#define MOE_64(AS, d) MOE_32(AS, d, 0), MOE_32(AS, d, 32)
#define MOE_WGMMA(N, TYPES, ADDS, OPERANDS) \
  "{.reg .pred accumulates; setp.ne.b32 accumulates, " ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N TYPES " {" MOE_ACC_##N "}, " OPERANDS ";}"

#define MOE_FROM_SHARED(N, TYPES, AS, FLAGS) \
  asm volatile(MOE_WGMMA(N, TYPES, "%66", "%64, %65, accumulates" FLAGS) : MOE_64(AS, acc) : "l"(a), "l"(b), "r"(int(accumulates)))
#define MOE_FROM_REGISTERS(N, TYPES, AS, FLAGS) \
  asm volatile(MOE_WGMMA(N, TYPES, "1", "{%64, %65, %66, %67}, %68, accumulates, 1, 1, 0") \
               : MOE_64("+f", acc) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define MOE_DOUBLE(N, TYPES, AS, FLAGS) \
  asm volatile(MOE_WGMMA(N, TYPES, "%130", "%128, %129, accumulates" FLAGS) \
               : MOE_64(AS, acc[0]), MOE_64(AS, acc[1]) : "l"(a), "l"(b), "r"(int(accumulates)))

#define MOE_ANY_TYPE(FORM, N) \
  if constexpr (kIsBf16<Input>) FORM(N, "k16.f32.bf16.bf16", "+f", ", 1, 1, 0, 0"); \
  if constexpr (std::is_same_v<Input, half>) FORM(N, "k16.f32.f16.f16", "+f", ", 1, 1, 0, 0"); \
  if constexpr (std::is_same_v<Input, fp8>) FORM(N, "k32.f32.e4m3.e4m3", "+f", ", 1, 1"); \
  if constexpr (std::is_same_v<Input, int8_t>) FORM(N, "k32.s32.s8.s8", "+r", "")
#define MOE_WIDTH(FORM, N) if constexpr (kWidth == N) { MOE_ANY_TYPE(FORM, N); }
#define MOE_TRANSPOSED_A(FORM, N) \
  if constexpr (kWidth == N && kIsBf16<Input>) FORM(N, "k16.f32.bf16.bf16", "+f", ", 1, 1, 1, 0"); \
  if constexpr (kWidth == N && !kIsBf16<Input>) FORM(N, "k16.f32.f16.f16", "+f", ", 1, 1, 1, 0");
#define MOE_UP_TO_128(MACRO, FORM) \
  MACRO(FORM, 16) MACRO(FORM, 32) MACRO(FORM, 48) MACRO(FORM, 64) \
  MACRO(FORM, 80) MACRO(FORM, 96) MACRO(FORM, 112) MACRO(FORM, 128)
#define MOE_PAST_128(MACRO, FORM) \
  MACRO(FORM, 144) MACRO(FORM, 160) MACRO(FORM, 176) MACRO(FORM, 192) \
  MACRO(FORM, 208) MACRO(FORM, 224) MACRO(FORM, 240) MACRO(FORM, 256)
// clang-format on

template <class Input, int kWidth, class Acc>
__device__ inline void wgmma(Acc (&acc)[64], uint64_t a, uint64_t b, bool accumulates = true) {
  MOE_UP_TO_128(MOE_WIDTH, MOE_FROM_SHARED)
}

template <class Input, int kWidth>
__device__ inline void wgmma(float (&acc)[64], const uint32_t (&a)[4],
                             uint64_t b){MOE_UP_TO_128(MOE_WIDTH, MOE_FROM_REGISTERS)}

// Of width 128, with `a` in registers.
__device__ inline void wgmma_fp8(float (&acc)[64], const uint32_t (&a)[4], uint64_t b, bool accumulates) {
  asm volatile(MOE_WGMMA(128, "k32.f32.e4m3.e4m3", "%69", "{%64, %65, %66, %67}, %68, accumulates, 1, 1")
               : MOE_64("+f", acc)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulates)));
}

template <class Input, class Acc>
__device__ inline void wgmma_256(Acc (&acc)[2][64], uint64_t a, uint64_t b, bool accumulates = true) {
  MOE_ANY_TYPE(MOE_DOUBLE, 256);
}

// The same for operands that have a row for each of the 16 inputs. Each 64 of b's columns lie `panel_bytes` bytes
// further.
template <class Input>
__device__ inline void wgmma_256_transposed(float (&acc)[2][64], uint64_t a, uint64_t b, int panel_bytes,
                                            bool accumulates) {
  b |= panel_bytes >> 4 << 16;
  if constexpr (kIsBf16<Input>) MOE_DOUBLE(256, "k16.f32.bf16.bf16", "+f", ", 1, 1, 1, 1");
  else MOE_DOUBLE(256, "k16.f32.f16.f16", "+f", ", 1, 1, 1, 1");
}

// For an `a` that has a row for each of the 16 inputs.
template <class Input, int kWidth>
__device__ inline void wgmma_transposed_a(float (&acc)[64], uint64_t a, uint64_t b, bool accumulates) {
  MOE_UP_TO_128(MOE_TRANSPOSED_A, MOE_FROM_SHARED)
}

template <class Input, int kWidth>
__device__ inline void wgmma_transposed_a(float (&acc)[2][64], uint64_t a, uint64_t b, bool accumulates) {
  if constexpr (kWidth <= 128) wgmma_transposed_a<Input, kWidth>(acc[0], a, b, accumulates);
  MOE_PAST_128(MOE_TRANSPOSED_A, MOE_DOUBLE)
}

}  // namespace moe
