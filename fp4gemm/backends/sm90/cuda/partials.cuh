// Each expert's unweighted results for a slab of columns, between moe_down_rows and moe_sum_rows. Uses
// FP32_PARTIALS.
//
// They are fp32, or fp16 with a power-of-two scale for each 16 columns of a row, which halves their traffic.
// A plane holds 64 columns of every row, so a warpgroup's part of a tile is one run of bytes.
#pragma once
#include "config.h"

// A row's largest magnitude among those columns is scaled into the binade of 2^14.
constexpr u32 PARTIAL_POWER = 14;
constexpr int CHUNK_COLUMNS = FP32_PARTIALS ? 4 : 8;  // in 16 bytes
constexpr int PLANE_COLUMNS = 64, PLANE_CHUNKS = PLANE_COLUMNS / CHUNK_COLUMNS;

struct PlaneRow {
  uint4 chunks[PLANE_CHUNKS];
};

// A chunk's place in its row. This avoids bank conflicts where rows are staged in shared memory.
DEVICE u32 swizzled(u32 chunk, u32 row) { return chunk ^ row & 6; }

struct Partials {
  PlaneRow* values;  // [planes][rows]
  uchar4* scales;    // [planes][rows], as fp32 exponent fields
  i64 rows;
  i64 first_column, columns;  // multiples of 64

  DEVICE u64 index(u32 plane, u32 row) const { return u64(plane) * u32(rows) + row; }
};
