// What the warps of the Hopper GEMM agree on: the two queues in shared memory, one of tiles and one of pipeline
// stages. A stage holds row h of pair b of quad 8w + g (see block_tile.cuh) as its weight row 128b + 16w + 8h + g.
#pragma once
#include "cuda/gemm/block_tile.cuh"
#include "global.cuh"
#include "ptx.cuh"

namespace moe {

constexpr int kPanelBytes = 128;  // of each token: one swizzle
constexpr int kMaxStages = 12;
constexpr int kQueueEntries = 4;
constexpr int kGatherThreads = 64;

static_assert(kMaxBlockM == 16 * kMmaWarps, "with unswapped operands, each warp has 16 tokens");

struct Params {
  CUtensorMap values;
  CUtensorMap scales;
  CUtensorMap zeros;
  CUtensorMap inputs;  // unless they are gathered
  Gemm gemm;
  TileTable table;
  sm90::Config config;
  int num_n_tiles;
  int num_k_tiles;
  int request_k_tile;  // at which the scheduler draws the next work index
  int num_stages;
  int stage_bytes;
  int groups_per_k_tile;
  unsigned input_vectors;  // of 16 bytes, in a row
  int box_tokens;          // of `inputs`
  int scales_offset;       // in a stage, which starts with the weights and the tokens' panels
  int zeros_offset;
  bool has_scale_or_bias;  // for the epilogue to apply
};

__device__ inline int cluster_rank(const Params& params) { return blockIdx.x & params.config.cluster_size - 1; }

struct QueueEntry {
  Tile tile;
  Barrier published;
  Barrier has_epilogue_params;
  Barrier done;
  EpilogueParams epilogue;
};

// A stage's scales in block FP8.
struct BlockScales {
  float tokens[kMaxBlockM];
  float weights[2][kQuads / 8];  // by pair
};

// The stages follow it, and a swizzled one must start at a multiple of 1024 bytes.
struct alignas(1024) SharedHeader {
  QueueEntry entries[kQueueEntries];
  Barrier full[kMaxStages];
  Barrier empty[kMaxStages];
  Barrier peer_empty[kMaxStages];  // the stage is free in the cluster's other block too
  Barrier requested;               // it is time to draw the next work index
  int work_index;                  // from the cluster's first block
};

extern __shared__ SharedHeader header[];

// A warp's position in the ring of stages.
struct PipelineState {
  const Params& params;
  int stage = 0;
  int parity = 0;

  __device__ char* data() const { return reinterpret_cast<char*>(header + 1) + stage * params.stage_bytes; }
  __device__ BlockScales& block_scales() const {
    return *reinterpret_cast<BlockScales*>(data() + params.scales_offset);
  }
  __device__ Barrier& full() const { return header->full[stage]; }
  __device__ Barrier& empty() const { return header->empty[stage]; }
  __device__ void wait_until_empty() const { empty().wait(parity ^ 1); }
  __device__ void wait_until_full() const {
    full().wait(parity);
    fence_proxy_async();
  }
  __device__ void advance() {
    if (++stage == params.num_stages) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// A warp's position in the queue of tiles.
struct QueueState {
  unsigned count = 0;

  __device__ QueueEntry& entry() const { return header->entries[count % kQueueEntries]; }
  __device__ int parity() const { return count / kQueueEntries % 2; }
};

// Every warp but the scheduler's calls `work` for each tile.
template <class Work>
__device__ __forceinline__ void for_each_tile(Work work) {
  for (QueueState queue;; ++queue.count) {
    queue.entry().published.wait(queue.parity());
    Tile tile = queue.entry().tile;
    tile.count = __shfl_sync(kAllLanes, tile.count, 0);  // tells the compiler that a warp takes one path
    if (tile.count == 0) return;
    work(tile, queue);
    queue.entry().done.arrive();
  }
}

}  // namespace moe
