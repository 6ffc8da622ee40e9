// Work splits for the GEMV and streaming kernels, which are bound by the time that it takes to read the weights.
#include <algorithm>

#include "plan/kernels.h"

namespace moe::plan {
namespace {

using streaming::kMaxWarps;

constexpr int kMaxWarpBytes = streaming::kNumStages * streaming::kMaxStageBytes + streaming::kSplitKBytes;
constexpr int kReservedBytes = 1024;  // of shared memory, which the driver takes from each block

// A GEMM in the streaming kernel's tiles.
struct Tiling {
  int n_tiles;
  int k_tiles;
  int token_tile_bytes;  // of one token's input, for one K tile
  int spare_bytes;       // of shared memory, which the largest block leaves for its input

  Tiling(const WeightSpec& w, const Device& device)
      : n_tiles(w.n / kWarpN),
        k_tiles(ceil_div(w.k * w.bits(), 8 * streaming::kTileBytes)),
        token_tile_bytes(streaming::kTileBytes * 16 / w.bits()),
        spare_bytes(device.shared_bytes - kMaxWarps * kMaxWarpBytes) {}

  // The K tiles of one token that each split can stage in these bytes.
  int room(int bytes, int split_k) const { return bytes / (token_tile_bytes * split_k); }
};

struct BlockShape {
  int warps_n;
  int split_k;
  int rounds;  // N tiles that a warp takes in turn
};

BlockShape shape_for_waves(int k_tiles, int block_m, double n_tiles_per_sm, const Heuristics& tuned) {
  const int rounds = std::max(1, tuned.streaming_tiles_per_warp / k_tiles);
  // Staging many tokens is dear, so as many N tiles as possible share them.
  if (block_m > streaming::kMmaTokens) return {.warps_n = kMaxWarps, .split_k = 1, .rounds = rounds};
  if (k_tiles < 2 * tuned.streaming_tiles_per_warp) return {.warps_n = 4, .split_k = 1, .rounds = rounds};
  if (n_tiles_per_sm <= tuned.streaming_resident_tiles) return {.warps_n = 2, .split_k = 2, .rounds = 1};
  if (n_tiles_per_sm <= tuned.streaming_few_waves_tiles && k_tiles >= tuned.streaming_deep_split_tiles)
    return {.warps_n = 2, .split_k = 4, .rounds = std::max(1, tuned.streaming_deep_block_tiles / k_tiles)};
  return {.warps_n = 4, .split_k = 2, .rounds = 1};
}

// Two blocks for each SM, which the M tiles divide among themselves once the kernel has counted them.
streaming::Config one_wave(const Tiling& tiling, const TablePlan& table, int input_bytes, const Target& target) {
  int split_k = kMaxWarps;
  while (split_k > 1 && split_k * target.tuned.streaming_tiles_per_split > tiling.k_tiles) split_k /= 2;
  const int warps_n = kMaxWarps / split_k;
  return {
      .warps_n = warps_n,
      .split_k = split_k,
      .blocks_n = ceil_div(tiling.n_tiles, warps_n),
      .unsorted_blocks = std::max(2 * target.device.num_sms, table.max_tiles),
      .staged_k_tiles = std::max(table.block_m, tiling.room(input_bytes, split_k)),
      .max_shared_bytes = target.device.shared_bytes,
  };
}

// One expert may have too few N tiles to fill the GPU, which split-K makes up for.
streaming::Config dense(const Tiling& tiling, const TablePlan& table, int tokens, const Target& target) {
  const Device& device = target.device;
  const int tile_tokens = std::min(tokens, table.block_m);
  const double warps_per_sm = double(tiling.n_tiles) * table.max_tiles / device.num_sms;
  int split_k = kMaxWarps;
  while (split_k > 1 && (split_k > tiling.k_tiles || split_k * warps_per_sm > target.tuned.dense_warps_per_sm ||
                         tiling.room(tiling.spare_bytes, split_k) < tile_tokens))
    split_k /= 2;
  const int warps_n = kMaxWarps / split_k;
  const int blocks_n = ceil_div(tiling.n_tiles, warps_n);
  const bool shares_sms = int64_t(blocks_n) * table.max_tiles > device.num_sms;
  const int input_bytes = tiling.spare_bytes - (shares_sms ? device.shared_bytes / 2 + kReservedBytes : 0);
  const int whole_rows = tile_tokens * ceil_div(tiling.k_tiles, split_k);
  return {
      .warps_n = warps_n,
      .split_k = split_k,
      .blocks_n = blocks_n,
      .staged_k_tiles = std::clamp(tiling.room(input_bytes, split_k), tile_tokens, whole_rows),
      .max_shared_bytes = device.shared_bytes,
  };
}

}  // namespace

bool prefers_gemv(const ExpertsProblem& problem, const Target& target) {
  const Rows& rows = problem.rows;
  // The down GEMM has at least a warp for each of a token's pairs.
  if (rows.is_sorted || rows.top_k > gemv::max_warps(4)) return false;
  if (rows.tokens == 1) return true;
  const double weights = double(rows.count()) * (problem.w1.n + problem.w2.k) * problem.w1.k;
  const Heuristics& tuned = target.tuned;
  const bool is_converted = problem.w1.codes.kind == Kind::kFp8 && target.device.architecture >= kConvertsFp8From;
  const bool is_decoded = problem.w1.is_quantized() && !is_converted;
  const double most_per_sm = is_decoded ? tuned.gemv_max_weights_per_sm : tuned.gemv_max_plain_weights_per_sm;
  return weights <= most_per_sm * target.device.num_sms && rows.per_expert <= tuned.gemv_max_rows &&
         rows.count() <= streaming::kMaxUnsortedPairs;
}

// Best is to load a row all at once, unless large blocks then have to take turns.
gemv::Config configure_gemv(const GemmProblem& problem, const Target& target) {
  const WeightSpec& w = problem.w;
  const int pairs_in_block = problem.combines ? problem.rows.top_k : 1;
  const int tile_k = 8 * gemv::kTileBytes / w.bits();
  const int k_tiles = ceil_div(w.k, tile_k);
  const int block_tiles = k_tiles * pairs_in_block;
  if (block_tiles <= target.tuned.gemv_halved_tiles) return {.k_per_split = tile_k / 2};

  const int blocks = w.n / kWarpN * problem.rows.count() / pairs_in_block;
  const int resident_warps = gemv::max_warps(w.bits()) / ceil_div(blocks, target.device.num_sms);
  const int least_warps = target.tuned.gemv_block_warps;
  if (block_tiles <= std::max(resident_warps, w.bits() == 8 ? 2 * least_warps : least_warps))
    return {.k_per_split = std::min(tile_k, w.k)};
  const int split_k = std::max(1, std::max(least_warps, resident_warps) / pairs_in_block);
  return {.k_per_split = tile_k * ceil_div(k_tiles, split_k)};
}

int streaming_block_m(const Rows& rows, const WeightSpec& w, const Target& target) {
  const int narrow_tiles = ceil_div(rows.tokens, streaming::kMmaTokens);
  const double weights_per_sm = double(w.n) * w.k * narrow_tiles / target.device.num_sms;
  const bool is_small = rows.layout == RowLayout::kDense ? weights_per_sm <= target.tuned.dense_narrow_weights_per_sm
                                                         : rows.per_expert <= target.tuned.streaming_narrow_rows;
  return narrow_tiles == 1 || is_small ? streaming::kMmaTokens : streaming::kMaxBlockM;
}

streaming::Config configure_streaming(const GemmProblem& problem, const TablePlan& table, const Target& target) {
  const auto& [device, tuned] = target;
  const WeightSpec& w = problem.w;
  const Rows& rows = problem.rows;
  const Tiling tiling(w, device);
  if (rows.layout == RowLayout::kDense) return dense(tiling, table, rows.tokens, target);

  const bool is_unsorted = table.source == TableSource::kNone;
  const double n_tiles_per_sm = w.num_experts * std::min(1., rows.per_expert) * tiling.n_tiles / device.num_sms;
  const bool has_many_scales =
      w.bits() == 4 && w.group_size && w.group_size * (w.codes.is_integer ? 1 : 2) < tuned.streaming_one_wave_group;
  const bool is_brief = n_tiles_per_sm * tiling.k_tiles <= tuned.streaming_one_wave_tiles && !has_many_scales;
  // If two blocks take all of the shared memory, no SM gets three.
  const int half_spare_bytes = tiling.spare_bytes - device.shared_bytes / 2 - kReservedBytes;
  if (is_brief && is_unsorted && half_spare_bytes >= tuned.streaming_one_wave_bytes)
    return one_wave(tiling, table, half_spare_bytes, target);

  const BlockShape shape = shape_for_waves(tiling.k_tiles, table.block_m, n_tiles_per_sm, tuned);
  const int blocks_n = ceil_div(tiling.n_tiles, shape.warps_n * shape.rounds);
  const int wanted_bytes = tuned.streaming_input_bytes * (table.block_m == streaming::kMmaTokens ? 1 : 2);
  const int room = tiling.room(std::min(wanted_bytes, tiling.spare_bytes), shape.split_k);
  const int whole_rows = std::min(table.block_m, rows.tokens) * ceil_div(tiling.k_tiles, shape.split_k);
  return {
      .warps_n = shape.warps_n,
      .split_k = shape.split_k,
      .blocks_n = blocks_n,
      .unsorted_blocks = is_unsorted ? blocks_n * table.max_tiles : 0,
      .staged_k_tiles = std::max(table.block_m, std::min(whole_rows, room)),
      .max_shared_bytes = device.shared_bytes,
  };
}

}  // namespace moe::plan
