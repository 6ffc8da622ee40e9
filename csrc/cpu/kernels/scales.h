// Staging of a tile's scales and zero points.
//
// They are stored [groups, N], so one row's lie a cache line or more apart. A tile gathers those of its rows once, as
// [groups, kStagedRows], and the main loops then know nothing of their types and strides.
#pragma once
#include "rows.h"

namespace moe::cpu {
namespace {

constexpr int kBandVectors = kBandRows / kLanes;

struct Staged {
  float* scales;
  float* zeros;  // the second half of the scales' room, since no format with zero points has two scales in a step
  uint8_t* tables;
  const int32_t* step_groups;

  MOE_INLINE Staged(const Weight& weight, const Tile& tile, int band = 0)
      : scales(reinterpret_cast<float*>(tile.scratch) + band * kBandRows),
        zeros(scales + steps_of(weight) * kStagedRows),
        tables(reinterpret_cast<uint8_t*>(tile.scratch) + 2 * sizeof(float) * steps_of(weight) * kStagedRows +
               band * kBandRows),
        step_groups(tile.step_groups) {}

  // Where row 0 has its entry for the start of a step. The other rows follow.
  MOE_INLINE int64_t index_of(int64_t step) const { return int64_t(step_groups[step]) * kStagedRows; }
};

// One band of one expert.
struct Columns {
  int64_t expert, first_n;
  int rows;
};

// An empty band's sums are dropped, but stale entries could be subnormal and slow, so it stages the first band's.
MOE_INLINE Columns columns_of(const Tile& tile, int band) {
  const Band& source = tile.bands[tile.bands[band].rows ? band : 0];
  return {tile.expert, source.first_n, source.rows};
}

template <class Stage>
MOE_INLINE void stage_bands(const Weight& weight, const Tile& tile, int bands, Stage stage) {
  for (int band = 0; band < bands; ++band) stage(weight, columns_of(tile, band), Staged(weight, tile, band));
}

[[gnu::noinline]] void gather_columns(const Tensor& tensor, const char* source, int rows, char* gathered) {
  const int bytes = tensor.element_bytes;
  std::memset(gathered, 0, kBandRows * bytes);
  for (int row = 0; row < rows; ++row) std::memcpy(gathered + row * bytes, source + row * tensor.stride[2], bytes);
}

// Calls stage(entries, staged + group * kStagedRows) with the band's 16 entries of each group of an [E, groups, N]
// tensor.
template <class Entry, class Stage>
MOE_INLINE void stage_groups(const Tensor& tensor, const Columns& band, Entry* staged, Stage stage) {
  const char* first = tensor.at(band.expert, 0, band.first_n);
  const int64_t groups = tensor.shape[1];
  const int64_t stride = tensor.stride[1];
  if (band.rows == kBandRows && tensor.stride[2] == tensor.element_bytes) {
    for (int64_t group = 0; group < groups; ++group) {
      // For a later tile, as the hardware does not follow so many streams. Groups take turns to reach a new line.
      prefetch(first, group * stride + kCacheLine + group % 4 * kBandRows);
      stage(first + group * stride, staged + group * kStagedRows);
    }
    return;
  }
  for (int64_t group = 0; group < groups; ++group) {
    char gathered[kBandRows * sizeof(float)];
    gather_columns(tensor, first + group * stride, band.rows, gathered);
    stage(gathered, staged + group * kStagedRows);
  }
}

// The same for entries of `kBytes` that `convert` turns into floats, a vector at a time.
template <int kBytes, class Convert>
MOE_INLINE void stage_vectors(const Tensor& tensor, const Columns& band, float* staged, Convert convert) {
  stage_groups(tensor, band, staged, [=](const char* entries, float* floats) {
    MOE_UNROLL
    for (int row = 0; row < kBandRows; row += kLanes) write(floats + row, convert(entries + row * kBytes));
  });
}

void stage_block_scales(const Weight& weight, const Columns& band, float* staged, float factor) {
  const Tensor& scale = weight.scale;
  const int64_t first_block = band.first_n / weight.block_rows;
  for (int64_t group = 0; group < scale.shape[2]; ++group) {
    const Vec same = splat(read<float>(scale.at(band.expert, first_block, group)) * factor);
    MOE_UNROLL
    for (int row = 0; row < kBandRows; row += kLanes) write(staged + group * kStagedRows + row, same);
  }
  for (int64_t row = (first_block + 1) * weight.block_rows - band.first_n; row < band.rows; ++row) {
    const int64_t block = (band.first_n + row) / weight.block_rows;
    for (int64_t group = 0; group < scale.shape[2]; ++group) {
      staged[group * kStagedRows + row] = read<float>(scale.at(band.expert, block, group)) * factor;
    }
  }
}

void stage_float_scales(const Weight& weight, const Columns& band, float* staged, float factor) {
  if (weight.block_rows) return stage_block_scales(weight, band, staged, factor);
  const Tensor& scale = weight.scale;
  switch (scale.dtype) {
    case DType::kBf16: return stage_vectors<2>(scale, band, staged, [=](auto p) { return widen_bf16(p) * factor; });
    case DType::kFp16: return stage_vectors<2>(scale, band, staged, [=](auto p) { return widen_fp16(p) * factor; });
    default: return stage_vectors<4>(scale, band, staged, [=](auto p) { return load(p) * factor; });
  }
}

void stage_float_zeros(const Weight& weight, const Columns& band, float* staged) {
  stage_vectors<1>(weight.zp, band, staged, [](auto p) { return widen_int8(p); });
}

void stage_bytes(const Tensor& tensor, const Columns& band, uint8_t* staged) {
  stage_groups(tensor, band, staged,
               [](const char* entries, uint8_t* bytes) { std::memcpy(bytes, entries, kBandRows); });
}

// Two groups for each step. The last step may lack its second group, which would cover only padding.
void stage_e4m3_scales(const Weight& weight, const Columns& band, float* staged) {
  stage_groups(weight.scale, band, staged, [](const char* entries, float* floats) {
    Vec scales[kBandVectors];
    widen_e4m3(entries, scales);
    MOE_UNROLL
    for (int v = 0; v < kBandVectors; ++v) write(floats + v * kLanes, scales[v] * kE4m3Factor);
  });
  const int64_t groups = weight.scale.shape[1];
  if (groups % 2) std::memset(staged + groups * kStagedRows, 0, kBandRows * sizeof(float));
}

}  // namespace
}  // namespace moe::cpu
