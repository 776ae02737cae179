// What the MoE launches hand to one another.
#pragma once
#include "ptx.cuh"

// Up to BLOCK_M sorted rows of one expert. `first_row` is a multiple of 8.
struct ExpertTile {
  int expert, count, first_row;

  // One of the `cuts` nearly even runs that would hold `reserved` rows. The last ones may be empty.
  DEVICE ExpertTile cut(int index, int cuts, int reserved) const {
    const int size = round_up(ceil_div(reserved, cuts), 8);
    return {expert, min(max(count - index * size, 0), size), first_row + index * size};
  }

  DEVICE uint2 packed() const { return {u32(expert << 16 | count), u32(first_row)}; }
  DEVICE static ExpertTile unpacked(uint2 bits) {
    return {int(bits.x >> 16), int(bits.x & 0xffff), int(bits.y)};
  }
};

struct Totals {
  int tiles, rows;
  u32 arrivals;  // at the barriers of moe_down_rows
};

// Where a slot's result is, and what it counts for. A slot with no expert here has no row.
struct alignas(8) SlotRow {
  int row = -1;
  float weight = 0;
};

// The sort's result. A row is one token at one expert; an expert with no tokens has no rows and no tile.
struct Schedule {
  Totals* totals;
  uint2* tiles;
  int* row_tokens;
  float* row_weights;
  SlotRow* slot_rows;  // only for moe_down_rows, which needs no row_weights

  DEVICE int tile_count() const { return totals->tiles; }
  DEVICE int row_count() const { return totals->rows; }

  // A whole warp calls `use(tile, column tile)` for each job of one of the `workers`, reading 32 at a time.
  // If the last round would leave most workers idle, its jobs are cut by tokens into at most MOST_CUTS.
  template <int MOST_CUTS, typename Use>
  DEVICE void for_each_job(u32 column_tiles, u32 worker, u32 workers, Use use) const {
    const u32 jobs = tile_count() * column_tiles, left_over = MOST_CUTS > 1 ? jobs % workers : 0;
    const u32 whole = jobs - left_over, cuts = left_over ? min(workers / left_over, MOST_CUTS) : 1;
    uint2 ahead;
    u32 column_tile;
    ROLLED for (u32 turn = worker, lane = 0; turn < whole + left_over * cuts;
                turn += workers, lane = (lane + 1) % 32) {
      if (lane == 0) {
        const u32 own = turn + lane_id() * workers;
        const u32 job = min(own < whole ? own : whole + (own - whole) / cuts, jobs - 1);
        const ExpertTile tile = ExpertTile::unpacked(tiles[job / column_tiles]);
        ahead =
            (own < whole ? tile : tile.cut((own - whole) % cuts, cuts, max(tile.count, 16 * cuts))).packed();
        column_tile = job % column_tiles;
      }
      const ExpertTile tile = ExpertTile::unpacked(
          {__shfl_sync(ALL_LANES, ahead.x, lane), __shfl_sync(ALL_LANES, ahead.y, lane)});
      if (MOST_CUTS == 1 || tile.count > 0)
        use(tile, column_tiles > 1 ? __shfl_sync(ALL_LANES, column_tile, lane) : 0);
    }
  }
};
