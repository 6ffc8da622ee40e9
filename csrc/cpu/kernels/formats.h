// One policy for each weight format. `decode` turns a step of a row into floats, which are exact and lack only scales.
//
// It leaves them in whatever order costs least, and `pack` puts the activations in the same order. Zero points are
// subtracted from the codes, not through sums of activations, so a weight of zero ignores even a huge input.
#pragma once
#include "scales.h"

namespace moe::cpu {
namespace {

// The defaults of a policy.
struct Policy {
  static constexpr int kScalesPerStep = 0;
  static constexpr bool kIsPacked = false;  // 4-bit codes, whose rows are stored as whole steps
  static constexpr int input_at(int position) { return position; }
  static void stage(const Weight&, const Columns&, const Staged&) {}
};

template <DType kDType>
struct Dense : Policy {
  static constexpr int kStepBytes = kStep * (kDType == DType::kFp32 ? 4 : 2);

  MOE_INLINE static void decode(const char* p, const Staged&, int64_t, Vec* w) {
    MOE_UNROLL
    for (int v = 0; v < kStepVectors; ++v) w[v] = widen(p + v * kStepBytes / kStepVectors, kDType);
  }
};

// Formats that decode a vector of pairs as a vector of their even inputs, and then one of their odd inputs.
struct Pairs : Policy {
  static constexpr int input_at(int position) {
    const int pair_vector = position / (2 * kLanes);
    return 2 * (pair_vector * kLanes + position % kLanes) + position / kLanes % 2;
  }
};

struct Bf16 : Pairs {
  static constexpr int kStepBytes = 2 * kStep;

  MOE_INLINE static void decode(const char* p, const Staged&, int64_t, Vec* w) {
    MOE_UNROLL
    for (int v = 0; v < kStepVectors; v += 2) {
      const Bits pairs = read<Bits>(p + 2 * kLanes * v);
      w[v] = Vec(pairs << 16);
      w[v + 1] = Vec(pairs & 0xffff0000);
    }
  }
};

template <bool kHasZeros>
struct Int8 : Policy {
  static constexpr int kStepBytes = kStep;
  static constexpr int kScalesPerStep = 1;

  static void stage(const Weight& weight, const Columns& band, const Staged& staged) {
    stage_float_scales(weight, band, staged.scales, 1);
    if (kHasZeros) stage_float_zeros(weight, band, staged.zeros);
  }

  MOE_INLINE static void decode(const char* p, const Staged& staged, int64_t index, Vec* w) {
    MOE_UNROLL
    for (int v = 0; v < kStepVectors; ++v) {
      w[v] = widen_int8(p + v * kLanes);
      if (kHasZeros) w[v] -= staged.zeros[index];
    }
  }
};

struct Fp8 : Pairs {
  static constexpr int kStepBytes = kStep;
  static constexpr int kScalesPerStep = 1;

  static void stage(const Weight& weight, const Columns& band, const Staged& staged) {
    stage_float_scales(weight, band, staged.scales, kE4m3Factor);
  }

  MOE_INLINE static void decode(const char* p, const Staged&, int64_t, Vec* w) { widen_e4m3_pairs(p, w); }
};

// A 4-bit code indexes a table, and a byte of its group chooses the table: the zero point or the exponent.
constexpr float kE2m1[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
constexpr int kExponentOfOne = 127;
constexpr int kDefaultZero = 8;
NibbleTable tables_by_zero[256];
NibbleTable tables_by_exponent[256];

float e8m0_value(int exponent) { return __builtin_ldexpf(1, exponent - kExponentOfOne); }

void fill_nibble_tables() {
  for (int byte = 0; byte < 256; ++byte) {
    for (int code = 0; code < 16; ++code) {
      tables_by_zero[byte].set(code, code - int8_t(byte));
      tables_by_exponent[byte].set(code, kE2m1[code] * e8m0_value(byte));
    }
  }
}

struct Nibbles : Policy {
  static constexpr int kStepBytes = kStep / 2;
  static constexpr bool kIsPacked = true;
  static constexpr int input_at(int position) { return nibble_input(position); }
};

struct Int4 : Nibbles {
  static constexpr int kScalesPerStep = 1;
  static constexpr bool kIsE2m1 = false;

  static void stage(const Weight& weight, const Columns& band, const Staged& staged) {
    stage_float_scales(weight, band, staged.scales, 1);
    if (weight.zp) return stage_bytes(weight.zp, band, staged.tables);
    for (int64_t group = 0; group < weight.scale.shape[1]; ++group) {
      std::memset(staged.tables + group * kStagedRows, kDefaultZero, kBandRows);
    }
  }

  MOE_INLINE static void decode(const char* p, const Staged& staged, int64_t index, Vec* w) {
    look_up_nibbles(p, tables_by_zero[staged.tables[index]], w);
  }
};

struct Mxfp4 : Nibbles {
  static constexpr bool kIsE2m1 = true;

  static void stage(const Weight& weight, const Columns& band, const Staged& staged) {
    stage_bytes(weight.scale, band, staged.tables);
  }

  MOE_INLINE static void decode(const char* p, const Staged& staged, int64_t index, Vec* w) {
    look_up_nibbles(p, tables_by_exponent[staged.tables[index]], w);
  }
};

struct Nvfp4 : Nibbles {
  static constexpr int kScalesPerStep = 2;
  static_assert(nibble_input(15) == 15 && nibble_input(16) == 16, "each half of a step must be one group");
  static constexpr bool kIsE2m1 = true;

  static void stage(const Weight& weight, const Columns& band, const Staged& staged) {
    stage_e4m3_scales(weight, band, staged.scales);
  }

  MOE_INLINE static void decode(const char* p, const Staged&, int64_t, Vec* w) {
    look_up_nibbles(p, tables_by_exponent[kExponentOfOne], w);
  }
};

// The scale of vector v of a step, for the row whose entry is at `index`.
template <class Format>
MOE_INLINE Vec scale_of(const Staged& staged, int64_t index, int v) {
  return splat(staged.scales[index + v * Format::kScalesPerStep / kStepVectors * kStagedRows]);
}

template <class Visitor>
auto with_format(const Weight& weight, Visitor visit) {
  switch (weight.kind) {
    case Kind::kInt4: return visit(Int4{});
    case Kind::kInt8: return weight.zp ? visit(Int8<true>{}) : visit(Int8<false>{});
    case Kind::kFp8: return visit(Fp8{});
    case Kind::kMxfp4: return visit(Mxfp4{});
    case Kind::kNvfp4: return visit(Nvfp4{});
    case Kind::kDense:
      if (weight.values.dtype == DType::kBf16) return visit(Bf16{});
      return weight.values.dtype == DType::kFp16 ? visit(Dense<DType::kFp16>{}) : visit(Dense<DType::kFp32>{});
  }
  __builtin_unreachable();
}

}  // namespace
}  // namespace moe::cpu
