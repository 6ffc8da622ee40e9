// The fields of the grouped GEMM, from which every CUDA operator is built:
//
//   output[i] = epilogue(weights[expert of row i] @ input[source of row i])
//
// They are independent. The row layout says where a row's input lies, the weight's format how it is dequantised, the
// epilogue what becomes of the accumulators, and the dependency what the launch must wait for.
//
// A pair is one token's pick of an expert, numbered token * top_k + j. A row is a pair once the pairs are sorted by
// expert. Kernels that need no sort take a pair's number as its row.
#pragma once
#include "core/types.h"

namespace moe {

enum class RowLayout {
  kGathered,    // the input has a row for each token, which the rows of all its pairs read
  kContiguous,  // the input has the output's rows, one expert after another
  kMasked,      // likewise, but each expert has a fixed capacity, of which a count is in use
  kDense,       // likewise, and there is one expert, so no tile table
};

// What the router's weight of a pair multiplies. On the input, it leaves the bias out.
enum class RouterWeight { kNone, kOnInput, kOnOutput };

constexpr int kLineBytes = 128;  // of L2

// A line's priority in L2, from sm_80. The values are what `createpolicy.fractional` gives for the whole of an access.
// That instruction's result would take two registers of every thread, where a kernel's parameter takes none.
enum class Eviction : uint64_t {
  kUnchanged = 0x10f0000000000000,  // as with no hint, where `evict_normal` is several percent slower
  kFirst = 0x12f0000000000000,
  kLast = 0x14f0000000000000,
};

struct Evictions {
  Eviction weights = Eviction::kUnchanged;
  Eviction input = Eviction::kUnchanged;
  Eviction output = Eviction::kUnchanged;
};

// The arguments of `route`.
struct RoutingRule {
  int top_k;
  bool is_softmax;  // or else sigmoid
  bool renormalize;
  int num_groups;
  int top_groups;
  float scale;
};

// What a GEMM needs of the kernel before it, which may still run (see cuda/common/launch.cuh).
enum class Dependency {
  kEverything,     // the routing too, or the weights
  kInput,          // its input alone, so weights load meanwhile
  kInputByExpert,  // an expert's input, as soon as the previous GEMM has counted all of that expert's tiles as stored
  kNothing,
};

}  // namespace moe
