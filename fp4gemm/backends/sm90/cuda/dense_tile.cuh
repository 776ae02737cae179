// What the dense wgmma kernels share: a tile of BLOCK_M tokens x BLOCK_N columns, and how it is stored.
#pragma once
#include "output.cuh"
#include "tile.cuh"
#include "tile_walk.cuh"

constexpr int COLUMN_WARPS = 4 * GROUPS_N;

using Reduction = SplitKReduction<FRAGMENTS, COLUMN_WARPS, GROUPS_K, SUMS_IN_RING>;

DEVICE Reduction tile_reduction() {
  return {shared_memory + RING_BYTES, (float4*)(shared_memory + (SUMS_IN_RING ? 0 : RING_BYTES))};
}

DEVICE int block_first_step() { return blockIdx.x % K_SPLITS * TILE_STAGES * STAGE_STEPS; }

// Columns past N multiply the last strip again, and are not stored.
DEVICE int strip_at(int column) {
  return N % BLOCK_N ? min(u32(column) / STRIP_ROWS, STRIPS - 1) : u32(column) / STRIP_ROWS;
}

DEVICE void load_tile_weights(Ring& ring, Pacer& pacer, const Weights& weights, int first_column) {
  load_weights(ring, pacer, weights, block_first_step(),
               [&](int i) { return strip_at(first_column + i * STRIP_ROWS); });
}

DEVICE RowInfo warp_row_info(const Weights& weights, int warp, int first_column) {
  return weights.row_info(strip_at(first_column + 16 * (u32(warp) % COLUMN_WARPS)), warp % 2);
}

template <int WIDTH>
DEVICE RowInfo first_row_info(const Weights& weights, int warp, const TileWalk<WIDTH>& walk) {
  return warp_row_info(weights, warp, walk.corner().column);
}

// A consumer warp's columns of a tile. Making it starts the loads that the epilogue needs.
struct WarpColumns {
  const int warp, first_column;
  const int column_warp = u32(warp) % COLUMN_WARPS, local_part = GROUPS_K > 1 ? u32(warp) / COLUMN_WARPS : 0;
  const int column = first_column + 16 * column_warp, strip = strip_at(column);
  const BiasPair<BIAS> bias;

  DEVICE WarpColumns(const void* biases, int warp, int first_column)
      : warp(warp), first_column(first_column), bias(biases, 0, column + lane_id() / 4 * 2, N) {}

  DEVICE WarpSteps steps() const { return {u32(warp), block_first_step()}; }
  DEVICE bool is_first_part() const { return Reduction::rank() == 0 && local_part == 0; }

  // Stores the tile's tokens from `first_token` up to `end_token`, once its parts are summed.
  template <int WIDTH = BLOCK_M, typename Y>
  DEVICE void store(const Accumulators& tile, Y* y, int first_token, int end_token) const {
    tile_reduction().sum<WIDTH / 8>(
        column_warp, local_part,
        [&](int i) { return is_first_part() ? bias.added_to(tile.fragment(i)) : tile.fragment(i); },
        [&](int i, float4 total) { store_fragment(y, end_token, first_token + 8 * i, column, total); });
  }
};

// A consumer warp's work on a walk's tiles: `compute(columns, rows, first token)` gives the accumulators that
// are stored. `rows` are those of the first tile.
template <int WIDTH, typename Compute>
DEVICE void compute_tiles(const Weights& weights, const void* biases, u16* y, TileWalk<WIDTH> walk, int warp,
                          RowInfo rows, Compute compute) {
  Corner corner = walk.corner();
  bool has_more;
  ROLLED do {
    const WarpColumns columns(biases, warp, corner.column);
    const int first_token = corner.token;
    const Accumulators tile = compute(columns, rows, first_token);
    // The next tile cannot start without this load, which would otherwise queue behind the stores.
    if ((has_more = walk.advance())) rows = warp_row_info(weights, warp, (corner = walk.corner()).column);
    columns.store<WIDTH>(tile, y, first_token, walk.tokens);
  }
  while (has_more);
}
