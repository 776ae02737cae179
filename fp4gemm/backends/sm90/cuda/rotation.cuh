// The Hadamard rotation of a block, with the bits of format/rotation.py. Uses ROTATE and DTYPE.
#pragma once
#include "config.h"

constexpr float ROTATION_FACTOR = 0.17677669529663687f;  // 1 / sqrt(32)

// Three butterflies lie within a lane's octet, and two cross the four lanes of its block.
DEVICE Octet rotated(Octet x) {
  if constexpr (ROTATE) {
    float v[8];
    UNROLL for (int i = 0; i < 8; i++) v[i] = to_float<DTYPE>(x.pair[i / 2] >> i % 2 * 16);
    UNROLL for (int distance = 1; distance < 8; distance *= 2) {
      UNROLL for (int i = 0; i < 8; i++) {
        if (i & distance) continue;
        const float low = v[i], high = v[i + distance];
        v[i] = low + high, v[i + distance] = low - high;
      }
    }
    UNROLL for (int lanes = 1; lanes < 4; lanes *= 2) {
      const float sign = threadIdx.x & lanes ? -1 : 1;
      UNROLL for (float& value : v) value = fmaf(value, sign, __shfl_xor_sync(ALL_LANES, value, lanes));
    }
    UNROLL for (int i = 0; i < 4; i++) {
      x.pair[i] = pack_pair<DTYPE>(v[2 * i] * ROTATION_FACTOR, v[2 * i + 1] * ROTATION_FACTOR);
    }
  }
  return x;
}
