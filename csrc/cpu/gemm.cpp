#include "gemm.h"

#include <algorithm>

#include "threads.h"

namespace moe::cpu {
namespace {

constexpr int kLineFloats = 16;

// The two main loops take the same time near here: on Zen 3, 24 to 40 tokens of Granite 3.1 1B.
constexpr double kMaxStreamingRows = 6;
constexpr double kMaxFixedPointRows = 8;

// A wave is long enough to hide its barriers, and short enough that its rows are still in L3 for the next step.
constexpr int64_t kWaveFloatsPerThread = 1 << 19;

// Or the prefetcher runs on from one thread's scratch memory into the next one's, and takes lines that are being
// written.
constexpr int64_t kScratchGapBytes = 16384;

// Whether the formats' policies can read the weight.
bool has_whole_steps(const Weight& weight) {
  const Tensor& values = weight.values;
  const bool is_run = weight.is_packed ? values.stride[3] == 4 && (values.stride[2] == 16 || values.shape[2] == 1)
                                       : values.stride[2] == values.element_bytes || weight.k == 1;
  return is_run && (weight.group_size % kStep == 0 || weight.group_size >= weight.k || weight.kind == Kind::kNvfp4);
}

}  // namespace

// The stride is an odd number of cache lines, so that rows that are read together fall in different sets of L1.
Matrix::Matrix(int64_t rows, int64_t columns)
    : stride_(round_up(columns, kSpan) + kStep + kLineFloats),
      storage_(new float[rows * stride_ + kLineFloats]),
      data_(storage_.get() + -(reinterpret_cast<uintptr_t>(storage_.get()) / sizeof(float)) % kLineFloats) {}

Schedule::Schedule(const Context& context, std::span<const int64_t> offsets, int64_t row_floats) {
  const int64_t wave_rows = kWaveFloatsPerThread * context.threads / row_floats;
  for (size_t expert = 0; expert + 1 < offsets.size(); ++expert) {
    const int64_t end = offsets[expert + 1];
    for (int64_t row = offsets[expert]; row < end;) {
      const int64_t blocks_left = ceil_div(end - row, kMaxTileM);
      const int rows = ceil_div(end - row, blocks_left);
      if (waves.empty() || waves.back().rows() + rows > wave_rows) waves.emplace_back();
      Wave& wave = waves.back();
      wave.blocks.push_back({int64_t(expert), row, rows});
      wave.experts.insert(wave.experts.end(), rows, expert);
      max_rows = std::max(max_rows, wave.rows());
      row += rows;
    }
  }
}

MainLoop choose_main_loop(const Context& context, const Weight& weight, double rows_per_expert) {
  if (!has_whole_steps(weight)) {
    const bool is_transposed = weight.kind == Kind::kDense && weight.values.stride[1] == weight.values.element_bytes;
    return is_transposed ? MainLoop::kTransposed : MainLoop::kScalar;
  }
  const bool has_short_step = !weight.is_packed && weight.k % kStep;
  if (context.batch_invariant || has_short_step) return MainLoop::kBlocked;
  if (weight.is_packed && context.dtype == DType::kBf16 && context.kernels.has_fixed_point) {
    return rows_per_expert <= kMaxFixedPointRows ? MainLoop::kFixedPoint : MainLoop::kBlocked;
  }
  return rows_per_expert <= kMaxStreamingRows ? MainLoop::kStreaming : MainLoop::kBlocked;
}

Gemm::Gemm(const Context& context, const Weight& weight, double rows_per_expert, int64_t max_rows)
    : context_(context),
      weight_(weight),
      loop_(choose_main_loop(context, weight, rows_per_expert)),
      max_rows_(max_rows),
      inputs_(weight.parts() * max_rows, weight.k),
      packed_inputs_(weight.parts() * max_rows),
      step_groups_(round_up(weight.k, kSpan) / kStep),
      scratch_(context.threads, (tile_scratch_bytes(loop_, weight.k) + kScratchGapBytes) / sizeof(float)) {
  for (int64_t step = 0; step < std::ssize(step_groups_); ++step) {
    step_groups_[step] = std::min(step, steps_of(weight) - 1) * kStep / weight.group_size;
  }
}

void Gemm::set_input(int64_t row, int64_t expert, float* x, float factor) {
  for (int64_t part = 0; part < weight_.parts(); ++part) {
    const int64_t index = part * max_rows_ + row;
    float* packed = inputs_[index];
    for (int64_t k = 0; weight_.perm && k < weight_.k; ++k) {
      const int64_t input = read<int32_t>(weight_.perm.at(expert, part, k));
      packed[k] = 0 <= input && input < weight_.k ? x[input] : 0;
    }
    packed_inputs_[index] = context_.kernels.pack(weight_, loop_, weight_.perm ? packed : x, factor, packed);
  }
}

void Gemm::run(const Wave& wave, const Matrix& out) const {
  const int bands = bands_of(loop_);
  const int64_t band_rows = loop_ == MainLoop::kTransposed ? kTransposedBandRows : kBandRows;
  const int64_t part_n = weight_.n / weight_.parts();
  const int64_t part_tiles = ceil_div(part_n, bands * band_rows);
  const int64_t block_tiles = part_tiles * weight_.parts();
  const int64_t work = wave.rows() * weight_.n * weight_.k / 8;  // a weight takes less time than a value of a row
  parallel_for(context_.threads, wave.blocks.size() * block_tiles, work, [&](int64_t index, int thread) {
    const Block& block = wave.blocks[index / block_tiles];
    const int64_t part = index % block_tiles / part_tiles;
    const int64_t row = block.first_row - wave.first_row();
    const int64_t input = part * max_rows_ + row;
    Tile tile{.expert = block.expert,
              .m = block.rows,
              .x = inputs_[input],
              .x_stride = inputs_.stride(),
              .inputs = &packed_inputs_[input],
              .out = out[row],
              .out_stride = out.stride(),
              .step_groups = step_groups_.data(),
              .scratch = reinterpret_cast<char*>(scratch_[thread])};
    for (int band = 0; band < bands; ++band) {
      const int64_t n_in_part = (band * part_tiles + index % part_tiles) * band_rows;
      tile.bands[band] = {part * part_n + n_in_part, int(std::clamp<int64_t>(part_n - n_in_part, 0, band_rows))};
    }
    context_.kernels.multiply(weight_, loop_, tile);
  });
}

void grouped_gemm(const Context& context, const Tensor& x, const Weight& weight, const Tensor& offsets,
                  const Tensor& order, int64_t top_k, const Tensor& out) {
  const int64_t rows = out.shape[0];
  const int64_t experts = weight.values.shape[0];
  // Offsets and the order are the caller's data, so nothing in them may lead outside a tensor.
  std::vector<int64_t> bounds = {0, rows};
  if (offsets) {
    bounds.resize(experts + 1);
    for (int64_t e = 0; e <= experts; ++e) bounds[e] = std::clamp(offsets.integer(e), e ? bounds[e - 1] : 0, rows);
  }

  const Schedule schedule(context, bounds, weight.parts() * weight.k + weight.n);
  Gemm gemm(context, weight, double(rows) / experts, schedule.max_rows);
  const Matrix staging(context.threads, weight.k);
  const Matrix results(schedule.max_rows, weight.n);
  for (const Wave& wave : schedule.waves) {
    parallel_for(context.threads, wave.rows(), wave.rows() * weight.k, [&](int64_t i, int thread) {
      const int64_t slot = order ? order.integer(wave.first_row() + i) : wave.first_row() + i;
      if (0 <= slot && slot < rows) {
        context.load_row(x, slot / top_k, staging[thread]);
      } else {
        std::fill_n(staging[thread], weight.k, 0.f);
      }
      gemm.set_input(i, wave.experts[i], staging[thread], 1);
    });
    gemm.run(wave, results);
    parallel_for(context.threads, wave.rows(), wave.rows() * weight.n,
                 [&](int64_t i, int) { context.store_row(results[i], out, wave.first_row() + i); });
  }

  if (bounds.back() - bounds.front() == rows) return;
  const std::vector<float> zeros(weight.n);
  for (int64_t row = 0; row < bounds.front(); ++row) context.store_row(zeros.data(), out, row);
  for (int64_t row = bounds.back(); row < rows; ++row) context.store_row(zeros.data(), out, row);
}

}  // namespace moe::cpu
