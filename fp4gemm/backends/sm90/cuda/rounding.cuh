// Rounds activations to MXFP4, two at a time in bf16 arithmetic. Uses DTYPE, SCALE_CARRY and TIES_AWAY.
#pragma once
#include "config.h"

constexpr u32 BF16_INFINITY = 0x7f80;

// Cuts fp16 to bf16 and sets the last bit if any was lost, which keeps every later rounding as it would be.
DEVICE Octet sticky_bf16(Octet x) {
  if constexpr (DTYPE == Type::fp16) {
    auto cut = [](u32 half) {
      const u32 bits = __float_as_uint(to_float<Type::fp16>(half));
      return bits >> 16 | ((bits & 0xffff) != 0);
    };
    UNROLL for (u32& pair : x.pair) pair = cut(pair) | cut(pair >> 16) << 16;
  }
  return x;
}

// The bf16 bits of the largest magnitude in the block that this lane shares with three others.
DEVICE u32 block_maximum(const Octet& x) {
  const u32 pair =
      pair_max_magnitude(pair_max_magnitude(x.pair[0], x.pair[1]), pair_max_magnitude(x.pair[2], x.pair[3]));
  u32 largest = pair_max_magnitude(pair, pair >> 16) & 0x7fff;
  largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, 1));
  return max(largest, __shfl_xor_sync(ALL_LANES, largest, 2));
}

DEVICE int scale_byte(u32 maximum) { return max(int((maximum + SCALE_CARRY) >> 7) - 2, 0); }

// 2^(scale - 127) twice in bf16. Setting the top mantissa bit gives the subnormal for 0 and NaN for 255.
DEVICE u32 scale_pair(u32 scale) { return twice(scale << 7 | ((scale + 1) & 254 ? 0 : 0x40)); }

DEVICE Octet times(Octet x, u32 factor_pair) {
  UNROLL for (u32& pair : x.pair) pair = pair_multiply(pair, factor_pair);
  return x;
}

// x / 2^(scale - 127) on the e2m1 grid. A NaN or Inf gives NaN.
DEVICE Octet e2m1_values(Octet x, int scale) {
  constexpr u32 ONE = 0x3f803f80, SIX = 0x40c040c0, PLUS_96 = 0x42c042c0, MINUS_96 = 0xc2c0c2c0;
  x = times(x, twice((254 - scale) << 7));
  UNROLL for (u32& pair : x.pair) {
    // A tie's last bit is clear, so setting it tips ties alone.
    if (TIES_AWAY) pair |= 0x00010001;
    // Beside 96 times its binade, a value keeps exactly the bits that e2m1 has.
    const u32 binade = pair_max(pair & twice(BF16_INFINITY), ONE);
    pair = pair_fma(binade, MINUS_96, pair_fma(binade, PLUS_96, pair));
    // Only the floor rule leaves values that round past 6.
    if (SCALE_CARRY == 0) pair = pair_limit_magnitude(pair, SIX);
  }
  return x;
}

// A lane's part of one MXFP4 block.
struct RoundedOctet {
  Octet values;  // on the e2m1 grid, as bf16
  int scale;     // 255 for a block with a NaN or Inf
  bool is_zero;  // the whole block
};

DEVICE RoundedOctet round_to_mxfp4(Octet x) {
  x = sticky_bf16(x);
  const u32 maximum = block_maximum(x);
  const int scale = scale_byte(maximum);
  return {e2m1_values(x, scale), maximum >= BF16_INFINITY ? 255 : scale, maximum == 0};
}

DEVICE Octet dequantized(const RoundedOctet& x) { return times(x.values, scale_pair(x.scale)); }
