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
};

struct Job {
  ExpertTile tile;
  u32 column_tile;
};

// The jobs of one of the `workers`, which a whole warp reads 32 at a time. If the last round would leave most
// workers idle, its jobs are cut by tokens into at most MOST_CUTS.
template <int MOST_CUTS, bool SKIPS_EMPTY = false>
struct JobWalk {
  const Schedule& schedule;
  const u32 column_tiles;
  u32 turn;
  const u32 workers;
  const u32 jobs = schedule.tile_count() * column_tiles, left_over = MOST_CUTS > 1 ? jobs % workers : 0;
  const u32 whole = jobs - left_over, cuts = left_over ? min(workers / left_over, MOST_CUTS) : 1;
  u32 lane = 0, lane_column_tile;
  uint2 lane_tile;

  DEVICE JobWalk(const Schedule& schedule, u32 column_tiles, u32 worker, u32 workers)
      : schedule(schedule), column_tiles(column_tiles), turn(worker), workers(workers) {}

  DEVICE void read_ahead() {
    const u32 own = turn + lane_id() * workers;
    const u32 job = min(own < whole ? own : whole + (own - whole) / cuts, jobs - 1);
    const ExpertTile tile = ExpertTile::unpacked(schedule.tiles[job / column_tiles]);
    lane_tile =
        (own < whole ? tile : tile.cut((own - whole) % cuts, cuts, max(tile.count, 16 * cuts))).packed();
    lane_column_tile = job % column_tiles;
  }

  // False once there are none left. Cuts leave jobs with no tokens, and so do a token's repeats of an expert.
  DEVICE bool next(Job& job) {
    ROLLED while (turn < whole + left_over * cuts) {
      if (lane == 0) read_ahead();
      job.tile = ExpertTile::unpacked(
          {__shfl_sync(ALL_LANES, lane_tile.x, lane), __shfl_sync(ALL_LANES, lane_tile.y, lane)});
      job.column_tile = column_tiles > 1 ? __shfl_sync(ALL_LANES, lane_column_tile, lane) : 0;
      turn += workers, lane = (lane + 1) % 32;
      if (!SKIPS_EMPTY || job.tile.count > 0) return true;
    }
    return false;
  }

  template <typename Use>
  DEVICE void for_each(Use use) {
    ROLLED for (Job job; next(job);) use(job.tile, job.column_tile);
  }
};
