// What the dense wgmma kernels share: a tile of BLOCK_M tokens x BLOCK_N columns, and how it is stored.
#pragma once
#include "output.cuh"
#include "tile.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_WARPS = 4 * GROUPS_N;
constexpr int COLUMN_TILES = ceil_div(N, BLOCK_N);

using Reduction = SplitKReduction<COLUMN_WARPS * FRAGMENTS, GROUPS_K, CONSUMER_WARPS, SUMS_IN_RING>;

DEVICE Reduction tile_reduction() {
  return {shared_memory + RING_BYTES, (float4*)(shared_memory + (SUMS_IN_RING ? 0 : RING_BYTES))};
}

DEVICE int block_first_step() { return Reduction::rank() * TILE_STAGES * STAGE_STEPS; }

// Columns past N multiply the last strip again, and are not stored.
DEVICE int strip_at(int column) {
  return N % BLOCK_N ? min(u32(column) / STRIP_ROWS, STRIPS - 1) : u32(column) / STRIP_ROWS;
}

// Tiles are walked in bands of this many token tiles, so that the blocks running together share data in L2.
constexpr int BAND = 8;

// A tile's first token and first column.
struct Corner {
  int token, column;
};

// The tiles of this block. With K split it has one.
struct TileWalk {
  const int tokens;
  const u32 token_tiles = ceil_div(tokens, BLOCK_M);
  u32 tile = blockIdx.x / SPLITS;

  DEVICE explicit TileWalk(int tokens) : tokens(tokens) {}

  DEVICE Corner corner_of(int token_tile, int column_tile) const {
    // TMA is slow to fill a box past the end of x, so the last tile overlaps the one before.
    const int token = X_IN_PLACE ? max(min(token_tile * BLOCK_M, tokens - BLOCK_M), 0) : token_tile * BLOCK_M;
    return {token, column_tile * BLOCK_N};
  }

  DEVICE Corner corner() const {
    if (Reduction::PARTS > 1) return corner_of(tile / COLUMN_TILES, tile % COLUMN_TILES);
    const u32 band = tile / (BAND * COLUMN_TILES), rest = tile % (BAND * COLUMN_TILES);
    const u32 height = min(BAND, token_tiles - band * BAND);
    return corner_of(band * BAND + rest % height, rest / height);
  }

  DEVICE bool advance() { return Reduction::PARTS == 1 && (tile += gridDim.x) < token_tiles * COLUMN_TILES; }
};

template <typename Use>
DEVICE void for_each_tile(int tokens, Use use) {
  TileWalk walk(tokens);
  ROLLED do use(walk.corner());
  while (walk.advance());
}

DEVICE void load_tile_weights(Ring& ring, Pacer& pacer, const Weights& weights, int first_column) {
  load_weights(ring, pacer, weights, block_first_step(),
               [&](int i) { return strip_at(first_column + i * STRIP_ROWS); });
}

DEVICE RowInfo warp_row_info(const Weights& weights, int warp, int first_column) {
  return weights.row_info(strip_at(first_column + 16 * (u32(warp) % COLUMN_WARPS)), warp % 2);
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
  DEVICE void store(const Accumulators& tile, u16* y, int first_token, int end_token) const {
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

// A consumer warp's work on the block's tiles: `compute(columns, rows, first token)` gives the accumulators
// that are stored.
template <typename Compute>
DEVICE void compute_tiles(const Weights& weights, const void* biases, u16* y, int tokens, int warp,
                          Compute compute) {
  TileWalk walk(tokens);
  Corner corner = walk.corner();
  RowInfo rows = warp_row_info(weights, warp, corner.column);
  bool has_more;
  ROLLED do {
    const WarpColumns columns(biases, warp, corner.column);
    const int first_token = corner.token;
    const Accumulators tile = compute(columns, rows, first_token);
    // The next tile cannot start without this load, which would otherwise queue behind the stores.
    if ((has_more = walk.advance())) rows = warp_row_info(weights, warp, (corner = walk.corner()).column);
    columns.store(tile, y, first_token, tokens);
  }
  while (has_more);
}
