// A block's own count of each expert's slots. It gives the experts of the sort's tiles before any wait covers
// the sort, so that weights can load while the launches ahead still run. Uses COUNTED_EXPERTS, which may be
// 0.
#pragma once
#include "routing.cuh"

struct ExpertCounts {
  int* const counts;

  // Every thread calls this and then `count`, with a barrier of the block between them.
  DEVICE void clear() const {
    for (int expert = threadIdx.x; expert < COUNTED_EXPERTS; expert += THREADS) counts[expert] = 0;
  }

  DEVICE void count(const Routing& routing) const {
    if (COUNTED_EXPERTS == 0) return;
    routing.for_each_slot<4>([&](int, int expert) {
      if (expert >= 0) atomicAdd(counts + expert, 1);
    });
    __syncthreads();
  }

  // A whole warp calls these.

  DEVICE int tile_count() const {
    int tiles = 0;
    for (int expert = lane_id(); expert < COUNTED_EXPERTS; expert += 32)
      tiles += ceil_div(counts[expert], BLOCK_M);
    return __reduce_add_sync(ALL_LANES, tiles);
  }

  // Calls `use(expert)` for every `stride`th tile from `first`, in the order of moe_sort.cu.
  template <typename Use>
  DEVICE void for_each_tile(int first, int stride, Use use) const {
    ROLLED for (int last = COUNTED_EXPERTS - 1; last >= 0; last -= 32) {
      const int lane_tiles = lane_id() <= last ? ceil_div(counts[last - lane_id()], BLOCK_M) : 0;
      ROLLED for (u32 lanes = __ballot_sync(ALL_LANES, lane_tiles); lanes; lanes &= lanes - 1) {
        const int lane = __ffs(lanes) - 1, tiles = __shfl_sync(ALL_LANES, lane_tiles, lane);
        ROLLED for (; first < tiles; first += stride) use(last - lane);
        first -= tiles;
      }
    }
  }
};
