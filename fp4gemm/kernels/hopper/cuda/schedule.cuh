// What the MoE launches hand to one another.
#pragma once
#include "rounding.cuh"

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

// The sort's result. A row is one token at one expert; an expert with no tokens has no rows and no tile.
struct Schedule {
  int2* totals;  // of tiles and of rows
  uint2* tiles;
  int* row_tokens;
  float* row_weights;

  DEVICE int tile_count() const { return totals->x; }
  DEVICE int row_count() const { return totals->y; }

  // A whole warp calls `use(tile, column tile)` for each job of one of the `workers`, reading 32 at a time.
  // If the last round would leave most workers idle, its jobs are cut by tokens into at most MOST_CUTS.
  template <int COLUMN_TILES, int MOST_CUTS, typename Use>
  DEVICE void for_each_job(u32 worker, u32 workers, Use use) const {
    const u32 jobs = tile_count() * COLUMN_TILES, left_over = MOST_CUTS > 1 ? jobs % workers : 0;
    const u32 whole = jobs - left_over, cuts = left_over ? min(workers / left_over, MOST_CUTS) : 1;
    uint2 ahead;
    u32 column_tile;
    ROLLED for (u32 turn = worker, lane = 0; turn < whole + left_over * cuts;
                turn += workers, lane = (lane + 1) % 32) {
      if (lane == 0) {
        const u32 own = turn + lane_id() * workers;
        const u32 job = min(own < whole ? own : whole + (own - whole) / cuts, jobs - 1);
        const ExpertTile tile = ExpertTile::unpacked(tiles[job / COLUMN_TILES]);
        ahead =
            (own < whole ? tile : tile.cut((own - whole) % cuts, cuts, max(tile.count, 16 * cuts))).packed();
        column_tile = job % COLUMN_TILES;
      }
      const ExpertTile tile = ExpertTile::unpacked(
          {__shfl_sync(ALL_LANES, ahead.x, lane), __shfl_sync(ALL_LANES, ahead.y, lane)});
      if (MOST_CUTS == 1 || tile.count > 0)
        use(tile, COLUMN_TILES > 1 ? __shfl_sync(ALL_LANES, column_tile, lane) : 0);
    }
  }
};

// SwiGLU's result for each row: MXFP4 if QUANTIZE, and else in x's dtype.
template <int COLUMNS>
struct Intermediate {
  void* values;
  u8* scales;

  // Four neighbouring lanes write a block. Those that are not `wanted` only help to round it.
  DEVICE void store(int row, int octet, Octet x, bool wanted) const {
    const i64 index = i64(row) * (COLUMNS / 8) + octet;
    if constexpr (QUANTIZE) {
      const RoundedOctet rounded = round_to_mxfp4(x);
      if (wanted) ((u32*)values)[index] = pack_e2m1(rounded.values);
      if (wanted && octet % 4 == 0) scales[index / 4] = rounded.scale;
    } else if (wanted) {
      ((Octet*)values)[index] = x;
    }
  }

  // With QUANTIZE, these two make this a source for `stage_token`.

  DEVICE uint2 load(int row, int octet) const {
    const i64 index = i64(row) * (COLUMNS / 8) + octet;
    return {((const u32*)values)[index], scales[index / 4]};
  }

  DEVICE static RoundedOctet round(uint2 loaded) {
    const bool is_zero = (loaded.x & 0x77777777) == 0 && loaded.y != 255;
    return {unpack_e2m1(loaded.x), int(loaded.y), is_zero};
  }
};
