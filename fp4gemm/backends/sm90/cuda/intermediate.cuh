// The activation's result, between the gate/up GEMM and the launch that prepares it for the down GEMM.
//
// For e5m2 it is MXFP4, with the bits of a word placed as in prepared weights, so that the
// same byte table decodes it. Otherwise it is in DTYPE, and that launch rotates and rounds it.
#pragma once
#include "tokens.cuh"

// Eight values on the e2m1 grid, as a word for ByteTable.
DEVICE u32 pack_e2m1(Octet x) {
  // Times 2^-126, an e2m1 value has its three bits at 6 to 8, subnormal 0.5 included.
  x = times(x, scale_pair(1));
  u32 magnitudes[2], signs[2];
  UNROLL for (int part = 0; part < 2; part++) {
    const u32 first = x.pair[2 * part], second = x.pair[2 * part + 1];
    const u32 bytes = permute_bytes(first >> 6, second >> 6, 0x6420);
    magnitudes[part] = bytes | bytes >> 4;
    signs[part] = permute_bytes(first, second, 0x7531) & 0x80808080;
  }
  return permute_bytes(magnitudes[0], magnitudes[1], 0x6420) | signs[0] | signs[1] >> 4;
}

template <int COLUMNS>
struct Intermediate {
  static constexpr int ROW_STEPS = ceil_div(COLUMNS, STEP);

  Octet* values;  // MXFP4 is [rows][ROW_STEPS][word of a block][block of a step]
  u8* scales;     // [rows][ROW_STEPS][block of a step]

  // Four neighbouring lanes write a block. Those that are not `wanted` only help to round it.
  DEVICE void store(int row, u32 block, Octet x, bool wanted) const {
    const u32 word = lane_id() % 4;
    if constexpr (OPERAND == Type::e5m2) {
      const RoundedOctet rounded = round_activations(x);
      const i64 step = i64(row) * ROW_STEPS + block / 4;
      if (wanted) values[4 * step + word].pair[block % 4] = pack_e2m1(rounded.values);
      if (wanted && word == 0) scales[4 * step + block % 4] = rounded.scale;
    } else {
      if (wanted) values[i64(row) * (COLUMNS / 8) + 4 * block + word] = x;
    }
  }
};

// 16-bit tokens are not normalised, so a block can go straight to the down GEMM's, and save that launch. Its
// stores are scattered, which pays only for small tiles. The sort has set each row's factor to 1.
template <int COLUMNS>
DEVICE void store_prepared(const PreparedTokens& prepared, int row, u32 block, Octet x, bool wanted) {
  const u32 word = lane_id() % 4;
  const RoundedOctet rounded = round_activations(x);
  if (!wanted) return;
  ScaleRange range;
  range.include(rounded);
  if (range.is_wide()) prepared.factors[row] = -1;
  prepared.scatter_16_bits(row, block, word, rounded.true_values());
  if (block != COLUMNS / 32 - 1) return;
  UNROLL for (int past = COLUMNS / 32; past % 4; past++) prepared.scatter_16_bits(row, past, word, {});
}
