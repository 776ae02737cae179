// Which tiles of a dense GEMM a block takes. Uses N, SPLITS, GROUPS_K and the sizes of a tile.
#pragma once
#include "config.h"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_TILES = ceil_div(N, BLOCK_N);
constexpr bool K_IS_WHOLE = SPLITS * GROUPS_K == 1;
// Tiles are walked in bands of this many token tiles, so that the blocks running together share data in L2.
constexpr int BAND = 8;

// A tile's first token and first column.
struct Corner {
  int token, column;
};

// This block's tiles of WIDTH tokens, in a run of column tiles. With K split it has one.
template <int WIDTH>
struct TileWalk {
  const int tokens;
  const u32 first_column_tile = 0, column_tiles = COLUMN_TILES;
  u32 tile = blockIdx.x / SPLITS;
  const u32 token_tiles = ceil_div(tokens, WIDTH);

  DEVICE u32 tiles() const { return token_tiles * column_tiles; }

  DEVICE Corner corner_of(int token_tile, int column_tile) const {
    // TMA is slow to fill a box past the end of x, so the last tile overlaps the one before.
    const int token = X_IN_PLACE ? max(min(token_tile * WIDTH, tokens - WIDTH), 0) : token_tile * WIDTH;
    return {token, int(first_column_tile + column_tile) * BLOCK_N};
  }

  DEVICE Corner corner() const {
    if (!K_IS_WHOLE) return corner_of(tile / column_tiles, tile % column_tiles);
    const u32 band = tile / (BAND * column_tiles), rest = tile % (BAND * column_tiles);
    const u32 height = min(BAND, token_tiles - band * BAND);
    return corner_of(band * BAND + rest % height, rest / height);
  }

  DEVICE bool advance() { return K_IS_WHOLE && (tile += gridDim.x) < tiles(); }

  template <typename Use>
  DEVICE void for_each(Use use) {
    ROLLED do use(corner());
    while (advance());
  }
};

// Tiles of NARROW_M tokens in the last `narrow_columns` column tiles fill the last wave, and shorten it. They
// have a walk of their own, as a choice of width inside one loop makes ptxas serialise the wgmmas.
struct TwoWidths {
  TileWalk<BLOCK_M> wide;
  TileWalk<NARROW_M> narrow;

  DEVICE TwoWidths(int tokens, u32 narrow_columns)
      : wide{tokens, 0, NARROW_M < BLOCK_M ? COLUMN_TILES - narrow_columns : COLUMN_TILES},
        narrow{tokens, wide.column_tiles, narrow_columns,
               (blockIdx.x + gridDim.x - wide.tiles() % gridDim.x) % gridDim.x} {}

  DEVICE bool has_wide() const { return NARROW_M == BLOCK_M || wide.tile < wide.tiles(); }
  DEVICE bool has_narrow() const { return NARROW_M < BLOCK_M && narrow.tile < narrow.tiles(); }

  template <typename Use>
  DEVICE void for_each_walk(Use use) {
    if (has_wide()) use(wide);
    if (has_narrow()) use(narrow);
  }
};
