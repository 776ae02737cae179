// Rounds activations to MXFP4 or MXFP8, two at a time in bf16 arithmetic. Uses DTYPE, ACTIVATION_BITS,
// SCALE_CARRY, SCALE_OFFSET and TIES_AWAY.
#pragma once
#include "rotation.cuh"

constexpr bool QUANTIZE = ACTIVATION_BITS < 16, MXFP8 = ACTIVATION_BITS == 8;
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

DEVICE int scale_byte(u32 maximum) {
  const int scale = int((maximum + SCALE_CARRY) >> 7) + SCALE_OFFSET;
  return MXFP8 ? min(scale, 254) : max(scale, 0);
}

// 2^(scale - 127) twice in bf16. Setting the top mantissa bit gives the subnormal for 0 and NaN for 255.
DEVICE u32 scale_pair(u32 scale) { return twice(scale << 7 | ((scale + 1) & 254 ? 0 : 0x40)); }

DEVICE Octet times(Octet x, u32 factor_pair) {
  UNROLL for (u32& pair : x.pair) pair = pair_multiply(pair, factor_pair);
  return x;
}

// x / 2^(scale - 127) on the grid of e2m1 or e4m3. A NaN or Inf gives NaN.
DEVICE Octet grid_values(Octet x, int scale) {
  // Beside 96 times its binade a value keeps exactly the bits that e2m1 has, and beside 24 times e4m3's.
  constexpr u32 PLUS = MXFP8 ? 0x41c041c0 : 0x42c042c0, MINUS = PLUS | 0x80008000;
  constexpr u32 LOWEST_BINADE = MXFP8 ? 0x3c803c80 : 0x3f803f80, SIX = 0x40c040c0;
  x = times(x, MXFP8 ? scale_pair(254 - scale) : twice((254 - scale) << 7));
  UNROLL for (u32& pair : x.pair) {
    // A tie's last bit is clear, so setting it tips ties alone.
    if (TIES_AWAY) pair |= 0x00010001;
    const u32 binade = pair_max(pair & twice(BF16_INFINITY), LOWEST_BINADE);
    pair = pair_fma(binade, MINUS, pair_fma(binade, PLUS, pair));
    // Only the floor rule leaves values that round past 6.
    if (SCALE_CARRY == 0) pair = pair_limit_magnitude(pair, SIX);
  }
  return x;
}

// A lane's part of one block of activations.
struct RoundedOctet {
  Octet values;  // on their grid, as bf16; or in 16-bit precision, as they are
  int scale;     // 255 for a block with a NaN or Inf
  bool is_zero;  // the whole block

  // In bf16, or unquantised in DTYPE.
  DEVICE Octet true_values() const { return QUANTIZE ? times(values, scale_pair(scale)) : values; }
};

// What the GEMM multiplies in place of x. Every lane of the warp must call it.
DEVICE RoundedOctet round_activations(Octet x) {
  x = rotated(x);
  // fp16's whole range is tame.
  if (!QUANTIZE && DTYPE == Type::fp16) return {x, 127, true};
  x = sticky_bf16(x);
  const u32 maximum = block_maximum(x);
  const int scale = scale_byte(maximum);
  return {QUANTIZE ? grid_values(x, scale) : x, maximum >= BF16_INFINITY ? 255 : scale, maximum == 0};
}
