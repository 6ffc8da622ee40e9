// The grouped GEMM, from which every operator is built. Rows are sorted by expert, and go through in waves, so that
// scratch memory stays a few megabytes and in cache:
//
//   rows -> pack (float32, in the weight's order) -> tiles of one expert's rows by 16 outputs -> float32 outputs
#pragma once
#include <memory>
#include <span>
#include <vector>

#include "kernels.h"

namespace moe::cpu {

struct Context {
  const Kernels& kernels;
  int threads;
  bool batch_invariant;
  DType dtype;  // of the call's result

  // Rows of a 2-D tensor, to and from float32.
  void load_row(const Tensor& tensor, int64_t row, float* values) const {
    kernels.load(tensor.at(row), tensor.dtype, tensor.stride[1], tensor.shape[1], values);
  }
  void store_row(const float* values, const Tensor& tensor, int64_t row) const {
    kernels.store(values, tensor.shape[1], tensor.at(row), tensor.dtype, tensor.stride[1]);
  }
};

// Uninitialised rows of floats. Each starts on a cache line and has room for whole spans and a step more.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns);
  float* operator[](int64_t row) const { return data_ + row * stride_; }
  int64_t stride() const { return stride_; }

 private:
  int64_t stride_;
  std::unique_ptr<float[]> storage_;
  float* data_;
};

// Up to kMaxTileM rows of one expert.
struct Block {
  int64_t expert, first_row;
  int rows;
};

// Blocks whose rows follow each other.
struct Wave {
  std::vector<Block> blocks;
  std::vector<int64_t> experts;  // of each row

  int64_t first_row() const { return blocks.front().first_row; }
  int64_t rows() const { return experts.size(); }
};

struct Schedule {
  std::vector<Wave> waves;
  int64_t max_rows = 0;

  // Expert e has the rows from offsets[e] to offsets[e + 1]. A row takes `row_floats` of scratch memory.
  Schedule(const Context& context, std::span<const int64_t> offsets, int64_t row_floats);
};

// It depends on shapes alone. If it followed an expert's actual rows, a token's bits would depend on other tokens.
MainLoop choose_main_loop(const Context& context, const Weight& weight, double rows_per_expert);

class Gemm {
 public:
  Gemm(const Context& context, const Weight& weight, double rows_per_expert, int64_t max_rows);

  // Makes x * factor the input of a wave's row. `x` is a row of a Matrix. Threads may set different rows at once.
  void set_input(int64_t row, int64_t expert, float* x, float factor);

  void run(const Wave& wave, const Matrix& out) const;

 private:
  const Context& context_;
  const Weight& weight_;
  MainLoop loop_;
  int64_t max_rows_;
  Matrix inputs_;  // [parts * max_rows, K]
  std::vector<PackedInput> packed_inputs_;
  std::vector<int32_t> step_groups_;
  Matrix scratch_;  // a row for each thread
};

// Row i of `out` is W[e] @ x[order[i] / top_k] + bias[e] for offsets[e] <= i < offsets[e + 1], and otherwise zeros.
// Without offsets there is one expert, which has every row. Without an order, row i takes x[i].
void grouped_gemm(const Context& context, const Tensor& x, const Weight& weight, const Tensor& offsets,
                  const Tensor& order, int64_t top_k, const Tensor& out);

}  // namespace moe::cpu
