// What the two dense wgmma kernels share: a tile of BLOCK_M tokens x BLOCK_N columns, and how it is stored.
#pragma once
#include "output.cuh"
#include "tile.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_WARPS = 4 * GROUPS_N;
constexpr int COLUMN_TILES = ceil_div(N, BLOCK_N);

using Reduction = SplitKReduction<COLUMN_WARPS * FRAGMENTS, GROUPS_K, CONSUMER_WARPS>;

DEVICE Reduction tile_reduction() { return {(float4*)(shared_memory + RING_BYTES)}; }
DEVICE int block_first_step() { return Reduction::rank() * TILE_STAGES * STAGE_STEPS; }

// Columns past N multiply the last strip again, and are not stored.
DEVICE int strip_at(int column) {
  return N % BLOCK_N ? min(u32(column) / STRIP_ROWS, STRIPS - 1) : u32(column) / STRIP_ROWS;
}

DEVICE void load_tile_weights(Ring& ring, Pacer& pacer, const Weights& weights, int first_column) {
  load_weights(ring, pacer, weights, block_first_step(),
               [&](int i) { return strip_at(first_column + i * STRIP_ROWS); });
}

// A consumer warp's columns of a tile. Making it starts the loads that the epilogue needs.
struct WarpColumns {
  const int warp, first_column;
  const int column_warp = u32(warp) % COLUMN_WARPS, local_part = GROUPS_K > 1 ? u32(warp) / COLUMN_WARPS : 0;
  const int column = first_column + 16 * column_warp, strip = strip_at(column);
  const RowInfo rows;
  const BiasPair<BIAS> bias;

  DEVICE WarpColumns(const Weights& weights, const void* biases, int warp, int first_column)
      : warp(warp),
        first_column(first_column),
        rows(weights.row_info(strip, warp % 2)),
        bias(biases, 0, column + lane_id() / 4 * 2, N) {}

  DEVICE bool is_first_part() const { return Reduction::rank() == 0 && local_part == 0; }

  // Stores the tile's tokens from `first_token` up to `end_token`, once its parts are summed.
  template <typename Tile>
  DEVICE void store(const Tile& tile, u16* y, int first_token, int end_token) const {
    const Reduction reduction = tile_reduction();
    reduction.wait_until_open();
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
      const float4 f = is_first_part() ? bias.added_to(tile.fragment(i)) : tile.fragment(i);
      if (Reduction::PARTS == 1) {
        store_fragment(y, end_token, first_token + 8 * i, column, f);
      } else {
        reduction.put(i * COLUMN_WARPS + column_warp, local_part, f);
      }
    }
    if (Reduction::PARTS > 1) {
      reduction.finish(warp, [&](u32 i, float4 f) {
        store_fragment(y, end_token, first_token + i / COLUMN_WARPS * 8, first_column + i % COLUMN_WARPS * 16,
                       f);
      });
    }
  }
};
