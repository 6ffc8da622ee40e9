// Every tuned number of the planner. None of them can make a result wrong.
//
// `python -m benchmarks.heuristics` moves each number down and up, and times the calls whose plan changes.
// docs/heuristics.csv has the result on a Hopper card, which is planned as sm_80 for the Ampere kernel's numbers.
#pragma once

namespace moe::plan {

struct Heuristics {
  // Which family of kernels. "Rows" are those of an average expert, and a wave is a Hopper tile for each SM.

  // Without the Hopper kernel: past these rows arithmetic counts, and the Ampere kernel beats the streaming one.
  // The streaming kernel reads a popular expert once for every 32 rows, which costs most in 16 bits.
  double max_streaming_rows = 40;
  double max_streaming_rows_16_bits = 24;
  // Past these rows the Hopper kernel repays its start, if the first GEMM fills a wave, and if it does not.
  double hopper_rows_if_full = 2;
  double hopper_rows_if_sparse = 4;
  // With fewer rows it needs this many waves in the first GEMM, and this many waves times bits of a weight in all:
  // the fewer bits, the more waves it takes to hide the last.
  double hopper_min_waves = 2. / 3;
  double hopper_min_wave_bits = 36;

  // The GEMV kernel saves a few microseconds, until pairs share experts or the work outweighs that.
  double gemv_max_rows = 0.75;
  double gemv_max_weights_per_sm = 700'000;
  // The same for weights that take little or no decoding: 16 bits, and FP8 where the hardware converts it.
  double gemv_max_plain_weights_per_sm = 1'400'000;
  // A block with at most this many tiles of K takes them in halves, which doubles the loads in flight.
  int gemv_halved_tiles = 4;
  // A block may have this many warps, or twice as many for 8 bits, even if blocks must then take turns.
  int gemv_block_warps = 8;

  // The streaming kernel takes 8 rows at a time up to these rows, and otherwise 32.
  double streaming_narrow_rows = 4;
  // Up to these K tiles for each SM, a last wave of blocks would be a long tail, so the grid is one wave.
  double streaming_one_wave_tiles = 640;
  // That wave needs this much shared memory for a block's input, and these K tiles for each split.
  int streaming_one_wave_bytes = 32 << 10;
  int streaming_tiles_per_split = 3;
  // Weights with smaller groups bring 16 rows of scales with each K tile, and are faster in several waves.
  int streaming_one_wave_group = 64;
  // The K tiles that repay a warp's start. Shorter rows are taken several at a time, and twice as long ones are split.
  int streaming_tiles_per_warp = 4;
  // Up to these N tiles for each SM all blocks run at once, and small ones spread more evenly.
  double streaming_resident_tiles = 12;
  // Up to these there are a few waves, of which the last must be short: rows of this many K tiles are split in four,
  // and a block takes about the last number of K tiles.
  double streaming_few_waves_tiles = 48;
  int streaming_deep_split_tiles = 12;
  int streaming_deep_block_tiles = 36;
  // Shared memory for a block's input, with 8 rows. With 32 it is twice that.
  int streaming_input_bytes = 24 << 10;

  // A popular expert has about this many times the average rows, plus the margin. The Hopper kernel's M tile is the
  // smallest that holds them: less room leaves more stages, and so more weights in flight.
  double popular_factor = 2.5;
  double popular_margin = 8;
  // From these rows two blocks share each load of weights. That spares L2 and power, but each waits for the wider of
  // the two tiles, and block FP8 has the coarsest widths.
  double cluster_rows = 256;
  double cluster_rows_blockwise = 1024;
  // From this N and past these rows, tokens are first copied to their rows, so that TMA can load them.
  int permute_min_n = 4096;
  double permute_min_rows = 64;
  // The most input that L2 keeps from one expert to the next, and that it holds in both its halves for a group of
  // M tiles.
  int l2_kept_bytes = 16 << 20;
  int l2_group_bytes = 18 << 20;
  // Up to these rows L2 evicts weights first. With more, the rows themselves fill it, and the hint costs time.
  double l2_evicted_rows = 16;

  // The Ampere kernel's M tiles that visit every N tile together. A wave is then about square.
  int ampere_group_m = 8;

  // Dense GEMMs.

  // Up to these tokens the GEMV kernel serves, and all but one read the weights from L2.
  int dense_gemv_tokens = 1;
  // The streaming kernel splits K until an SM has about this many warps.
  double dense_warps_per_sm = 8;
  // It serves up to these tokens, and beyond them while the Hopper kernel's narrowest tiles would fill no more than
  // this share of the SMs.
  int dense_streaming_tokens = 16;
  double dense_streaming_waves = 0.3;
  // It takes 8 tokens at a time while that leaves an SM no more weights to dequantise than this. Wider tiles would
  // leave each block more input to read.
  double dense_narrow_weights_per_sm = 260'000;
  // Costs in the Ampere and Hopper kernels, in units of one token for 128 inputs. A tile costs this many tokens more
  // than it has. Splitting K costs a launch, and this much for each of a tile's tokens, whose sums go through L2.
  double dense_tile_overhead = 75;
  double dense_split_overhead = 125;
  double dense_split_token_cost = 12;

  // The whole layer.

  // Up to these tokens our router and top-k serve, and beyond them cuBLAS and `route`.
  int fused_router_tokens = 128;
  // Past these blocks for each SM, the router's small tiles would read their operands from L2 too often.
  double router_blocks_per_sm = 4;
  // Up to these tokens a shared expert takes the streaming kernels, which run beside the routed experts' kernels.
  int shared_streaming_tokens = 256;
};

}  // namespace moe::plan
