// What the warps of the Hopper GEMM agree on: the shape of a tile, and the two queues in shared memory, one of tiles
// and one of pipeline stages.
//
// A tile is 256 weight rows (N) by up to 128 tokens (M) of one expert. Its weight rows form 64 quads, and a quad is two
// pairs of neighbouring rows: a gate pair and its up pair, or else four consecutive rows. Shared memory holds row h of
// pair b of quad 8w + g as its row 128b + 16w + 8h + g. In that order the tensor cores leave all four accumulators of a
// quad with one thread, which therefore activates and stores them with no exchange.
#pragma once
#include "cuda/common/numbers.cuh"
#include "cuda/common/rows.cuh"
#include "global.cuh"
#include "ptx.cuh"

namespace moe {

using sm90::kBlockN;
using sm90::kMaxBlockM;
constexpr int kQuads = kBlockN / 4;
constexpr int kPanelBytes = 128;  // of each token: one swizzle
constexpr int kMaxStages = 12;
constexpr int kQueueEntries = 4;
constexpr int kGatherThreads = 64;
constexpr int kMmaWarps = 8;
static_assert(kQuads == 8 * kMmaWarps, "with swapped operands, each four lanes have a quad");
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

// The first weight row of a quad's pair.
__device__ inline int weight_row(const Gemm& gemm, int n_tile, int quad, int pair) {
  quad += n_tile * kQuads;
  return has_halves(gemm) ? 2 * quad + pair * (gemm.w.n / 2) : 4 * quad + 2 * pair;
}

struct Tile {
  int expert;
  int n_tile;
  int first_row;
  int count;        // of tokens; 0 when there is no more work
  int num_m_tiles;  // of the expert, counting those of each block of a cluster
};

// The row of the input that holds a tile's token. Past the tile's end it is the last token's.
__device__ inline int input_row(const Params& params, Tile tile, int token) {
  const int row = tile.first_row + min(token, tile.count - 1);
  return gathers(params.gemm) ? __ldcg(params.table.row_to_token + row) : row;
}

// The epilogue turns an accumulator into (acc * scale * token_factors.x + bias) * token_factors.y.
struct EpilogueParams {
  float4 scales[kQuads];
  float4 biases[kQuads];
  float2 token_factors[kMaxBlockM];
  int pairs[kMaxBlockM];            // of the tokens, which say where pre-activations are saved
  unsigned maxima[kMaxBlockM / 2];  // of each token's results, while they are quantised
};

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
