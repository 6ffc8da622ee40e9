// Staging of a tile's scales and zero points.
//
// They are stored [groups, N], so one row's lie a cache line or more apart. A tile gathers those of its 16 rows once,
// as [steps, 16], and the main loops then know nothing of group sizes or of the scales' types.
#pragma once
#include "rows.h"

namespace moe::cpu {
namespace {

constexpr int kTileVectors = kTileN / kLanes;

// Row r's entry for a step is at step * kTileN + r.
struct Staged {
  float* scales;
  float* zeros;  // the second half of the scales' room, since no format with zero points has two scales in a step
  uint8_t* tables;

  Staged(char* scratch, int64_t steps)
      : scales(reinterpret_cast<float*>(scratch)),
        zeros(scales + steps * kTileN),
        tables(reinterpret_cast<uint8_t*>(zeros + steps * kTileN)) {}
};

// Copies what `fetch` makes of each group, 16 entries, to every step of that group.
template <class Entry, class Fetch>
MOE_INLINE void stage_groups(const Weight& weight, Entry* staged, Fetch fetch) {
  const int64_t steps = ceil_div(weight.k, kStep);
  const int64_t group_steps = ceil_div(weight.group_size, kStep);
  for (int64_t group = 0, step = 0; step < steps; ++group) {
    const auto entries = fetch(group);
    static_assert(sizeof entries == kTileN * sizeof(Entry));
    for (const int64_t end = smaller(step + group_steps, steps); step < end; ++step) {
      write(staged + step * kTileN, entries);
    }
  }
}

struct TileFloats {
  Vec vectors[kTileVectors];
};
using TileBytes = char __attribute__((vector_size(kTileN)));

// A tile's columns of a [E, groups, N] tensor.
class GroupColumns {
 public:
  GroupColumns(const Tensor& tensor, const Tile& tile)
      : first_(tensor.at(tile.expert, 0, tile.first_n)),
        group_stride_(tensor.stride[1]),
        row_stride_(tensor.stride[2]),
        bytes_(tensor.element_bytes),
        rows_(tile.n),
        is_run_(rows_ == kTileN && row_stride_ == bytes_) {}

  // The 16 elements of a group, side by side.
  MOE_INLINE const char* operator[](int64_t group) {
    const char* source = first_ + group * group_stride_;
    prefetch(source, kCacheLine);  // for a later tile: the hardware does not follow so many streams
    return is_run_ ? source : gather(source);
  }

 private:
  [[gnu::noinline]] const char* gather(const char* source) {
    std::memset(gathered_, 0, sizeof gathered_);
    for (int row = 0; row < rows_; ++row) std::memcpy(gathered_ + row * bytes_, source + row * row_stride_, bytes_);
    return gathered_;
  }

  const char* first_;
  int64_t group_stride_, row_stride_;
  int bytes_, rows_;
  bool is_run_;
  char gathered_[kTileN * sizeof(float)];
};

void stage_block_scales(const Weight& weight, const Tile& tile, float* staged, float factor) {
  const char* blocks[kTileN];
  for (int row = 0; row < kTileN; ++row) {
    const int64_t n = tile.first_n + smaller(row, tile.n - 1);
    blocks[row] = weight.scale.at(tile.expert, n / weight.block_rows);
  }
  stage_groups(weight, staged, [&](int64_t group) {
    const auto at = [&](int row) { return read<float>(blocks[row] + group * weight.scale.stride[2]) * factor; };
    TileFloats scales;
    for (Vec& vector : scales.vectors) vector = splat(at(0));
    if (blocks[0] != blocks[kTileN - 1]) {
      for (int row = 1; row < kTileN; ++row) scales.vectors[row / kLanes][row % kLanes] = at(row);
    }
    return scales;
  });
}

void stage_float_scales(const Weight& weight, const Tile& tile, float* staged, float factor) {
  if (weight.block_rows) return stage_block_scales(weight, tile, staged, factor);
  GroupColumns columns(weight.scale, tile);
  const DType dtype = weight.scale.dtype;
  stage_groups(weight, staged, [&](int64_t group) {
    const char* source = columns[group];
    TileFloats scales;
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      scales.vectors[v] = widen(source + v * kLanes * bytes_of(dtype), dtype) * factor;
    }
    return scales;
  });
}

void stage_float_zeros(const Weight& weight, const Tile& tile, float* staged) {
  GroupColumns columns(weight.zp, tile);
  stage_groups(weight, staged, [&](int64_t group) {
    const char* source = columns[group];
    TileFloats zeros;
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) zeros.vectors[v] = widen_int8(source + v * kLanes);
    return zeros;
  });
}

void stage_bytes(const Weight& weight, const Tensor& tensor, const Tile& tile, uint8_t* staged) {
  GroupColumns columns(tensor, tile);
  stage_groups(weight, staged, [&](int64_t group) { return read<TileBytes>(columns[group]); });
}

[[maybe_unused]] void stage_e8m0_scales(const Weight& weight, const Tile& tile, float* staged) {
  GroupColumns columns(weight.scale, tile);
  stage_groups(weight, staged, [&](int64_t group) {
    const char* source = columns[group];
    TileFloats scales;
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Ints bits = (extend_int8(source + v * kLanes) & 255) << 23;
      const Ints smallest = Ints(splat(0x1p-127f));  // which is subnormal
      scales.vectors[v] = Vec(bits > smallest ? bits : smallest);
    }
    return scales;
  });
}

// Two groups for each step. The second group of the last step may not exist, and then covers only padding.
void stage_e4m3_scales(const Weight& weight, const Tile& tile, float* staged) {
  GroupColumns columns(weight.scale, tile);
  const int64_t groups = weight.scale.shape[1];
  for (int64_t group = 0; group < round_up(groups, 2); ++group) {
    Vec scales[kTileVectors];
    widen_e4m3(columns[smaller(group, groups - 1)], scales);
    MOE_UNROLL
    for (int v = 0; v < kTileVectors; ++v) write(staged + group * kTileN + v * kLanes, scales[v] * kE4m3Factor);
  }
}

}  // namespace
}  // namespace moe::cpu
