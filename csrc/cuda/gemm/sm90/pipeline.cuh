// What the roles of the Hopper kernel agree on: the shape of a tile, and the two queues in shared memory.
//
// A tile is a strip of 256 weight rows by up to 128 tokens of one expert. A strip is 64 quads of rows, and a quad is
// two pairs of neighbouring rows: a gate pair and its up pair, or else four rows in a row. Shared memory holds row h of
// pair b of quad 8w + g as its row 128b + 16w + 8h + g. In that order the tensor cores leave all four sums of a quad
// with one thread, which therefore activates and stores them with no exchange.
#pragma once
#include "cuda/common/numbers.cuh"
#include "cuda/common/rows.cuh"
#include "global.cuh"
#include "ptx.cuh"

namespace moe {

using sm90::kBlockN;
using sm90::kMaxBlockM;
constexpr int kQuads = kBlockN / 4;
constexpr int kPanelBytes = 128;  // of each token
constexpr int kMaxStages = 12, kEntries = 4;
constexpr int kGatherThreads = 64, kMultiplyingWarps = 8;

struct Job {
  CUtensorMap values, scales, zeros, inputs;
  Gemm gemm;
  TileTable table;
  sm90::Config config;
  int strips, steps;

  int cue;  // the step at which the next ticket is drawn
  int stages, stage_bytes;
  int groups_per_step;
  unsigned input_vectors;           // of 16 bytes, in a row
  int box_tokens;                   // of `inputs`, which only rows in the order of their places have
  int scales_offset, zeros_offset;  // in a stage, which starts with the weights and the tokens' panels
  bool has_terms;
};

__device__ inline int rank_of(const Job& job) { return blockIdx.x & job.config.cluster_size - 1; }

// The first row of a quad's pair.
__device__ inline int row_of(const Gemm& gemm, int strip, int quad, int pair) {
  quad += strip * kQuads;
  return has_halves(gemm) ? 2 * quad + pair * (gemm.w.n / 2) : 4 * quad + 2 * pair;
}

struct Tile {
  int expert, strip, first_row;
  int count;     // of tokens; 0 when there is no more work
  int siblings;  // the expert's tiles in a strip
};

// The row of the input that holds a tile's token. Past the tile's end it is the last token's.
__device__ inline int source_of(const Job& job, Tile tile, int token) {
  const int place = tile.first_row + min(token, tile.count - 1);
  return gathers(job.gemm) ? __ldcg(job.table.row_to_token + place) : place;
}

// What the epilogue makes of a sum: (sum * row scale * token.x + bias) * token.y.
struct Terms {
  float4 scales[kQuads], biases[kQuads];
  float2 tokens[kMaxBlockM];
  int slots[kMaxBlockM];
  unsigned maxima[kMaxBlockM / 2];
};

struct Entry {
  Tile tile;
  Barrier listed, has_terms, done;
  Terms terms;
};

// A stage's scales in block FP8.
struct BlockScales {
  float tokens[kMaxBlockM];
  float weights[2][kQuads / 8];  // by pair
};

struct alignas(1024) Header {
  Entry entries[kEntries];
  Barrier full[kMaxStages], empty[kMaxStages], other_empty[kMaxStages], cued;
  int ticket;  // from the cluster's first block
};

extern __shared__ Header header[];  // the stages follow it

// A role's position in the ring of stages.
struct Ring {
  const Job& job;
  int stage = 0, parity = 0;

  __device__ char* data() const { return reinterpret_cast<char*>(header + 1) + stage * job.stage_bytes; }
  __device__ BlockScales& block_scales() const { return *reinterpret_cast<BlockScales*>(data() + job.scales_offset); }
  __device__ Barrier& full() const { return header->full[stage]; }
  __device__ Barrier& empty() const { return header->empty[stage]; }
  __device__ void wait_until_empty() const { empty().wait(parity ^ 1); }
  __device__ void wait_until_full() const {
    full().wait(parity);
    fence_for_tensor_cores();
  }
  __device__ void advance() {
    if (++stage == job.stages) stage = 0, parity ^= 1;
  }
};

// A role's position in the queue of tiles.
struct Turn {
  unsigned count = 0;

  __device__ Entry& entry() const { return header->entries[count % kEntries]; }
  __device__ int parity() const { return count / kEntries % 2; }
};

// Every warp but the dealer calls `work` for each tile. The shuffle tells the compiler that a warp takes one path.
template <class Work>
__device__ __forceinline__ void for_each_tile(Work work) {
  for (Turn turn;; ++turn.count) {
    turn.entry().listed.wait(turn.parity());
    Tile tile = turn.entry().tile;
    tile.count = __shfl_sync(kAllLanes, tile.count, 0);
    if (tile.count == 0) return;
    work(tile, turn);
    turn.entry().done.arrive();
  }
}

}  // namespace moe
