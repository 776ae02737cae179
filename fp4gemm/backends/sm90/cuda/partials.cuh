// Each expert's unweighted results for a slab of columns, between moe_down_rows and moe_sum_rows. Uses
// FP32_PARTIALS.
//
// They are fp32, or fp16 with a power-of-two scale for each 16 columns of a row, which halves their traffic.
#pragma once
#include "config.h"

// A row's largest magnitude among those columns is scaled into the binade of 2^14.
constexpr u32 PARTIAL_POWER = 14;
constexpr int CHUNK_COLUMNS = FP32_PARTIALS ? 4 : 8;  // in 16 bytes

struct Partials {
  uint4* values;  // [rows][columns]
  u32* scales;    // [columns / 64][rows][4], as fp32 exponent fields
  i64 rows;
  i64 first_column, columns;  // multiples of 64

  DEVICE uint4* chunk(u32 row, u32 column) const {
    return values + u64(row) * (u32(columns) / CHUNK_COLUMNS) + column / CHUNK_COLUMNS;
  }
  DEVICE u32* four_scales(u32 row, u32 column) const { return scales + u64(column / 64) * u32(rows) + row; }
};
