// Strided views of the caller's tensors. Nothing here assumes alignment, since a mapped file gives none.
#pragma once
#include <cstdint>
#include <cstring>

#include "core/formats.h"

namespace moe::cpu {

// In 64 bits, for byte offsets.
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
[[gnu::always_inline]] inline T read(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class T>
[[gnu::always_inline]] inline void write(void* address, T value) {
  std::memcpy(address, &value, sizeof value);
}

struct Tensor {
  char* data = nullptr;  // null for an argument that was not given
  DType dtype{};         // of a floating-point tensor
  int element_bytes = 0;
  int64_t shape[4] = {};
  int64_t stride[4] = {};  // in bytes

  explicit operator bool() const { return data != nullptr; }

  char* at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return data + i * stride[0] + j * stride[1] + k * stride[2];
  }

  int64_t integer(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return element_bytes == 8 ? read<int64_t>(at(i, j, k)) : read<int32_t>(at(i, j, k));
  }
};

// W[e, n, perm[k]] = (code[e, n, k] - zp) * scale * global_scale[e, n]. docs/formats.md gives the shapes.
struct Weight {
  Kind kind;
  bool is_packed;  // values are [E, N, steps, 4] words of 4-bit codes
  int64_t n, k;
  int64_t group_size;  // k where a row has one scale
  int64_t block_rows;  // 0 but in block FP8
  Tensor values, bias, scale, zp, global_scale, perm;

  // Runs of rows that take their inputs in one order.
  int64_t parts() const { return perm ? perm.shape[1] : 1; }
};

}  // namespace moe::cpu
