// What Python can launch. Everything is pointers, sizes and a stream. `moe_ops/backends/cuda/records.py` mirrors these
// structs field by field, and its launchers have checked every size and alignment that a kernel relies on.
//
// A slot is one token's pick of an expert, numbered token * top_k + j. A place is a slot's row once sorted by expert.
#pragma once
#include <cuda_runtime_api.h>

#include <cstdint>

namespace moe {

enum class DType { kBf16, kFp16, kFp32 };
enum class Kind { kDense, kInt4, kInt8, kFp8, kMxfp4, kNvfp4 };
enum class Function { kNone, kRelu2, kSilu, kGate };

struct Stream {
  cudaStream_t handle;
  bool uses_pdl;  // whether a kernel may start before the one ahead of it has ended
};

struct Floats {
  const void* data;
  DType dtype;
};

constexpr int kFp8Block = 128;  // of block FP8

struct Weights {
  Kind kind;
  int num_experts, n, k;
  int64_t expert_stride;
  uint32_t row_stride;
  int num_groups, group_shift;  // input k is in group k >> group_shift
  DType scale_dtype;            // of the integer formats' group scales
  const char* values;
  const char* group_scales;  // [experts, groups, rows]; in block FP8 [experts, row blocks, groups]
  const char* zeros;         // [experts, groups, rows]
  const float* row_scales;   // [experts, rows]
  Floats bias;               // [experts, rows]
};

// kGate is g * (1 + tanh(g * (c0 + c1 g^2 + c2 g^4))) / 2 * (u + shift), with g <= limit and |u| <= limit.
// The coefficients make it SiLU, either GELU or gpt-oss's SwiGLU. kSilu is a shorter way to the first of these.
struct Activation {
  Function function;
  bool interleaved;
  float c0, c1, c2, limit, shift;
};

// The first projection has an activation and gathers its input by token. The second has none.
struct Gemm {
  Weights w;
  Activation activation;
  DType dtype;
  bool weighted;  // router weights multiply the first projection's input, or the second one's output
  const char* input;
  char* output;
};

struct TopK {
  int tokens, top_k, experts, mapped_experts;
  bool wide_ids;  // int64
  const int* ids;
  const int* expert_map;
  Floats weights;
};

// Rows that come grouped by expert, in place of slots. Without `counts`, every batch is full.
struct MaskedRows {
  int experts, capacity;
  bool wide_counts;  // int64
  const void* counts;
};

// An expert's places. A tile is up to `capacity` of them, and the run is listed once for each of its tiles.
struct alignas(16) ExpertRows {
  int expert, first_tile, first_row, count;
};

// A capacity of 256 has two Hopper blocks divide each tile, and load its weights once for both.
// Up to 32 slots can do without a sort. The pointers are then null, and a place is its slot.
struct TileTable {
  int block_m, max_tiles;  // the capacity is a power of two
  ExpertRows* tiles;       // [max_tiles]; a count of 0 follows the last
  int* work_counters;      // a counter for each projection
  int* finished_tiles;     // by expert: a counter of the first projection's stored tiles
  int* pair_to_row;        // by slot; -1 if skipped
  int* row_to_pair;        // by place
  int* row_to_token;       // by place
  float* row_weights;      // by place
};

enum class Scaling { kNone, kStatic, kToken, kGroup };

// The scales of activations that are held in 8 bits.
struct Scales {
  Scaling scaling;
  int row_stride, group_stride;
  float* data;
};

// A projection's input, in 8 bits if it has scales. With `places`, a token's row goes to those of all its slots.
struct Prepared {
  MaskedRows batches;  // tokens are one full batch
  int usual_count, top_k;
  const int* places;
  char* rows;
  Scales scales;
};

struct GroupedPlan {
  int strips, splits;  // of a block's warps
  int shares;          // the blocks that divide a tile's strips
  int blocks;          // in all, without a sort: each tile then has its part of them, up to `shares`
  int staged_steps;    // room for the tokens of a split, counted in steps of one token
  int most_shared_bytes;
};

struct HopperLaunch {
  int blocks;
  int places;          // rows of the input if it has one for each place, or 0 if it has one for each token
  int awaited_strips;  // of the first projection, if that is the previous kernel
  bool keeps_rows;     // in L2: those that the first projection gathers, or that the second leaves for the combine
  Scales input_scales, output_scales;
  char* saved;  // pre-activations by slot, for training
};

// out[e] = the sum over an expert's places i of outer(a[order[i] / top_k], b[i]), or its transpose.
struct Wgrad {
  DType dtype;
  int experts, places, a_columns, b_columns, top_k;
  bool transposes;
  const char *a, *b;
  const int* offsets;  // [experts + 1]
  const int* order;    // without it, a has a row for each place
  int* tickets;        // a counter, which starts at 0
  char* out;
};

int compiled_architecture();  // of the code that the current device runs, such as 80; throws if there is none

constexpr int kMostShares = 32;
void sort(TopK slots, TileTable table, int* shares, Stream stream);  // `shares` is scratch for [kMostShares, experts]
void list_batches(MaskedRows batches, TileTable table, Stream stream);
void clear_padding(MaskedRows batches, int columns, char* out, Stream stream);  // as a call's last kernel
void prepare(Floats input, int columns, Kind kind, Prepared output, bool follows_sort, Stream stream);
// `discards` drops `y` from L2 once it is read. Its rows must then be whole lines of 128 bytes.
void combine(Floats y, int columns, TopK slots, const int* places, bool weighted, bool discards, char* out,
             Stream stream);

void stream_direct(Gemm projection, TopK slots, int span, Stream stream);  // a warp takes `span` inputs
void stream_grouped(Gemm projection, TopK slots, TileTable table, GroupedPlan plan, Stream stream);
void hopper_project(Gemm projection, TileTable table, HopperLaunch plan, Stream stream);
void sum_outer_products(Wgrad products, int blocks, Stream stream);

}  // namespace moe
