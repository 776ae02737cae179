// What the MoE launches hand to one another.
#pragma once
#include "rounding.cuh"

// Up to BLOCK_M sorted rows of one expert. `first_row` is a multiple of 8.
struct alignas(8) ExpertTile {
  u16 expert, count;
  int first_row;
};

// The sort's result. A row is one token at one expert; an expert with no tokens has no rows and no tile.
struct Schedule {
  int2* totals;  // of tiles and of rows
  ExpertTile* tiles;
  int* row_tokens;
  float* row_weights;

  DEVICE int tile_count() const { return totals->x; }
  DEVICE int row_count() const { return totals->y; }

  // Calls `use(tile, job % JOBS_PER_TILE)` for jobs first, first + stride, ..., reading one job ahead.
  template <int JOBS_PER_TILE, typename Use>
  DEVICE void for_each_job(u32 first, u32 stride, Use use) const {
    const u32 jobs = tile_count() * JOBS_PER_TILE;
    if (first >= jobs) return;
    ExpertTile next = tiles[first / JOBS_PER_TILE];
    ROLLED for (u32 job = first; job < jobs; job += stride) {
      const ExpertTile tile = next;
      if (job + stride < jobs) next = tiles[(job + stride) / JOBS_PER_TILE];
      use(tile, job % JOBS_PER_TILE);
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
