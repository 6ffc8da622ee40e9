// The launchers of the CUDA kernels. They know pointers, sizes and a stream, and decide nothing: the planner has chosen
// the tiles, and has checked every size and alignment that a kernel relies on. core/gemm.h explains the words.
#pragma once
#include <cuda_runtime_api.h>

#include "core/activations.h"
#include "core/formats.h"
#include "core/gemm.h"
#include "core/tiles.h"

namespace moe {

struct Stream {
  cudaStream_t handle;
  bool uses_pdl;  // programmatic dependent launch: a kernel may start before the one ahead of it has ended
};

struct Floats {
  const void* data;
  DType dtype;
};

struct Weights {
  Kind kind;
  int num_experts;
  int n;
  int k;
  int64_t expert_stride;  // in bytes
  uint32_t row_stride;    // in bytes
  int num_groups;
  int group_shift;    // input k is in group k >> group_shift
  DType scale_dtype;  // of the integer formats' group scales
  const char* values;
  const char* group_scales;  // [experts, groups, N]; in block FP8 [experts, row blocks, groups]
  const char* zeros;         // [experts, groups, N]
  const float* row_scales;   // [experts, N]
  Floats bias;               // [experts, N]
};

// Every gate function is computed as g * (1 + tanh(g * (c0 + c1 g^2 + c2 g^4))) / 2.
struct FittedActivation : Activation {
  float c0;
  float c1;
  float c2;
  bool is_plain_silu;  // in halves and with no clamp, for which there is a shorter way
};

// The scales of activations that are held in 8 bits.
struct Scales {
  Scaling scaling;
  int row_stride;
  int group_stride;
  float* data;
};

// A shared expert's result, which joins the sum over a token's pairs.
struct Addend {
  const char* rows;     // [tokens, N], or null
  const float* scales;  // [tokens], or null
};

struct GemmEpilogue {
  FittedActivation activation;
  RouterWeight router_weight;
  char* saved;           // pre-activations by pair, for training (Ampere and Hopper)
  Scales output_scales;  // if the output is quantised for the next GEMM (Hopper)
  bool combines;         // the output is the sum over each token's pairs (GEMV)
  Addend addend;         // of that sum
};

struct Gemm {
  RowLayout layout;
  Weights w;
  GemmEpilogue epilogue;
  Dependency dependency;
  Evictions evictions;
  DType dtype;  // of the output, and of the input unless that has scales
  int num_input_rows;
  const char* input;
  Scales input_scales;
  char* output;

  // Blocks of the Ampere and Hopper kernels may split a dense GEMM's K. Each split then passes for an expert, which
  // takes its own columns of all the input's rows. The output is float32, [splits, rows, N], for `sum_splits`.
  int split_k = 1;
};

// The routing, as the caller gave it.
struct TopK {
  int tokens;
  int top_k;
  int experts;
  int map_size;  // -1 without a map; an empty one skips every pair
  bool ids_are_int64;
  const int* ids;
  const int* expert_map;
  Floats weights;
};

// Rows that come as [experts, capacity]. Without `counts`, all are in use.
struct MaskedRows {
  int experts;
  int capacity;
  bool counts_are_int64;
  const void* counts;
};

// Rows that come sorted by expert, as `sort_tokens` describes them. Neither array is trusted.
struct SortedRows {
  int experts;
  int num_rows;
  int top_k;
  const int* offsets;  // [experts + 1]
  const int* order;    // the pair of each row, or null
};

// What a GEMM's tile scheduler reads. A dense GEMM has only `block_m`, `max_tiles` and `dense_rows`.
struct TileTable {
  int block_m;  // a power of two
  int max_tiles;
  int dense_rows;
  ExpertRows* tiles;    // [max_tiles]; a count of 0 follows the last
  int* work_counters;   // [kNumWorkCounters], which start at 0; a GEMM uses the first
  int* finished_tiles;  // by expert, for Dependency::kInputByExpert
  int* pair_to_row;     // -1 for a skipped pair
  int* row_to_pair;
  int* row_to_token;
  float* row_weights;  // the router's
};

// A GEMM's input, in 8 bits if it has scales. With `pair_to_row`, a token goes to the rows of all its pairs.
struct Prepared {
  MaskedRows source;  // tokens are one full group
  int usual_count;    // of a group's rows, which sizes the grid
  int top_k;
  const int* pair_to_row;
  char* rows;
  Scales scales;
};

struct Router {
  DType dtype;
  int tokens;
  int experts;
  int k;
  const char* x;
  const char* weight;     // [experts, K]
  const char* gate;       // [K], of a shared expert, or null
  float* partial_logits;  // [splits, tokens, columns]

