// What the MoE launches hand to one another.
#pragma once
#include "progress.cuh"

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
};

// Where a slot's result is, and what it counts for. It has no default values, because NVRTC 13.0 gives those
// to only the first row of a two-dimensional array.
struct alignas(8) SlotRow {
  int row;
  float weight;

  // For a slot with no expert here.
  DEVICE static SlotRow none() { return {-1, 0}; }
};

// The sort's result. A row is one token at one expert; an expert with no tokens has no rows and no tile.
struct Schedule {
  Totals* totals;
  uint2* tiles;
  int* row_tokens;
  float* row_weights;
  SlotRow* slot_rows;  // only for moe_sum_rows, which needs no row_weights
  Progress progress;

  DEVICE int tile_count() const { return totals->tiles; }
  DEVICE int row_count() const { return load_u32(&totals->rows); }
};

struct Job {
  ExpertTile tile;
  u32 column_tile;
};

// The jobs of one of the `workers`, which a whole warp reads 32 at a time. If the last round would leave most
// workers idle, its jobs are cut by tokens into at most MOST_CUTS.
//
// Up to LATE_PERCENT of the jobs are left to the last `late_workers`, whose SMs the next launch does not
// need.
template <int MOST_CUTS, bool SKIPS_EMPTY = false, int LATE_PERCENT = 0>
struct JobWalk {
  const Schedule& schedule;
  const u32 tiles, column_tiles, worker, workers, late_workers;
  const u32 jobs = tiles * column_tiles, early = jobs - late_jobs();
  const u32 left_over = MOST_CUTS > 1 ? early % workers : 0;
  const u32 whole = early - left_over, cuts = left_over ? min(workers / left_over, MOST_CUTS) : 1;
  // A worker's turns are `workers` apart, and its late ones follow the rest.
  const u32 early_turns = whole + left_over * cuts;
  const u32 first_late_turn = worker + ceil_div(early_turns - worker, workers) * workers;
  const u32 end_turn = LATE_PERCENT ? first_late_turn + late_rounds() * workers : early_turns;
  u32 turn = worker, lane = 0, lane_column_tile;
  uint2 lane_tile;

  DEVICE JobWalk(const Schedule& schedule, u32 tiles, u32 column_tiles, u32 worker, u32 workers,
                 u32 late_workers = 0)
      : schedule(schedule),
        tiles(tiles),
        column_tiles(column_tiles),
        worker(worker),
        workers(workers),
        late_workers(late_workers) {}

  // Whole rounds of the late workers, or fewer where that leaves whole rounds of them all.
  DEVICE u32 late_jobs() const {
    if (LATE_PERCENT == 0 || late_workers == 0 || jobs < workers) return 0;
    const u32 most = jobs * LATE_PERCENT / (100 * late_workers) * late_workers, part = jobs % workers;
    return part > most ? most : most - (most - part) % workers;
  }

  DEVICE u32 first_late_job() const { return early + workers - 1 - worker; }

  DEVICE u32 late_rounds() const {
    return worker + late_workers < workers ? 0 : ceil_div(jobs - first_late_job(), late_workers);
  }

  DEVICE void read_ahead() {
    const u32 own = turn + lane_id() * workers;
    const bool is_late = LATE_PERCENT && own >= first_late_turn,
               is_cut = MOST_CUTS > 1 && own >= whole && !is_late;
    const u32 late_job = first_late_job() + (own - first_late_turn) / workers * late_workers;
    const u32 job = min(is_cut ? whole + (own - whole) / cuts : is_late ? late_job : own, jobs - 1);
    const ExpertTile tile = ExpertTile::unpacked(schedule.tiles[job / column_tiles]);
    lane_tile = (is_cut ? tile.cut((own - whole) % cuts, cuts, max(tile.count, 16 * cuts)) : tile).packed();
    lane_column_tile = job % column_tiles;
  }

  // False once there are none left. Cuts leave jobs with no tokens, and so do a token's repeats of an expert.
  DEVICE bool next(Job& job) {
    ROLLED while (turn < end_turn) {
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
