// Each expert's unweighted results, between moe_down_rows' GEMM and its sum. Uses FP32_PARTIALS.
//
// They are fp32, or fp16 with a power-of-two scale for each 16 columns of a row, which halves their traffic.
#pragma once
#include "config.h"

// A row's largest magnitude among those columns is scaled into the binade of 2^14.
constexpr u32 PARTIAL_POWER = 14;

// Sixteen bytes of a row, as loaded.
struct PartialChunk {
  static constexpr int QUADS = FP32_PARTIALS ? 1 : 2;

  Octet words = {};
  u32 scale = 0;

  DEVICE float4 quad(int i) const {
    auto value = [&](int column) {
      if (FP32_PARTIALS) return __uint_as_float(words.pair[column % 4]);
      return to_float<Type::fp16>(words.pair[column / 2] >> column % 2 * 16) * __uint_as_float(scale << 23);
    };
    return {value(4 * i), value(4 * i + 1), value(4 * i + 2), value(4 * i + 3)};
  }
};

// The scales of a lane's two tokens, one in each half of the word, as fp32 exponent fields.
DEVICE u32 partial_scales(float4 f) {
  const float first = fmaxf(fabsf(f.x), fabsf(f.z)), second = fmaxf(fabsf(f.y), fabsf(f.w));
  u32 largest = permute_bytes(__float_as_uint(first), __float_as_uint(second), 0x7632);
  UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) {
    largest = pair_max(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
  }
  return (pair_max(largest, twice((PARTIAL_POWER + 1) << 7)) >> 7 & twice(255)) - twice(PARTIAL_POWER);
}

template <typename T>
DEVICE void store_if(bool wanted, T* address, T value) {
  if (wanted) *address = value;
}

template <int COLUMNS>
struct Partials {
  static constexpr int ROW_CHUNKS = COLUMNS / 4 / PartialChunk::QUADS, ROW_WORDS = 4 * ROW_CHUNKS;

  u32* values;  // [rows][COLUMNS]
  u8* scales;   // [rows / 8][COLUMNS / 16][8]

  DEVICE u8* scale(i64 row, u32 column) const {
    return scales + (row >> 3) * (COLUMNS / 2) + column / 16 * 8 + (row & 7);
  }

  // Where a lane's results go, for a warp's fragments down from one corner.
  struct Corner {
    u32* values;
    u16* scales;

    // The whole warp calls this.
    DEVICE void store(int fragment, float4 f, bool wanted) const {
      u32* at = values + 8 * fragment * ROW_WORDS;
      if constexpr (FP32_PARTIALS) {
        store_if(wanted, (float2*)at, {f.x, f.z});
        store_if(wanted, (float2*)(at + ROW_WORDS), {f.y, f.w});
      } else {
        const u32 both = partial_scales(f), inverses = (twice(254) - both) << 7;
        const float first = to_float<Type::bf16>(inverses), second = to_float<Type::bf16>(inverses >> 16);
        store_if(wanted, at, pack_pair<Type::fp16>(f.x * first, f.z * first));
        store_if(wanted, at + ROW_WORDS, pack_pair<Type::fp16>(f.y * second, f.w * second));
        // The lanes of a token all store the same.
        store_if(wanted, scales + fragment * COLUMNS / 4, u16(permute_bytes(both, 0, 0x20)));
      }
    }
  };

  DEVICE Corner corner(int first_row, int column) const {
    const i64 row = first_row + lane_id() % 4 * 2;
    return {values + row * ROW_WORDS + (column / 2 + lane_id() / 4) * (FP32_PARTIALS ? 2 : 1),
            (u16*)scale(row, column)};
  }

  DEVICE PartialChunk load(i64 row, u32 chunk) const {
    return {as_octet(__ldcg((const uint4*)values + row * ROW_CHUNKS + chunk)),
            FP32_PARTIALS ? 0u : __ldcg(scale(row, 8 * chunk))};
  }
};
