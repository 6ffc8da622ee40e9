// The tile scheduler of the backward kernels, whose blocks work in clusters of two. One warp of the first block hands
// each tile to every other warp of both.
//
// Tiles come from an atomic counter, because experts differ in their number of rows. The next is drawn as late as its
// latency allows: tiles that share an operand then start together, and meet in L2.
#pragma once
#include "cuda/common/numbers.cuh"
#include "ptx.cuh"

namespace moe {

constexpr int kClusterSize = 2;

__device__ inline int cluster_rank() { return blockIdx.x % kClusterSize; }

struct ClusterTile {
  int expert;  // -1 after the last tile
  int first_row;
  int num_rows;
  int m_tile;
  int n_tile;
};

struct TilePosition {
  int m_tile;
  int n_tile;
};

// Grouped rasterisation: a group of M tiles visits every N tile before the next group starts, so that the clusters of
// one wave cover a square, and both operands hit in L2.
__device__ inline TilePosition rasterize(int index, int num_m_tiles, int num_n_tiles) {
  constexpr int kGroupM = 8;  // about the square root of the number of clusters
  const int first_m_tile = index / (kGroupM * num_n_tiles) * kGroupM;
  const int group_m = min(kGroupM, num_m_tiles - first_m_tile);
  const int within_group = index - first_m_tile * num_n_tiles;
  return {first_m_tile + within_group % group_m, within_group / group_m};
}

// It lives in shared memory.
class ClusterScheduler {
 public:
  // `num_warps` of each block will call `for_each_tile`.
  __device__ void init(int num_warps) {
    requested_.init(1);
    for (int i = 0; i < kNumEntries; ++i) {
      published_[i].init(1);
      consumed_[i].init(kClusterSize * num_warps);
    }
  }

  // One thread of the first block calls this once for each tile.
  __device__ void request_next_tile() { requested_.arrive(); }

  // The scheduler's warp. `tile_at` is called with work indices that grow.
  template <class TileAt>
  __device__ void run(int* work_counter, TileAt tile_at) {
    const int lane = threadIdx.x % 32;
    int work_index = blockIdx.x / kClusterSize;
    for (int turn = 0;; ++turn) {
      const ClusterTile tile = tile_at(work_index);
      const int entry = turn % kNumEntries;
      consumed_[entry].wait(turn / kNumEntries % 2 ^ 1);
      if (lane < kClusterSize) {
        published_[entry].arrive_expect_tx_remote(lane, sizeof(ClusterTile));
        for_each_field([&](auto field) { store_remote(lane, tiles_[entry].*field, tile.*field, published_[entry]); });
      }
      if (tile.expert < 0) return;
      requested_.wait(turn % 2);
      if (lane == 0) work_index = gridDim.x / kClusterSize + atomicAdd(work_counter, 1);
      work_index = __shfl_sync(kAllLanes, work_index, 0);
    }
  }

  template <class Work>
  __device__ __forceinline__ void for_each_tile(Work work) {
    for (int turn = 0;; ++turn) {
      const int entry = turn % kNumEntries;
      published_[entry].wait(turn / kNumEntries % 2);
      ClusterTile tile = tiles_[entry];
      // The shuffle tells the compiler that a warp takes one path.
      for_each_field([&](auto field) { tile.*field = __shfl_sync(kAllLanes, tile.*field, 0); });
      if (tile.expert < 0) return;
      if (threadIdx.x % 32 == 0) consumed_[entry].arrive_remote(0);
      work(tile);
    }
  }

 private:
  static constexpr int kNumEntries = 2;

  template <class Work>
  __device__ static void for_each_field(Work work) {
    static_assert(sizeof(ClusterTile) == 5 * sizeof(int));
    using T = ClusterTile;
    for (int T::* field : {&T::expert, &T::first_row, &T::num_rows, &T::m_tile, &T::n_tile}) work(field);
  }

  Barrier requested_;
  Barrier published_[kNumEntries];
  Barrier consumed_[kNumEntries];
  ClusterTile tiles_[kNumEntries];
};

// A position in a ring of stages.
template <int kNumStages>
struct RingPosition {
  int stage = 0;
  int parity = 0;

  __device__ int previous_stage() const { return (stage ? stage : kNumStages) - 1; }
  __device__ void advance(int count = 1) {
    stage += count;
    if (stage >= kNumStages) {
      stage -= kNumStages;
      parity ^= 1;
    }
  }
};

}  // namespace moe
