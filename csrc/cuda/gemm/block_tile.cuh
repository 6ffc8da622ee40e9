// The tile of the Hopper and Ampere kernels, and the order in which blocks take tiles.
//
// A tile is 256 weight rows (N) by up to 128 tokens (M) of one expert. Its weight rows form 64 quads, and a quad is two
// pairs of neighbouring rows: a gate pair and its up pair, or else four consecutive rows. Both kernels arrange them so
// that the tensor cores leave all four accumulators of a quad with one thread, which therefore activates and stores
// them with no exchange.
//
// `Params` is a kernel's own struct, with its `gemm`, `table`, `config` and `num_n_tiles`.
#pragma once
#include "cuda/common/numbers.cuh"
#include "cuda/common/rows.cuh"

namespace moe {

constexpr int kQuads = kBlockN / 4;
constexpr int kMmaWarps = 8;
static_assert(kQuads == 8 * kMmaWarps, "with weights as the A operand, each four lanes have a quad");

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
template <class Params>
__device__ inline int input_row(const Params& params, Tile tile, int token) {
  const int row = tile.first_row + min(token, tile.count - 1);
  return gathers(params.gemm) ? __ldcg(params.table.row_to_token + row) : row;
}

// The column of the input at which a tile's sums start.
__device__ inline int first_input(const Gemm& gemm, Tile tile) { return gemm.split_k > 1 ? tile.expert * gemm.w.k : 0; }

// The epilogue turns an accumulator into (acc * scale * token_factors.x + bias) * token_factors.y.
struct EpilogueParams {
  float4 scales[kQuads];
  float4 biases[kQuads];
  float2 token_factors[kMaxBlockM];
  int pairs[kMaxBlockM];            // of the tokens, which say where pre-activations are saved
  unsigned maxima[kMaxBlockM / 2];  // of each token's results, while they are quantised
};

// An expert's rows are divided evenly among its tiles, in multiples of `grain`. If there is only one grain, each block
// of the cluster takes it, and stores the same bits.
template <class Params>
__device__ inline Tile tile_at(const Params& params, int work_index, int grain, int rank_in_cluster) {
  const int num_n_tiles = params.num_n_tiles;
  const int cluster_size = params.config.cluster_size;
  if (work_index / num_n_tiles >= params.table.max_tiles) return {};
  ExpertRows rows = rows_of_tile(params.table, work_index / num_n_tiles);
  if (params.gemm.split_k > 1) {
    const int tiles_per_split = params.table.max_tiles / params.gemm.split_k;
    rows.expert = work_index / num_n_tiles / tiles_per_split;
    rows.first_tile = rows.expert * tiles_per_split;
  }
  const int within_expert = work_index - rows.first_tile * num_n_tiles;
  if (rows.count <= grain || (rows.count <= params.config.block_m && cluster_size == 1))
    return {rows.expert, within_expert, rows.first_row, rows.count, cluster_size};

  // Grouped rasterisation: a group of M tiles visits every N tile before the next starts, so both operands hit in L2.
  const int num_table_tiles = ceil_div(rows.count, params.table.block_m);
  const int num_grains = ceil_div(rows.count, grain);
  const int num_groups = ceil_div(num_table_tiles, params.config.max_group_m);
  const int full_group_m = ceil_div(num_table_tiles, num_groups);
  const int first_of_group = within_expert / (full_group_m * num_n_tiles) * full_group_m;
  const int group_m = min(full_group_m, num_table_tiles - first_of_group);
  const int within_group = within_expert - first_of_group * num_n_tiles;

  const int num_m_tiles = num_table_tiles * cluster_size;
  const int m_tile = (first_of_group + within_group % group_m) * cluster_size + rank_in_cluster;
  const int grains_each = num_grains / num_m_tiles;
  const int num_longer = num_grains % num_m_tiles;
  const int start = (m_tile * grains_each + min(m_tile, num_longer)) * grain;
  const int count = min((grains_each + (m_tile < num_longer)) * grain, rows.count - start);
  return {rows.expert, within_group / group_m, rows.first_row + start, count, num_m_tiles};
}

}  // namespace moe
