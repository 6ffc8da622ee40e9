// The tile sizes and limits that the planner and the CUDA kernels must agree on, and the settings that the planner
// gives each family of kernels.
#pragma once
#include "core/types.h"

namespace moe {

constexpr int kMaxExperts = 4096;    // the sort keeps two counters for each in shared memory
constexpr int kMaxSortBlocks = 32;   // each of which leaves a count for every expert
constexpr int kNumWorkCounters = 2;  // one for each GEMM that shares a tile table
constexpr int kWarpN = 16;  // weight rows of one mma.sync, which a warp of the GEMV and streaming kernels takes

// An expert's rows. The tile table lists this once for each of the expert's M tiles.
struct alignas(16) ExpertRows {
  int expert;
  int first_tile;
  int first_row;
  int count;
};

namespace router {

constexpr int kSplitK = 1024;  // the part of K that a block takes
constexpr int kSmallBlockM = 16;
constexpr int kSmallBlockN = 8;
constexpr int kLargeBlock = 32;    // on both sides
constexpr int kMaxColumns = 1024;  // experts and the shared gate: the top-k has a thread for each
constexpr int kMaxTopK = 32;
constexpr int kMaxGroups = 32;

struct Config {
  bool has_large_tiles;
};

}  // namespace router

namespace gemv {

constexpr int kTileBytes = 256;  // of each weight row, which a warp has in flight

// The warps that an SM has registers for, in the form of the kernel that loops over K.
constexpr int max_warps(int bits) { return bits == 4 ? 20 : bits == 8 ? 24 : 32; }

struct Config {
  int k_per_split;  // the part of K that one warp takes
};

}  // namespace gemv

namespace streaming {

constexpr int kTileBytes = 128;  // of each weight row, in one K tile
constexpr int kMmaTokens = 8;
constexpr int kMaxBlockM = 32;
constexpr int kMaxWarps = 8;
constexpr int kNumStages = 2;
constexpr int kMaxStageBytes = 2432;          // of a warp, with the scales and zero points of any format
constexpr int kSplitKBytes = 2 * 32 * 4 * 4;  // of a warp: two buffers of four accumulators for each lane
constexpr int kMaxUnsortedPairs = 32;         // a warp groups these by itself, with a lane for each

struct Config {
  int warps_n;           // warps of a block that take different N tiles
  int split_k;           // warps that share an N tile
  int blocks_n;          // blocks that divide an M tile's N tiles
  int unsorted_blocks;   // the whole grid, if the kernel groups the pairs itself; each M tile gets up to `blocks_n`
  int staged_k_tiles;    // room for the input of one split, in K tiles of one token
  int max_shared_bytes;  // of the device
};

}  // namespace streaming

// The tile of the Ampere and Hopper kernels.
constexpr int kBlockN = 256;
constexpr int kMinBlockM = 16;
constexpr int kMaxBlockM = 128;
constexpr int kMaxSplitK = 8;
constexpr int kSplitGrain = 128;  // of a split's inputs: whole K tiles in both kernels

namespace sm80 {

constexpr int kSharedBytes = 99 << 10;

constexpr bool may_split_k(int bits) { return bits < 16; }

struct Config {
  int block_m;
  int max_group_m;  // M tiles that visit every N tile before the next ones start

  // For the code that it shares with the Hopper kernel.
  static constexpr int cluster_size = 1;
};

}  // namespace sm80

namespace sm90 {

constexpr int kActivationGradBlockN = 256;  // of the dgrad that differentiates the activation

enum class MainLoop {
  kPlain,      // weights and input in 16 bits or INT8, with no scale that changes along K
  kPromoted,   // FP8 on both sides with no such scale, whose partial sums are added in float32
  kBlockwise,  // FP8 on both sides, whose partial sums are scaled in float32
  kDequant,    // weight-only
};

constexpr bool may_split_k(MainLoop loop, bool is_fp8) { return loop == MainLoop::kDequant && !is_fp8; }

struct Config {
  MainLoop main_loop;
  int num_blocks;
  int block_m;          // of one block
  int cluster_size;     // blocks that share each load of weights, and divide an M tile of the table
  int max_group_m;      // M tiles that visit every N tile before the next ones start
  int awaited_n_tiles;  // of the previous GEMM, under Dependency::kInputByExpert
  bool counts_tiles;    // as they are stored, for a next GEMM that has that dependency
};

}  // namespace sm90

}  // namespace moe
