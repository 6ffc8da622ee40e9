// The planner: from shapes, types and a device's limits to the kernels, tiles and workspace of a call. It never sees
// tensor data, and it needs no GPU.
#pragma once
#include <cstddef>
#include <optional>
#include <string>

#include "core/activations.h"
#include "core/formats.h"
#include "core/gemm.h"
#include "core/tiles.h"
#include "plan/heuristics.h"

namespace moe::plan {

struct Device {
  int capability;    // of the GPU, such as 86
  int architecture;  // of the code that it runs, such as 80, which may be older than the GPU
  int num_sms;
  int shared_bytes;  // the most that a block can have
  bool has_hopper_kernels;
};

struct Target {
  Device device;
  Heuristics tuned;
};

// Problems

struct Rows {
  RowLayout layout;
  int tokens;         // rows of the input
  int top_k;          // rows of the output for each of them
  double per_expert;  // expected; under expert parallelism the pairs spread over all ranks' experts
  int capacity;       // of an expert, in the masked layout
  bool is_sorted;     // whether the caller has grouped the rows by expert

  int count() const { return tokens * top_k; }
};

struct GemmProblem {
  Rows rows;
  WeightSpec w;
  DType dtype;
  Activation activation;
  RouterWeight router_weight = RouterWeight::kNone;
  Dependency dependency = Dependency::kEverything;
  bool combines = false;
  bool batch_invariant = false;

  int output_width() const { return activation.is_gated ? w.n / 2 : w.n; }
};

// How the kernels are to read a call's routing, or its counts.
struct RoutingTypes {
  bool indices_are_int64;
  DType weights_dtype;
  int map_size;  // -1 without an expert map
};

struct ExpertsProblem {
  Rows rows;
  RoutingTypes routing;
  WeightSpec w1;
  WeightSpec w2;
  DType dtype;
  Activation activation;
  bool weight_on_input;
  bool batch_invariant;
  bool saves;  // pre-activations, for a backward pass
};

struct RouterProblem {
  int experts;
  int k;
  bool has_gate;  // for the shared expert
  RoutingRule rule;
  DType dtype;
  DType logits_dtype;
  DType bias_dtype;
  DType selection_bias_dtype;

  int num_columns() const { return experts + has_gate; }
};

struct SharedExpert {
  WeightSpec w1;
  WeightSpec w2;
  Activation activation;
};

struct MoeProblem {
  std::optional<RouterProblem> router;  // unless the caller has routed
  ExpertsProblem experts;
  std::optional<SharedExpert> shared;
};

// Choices

enum class Family { kTriton, kStreaming, kAmpere, kHopper };  // the back ends; kStreaming includes the GEMV kernel

struct Choice {
  Family family;
  std::string reason;
};

using Reason = std::optional<std::string>;

Reason declines(Family family, const GemmProblem& problem, const Target& target);
Reason declines(Family family, const ExpertsProblem& problem, const Target& target);
Reason declines(Family family, const MoeProblem& problem, const Target& target);
Reason lacks(Family family, const Device& device);  // whatever the call
Reason weight_problem(const WeightSpec& w);

Choice choose(const GemmProblem& problem, const Target& target);
Choice choose(const ExpertsProblem& problem, const Target& target);

// Plans. A buffer is an offset into the call's one allocation.

using Buffer = size_t;

struct Workspace {
  size_t bytes = 0;

  Buffer reserve(size_t size) {
    constexpr size_t kAlignment = 256;
    const Buffer buffer = bytes;
    bytes += (size + kAlignment - 1) / kAlignment * kAlignment;
    return buffer;
  }
};

enum class TableSource { kNone, kSort, kOffsets, kCounts };

// The buffers of cuda/api.h's TileTable.
struct TablePlan {
  TableSource source;
  int block_m;
  int max_tiles;
  Buffer tiles;
  Buffer work_counters;
  Buffer finished_tiles;
  Buffer pair_to_row;
  Buffer row_to_pair;
  Buffer row_to_token;
  Buffer row_weights;
  Buffer block_counts;
};

// What becomes of a GEMM's input before the GEMM reads it.
struct InputPlan {
  Scaling scaling;
  bool permutes;    // each token is copied to the rows of its pairs
  bool has_kernel;  // false if there is nothing to do, or the previous GEMM's epilogue does it
  int usual_count;  // of a masked expert's rows, or else all the rows
  Buffer rows;
  Buffer scales;
  int scale_row_stride;
  int scale_group_stride;
};

enum class Kernel { kGemv, kStreaming, kAmpere, kHopper };

struct GemmPlan {
  GemmProblem problem;
  Kernel kernel;
  InputPlan input;
  Evictions evictions;
  int split_k = 1;  // among the blocks of the Ampere and Hopper kernels
  Buffer partial_sums;
  gemv::Config gemv;  // only the kernel's own is set
  streaming::Config streaming;
  sm80::Config ampere;
  sm90::Config hopper;
};

// `grouped_mm` and `linear`.
struct SingleGemmPlan {
  TablePlan table;
  GemmPlan gemm;
};

struct ExpertsPlan {
  RoutingTypes routing;
  TablePlan table;
  GemmPlan up;
  GemmPlan down;
  Buffer hidden;   // from `up` to `down`
  Buffer results;  // from `down` to the combine
  bool has_combine;
  bool combine_is_weighted;
};

struct SharedPlan {
  SingleGemmPlan up;
  SingleGemmPlan down;
  Buffer hidden;
  Buffer result;
};

struct RouterPlan {
  RouterProblem problem;
  router::Config config;
  Buffer partial_logits;
  Buffer gates;
};

struct MoePlan {
  std::optional<RouterPlan> router;
  ExpertsPlan experts;
  std::optional<SharedPlan> shared;
};

MoePlan plan_moe(Family family, const MoeProblem& problem, const Target& target, Workspace& workspace);
SingleGemmPlan plan_gemm(Family family, const GemmProblem& problem, const Target& target, Workspace& workspace);
ExpertsPlan plan_experts(Family family, const ExpertsProblem& problem, const Target& target, Workspace& workspace);

}  // namespace moe::plan