  MOE_HOST_DEVICE int num_columns() const { return experts + (gate != nullptr); }
};

struct Selection {
  RoutingRule rule;
  Floats router_bias;
  Floats selection_bias;
  DType logits_dtype;
  void* logits;
  float* weights;
  int* ids;
  float* gates;  // the shared expert's weight for each token
};

// out[token] = the sum of the token's rows of y.
struct Combine {
  Floats y;
  int columns;
  const int* pair_to_row;  // null if nothing was sorted
  bool is_weighted;        // whether the router's weights are still to be applied
  bool discards;           // drops y from L2 once it is read; its rows must then be whole lines of 128 bytes
  Addend addend;
  char* out;
};

// out[e] = the sum over an expert's rows i of outer(a[order[i] / top_k], b[i]), or its transpose.
struct Wgrad {
  DType dtype;
  SortedRows rows;  // without an order, a has a row for each of b's
  int a_columns;
  int b_columns;
  bool transposes;
  const char* a;
  const char* b;
  int* work_counter;  // starts at 0
  char* out;
};

// What turns the gradient of h = activation(saved) into that of `saved`. Both results are times the router's weight.
struct ActivationGrad {
  FittedActivation activation;
  const char* saved;     // [pairs, N or 2N]
  const float* weights;  // [pairs], or null
  char* h;               // [rows, N], or null
  float* dots;           // [N tiles, pairs]: each N tile's part of dot(h, its gradient); skipped pairs are not written
};

// out[i] = grad[i] @ weights[expert of row i]. With an order, row i reads grad[order[i] / top_k], and the result goes
// through `activation_grad`.
struct Dgrad {
  DType dtype;
  SortedRows rows;
  int n;  // the weights' inputs, which are the result's columns
  int k;
  const char* grad;
  const char* weights;  // [experts, K, N]
  ActivationGrad activation_grad;
  int* work_counter;  // starts at 0
  char* out;
};

int compiled_architecture();  // of the code that the current device runs, such as 80; throws if there is none

void router_gemm(const Router& router, const router::Config& config, Stream stream);
void select_top_k(const Router& router, const Selection& selection, Stream stream);  // right after `router_gemm`

// `block_counts` is scratch for [kMaxSortBlocks, experts].
void sort_pairs(const TopK& topk, const TileTable& table, int* block_counts, Stream stream);
void list_masked_tiles(const MaskedRows& rows, const TileTable& table, Stream stream);
// This also writes zeros to the rows of `out` that belong to no expert.
void list_sorted_tiles(const SortedRows& rows, const TileTable& table, int columns, char* out, Stream stream);
void clear_padding(const MaskedRows& rows, int columns, char* out, Stream stream);  // as a call's last kernel
void prepare(Floats input, int columns, Kind kind, Prepared output, bool follows_sort, Stream stream);
void combine(const Combine& combine, const TopK& topk, Stream stream);

void gemv_gemm(const Gemm& gemm, const TopK& topk, const gemv::Config& config, Stream stream);
void streaming_gemm(const Gemm& gemm, const TopK& topk, const TileTable& table, const streaming::Config& config,
                    Stream stream);
void ampere_gemm(const Gemm& gemm, const TileTable& table, const sm80::Config& config, Stream stream);
void sum_splits(const Gemm& whole, const float* partial_sums, int split_k, Stream stream);
void hopper_gemm(const Gemm& gemm, const TileTable& table, const sm90::Config& config, Stream stream);
void hopper_dgrad(const Dgrad& dgrad, int num_sms, Stream stream);
void hopper_wgrad(const Wgrad& wgrad, int num_sms, Stream stream);

}  // namespace moe
