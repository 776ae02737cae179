// Reads the prepared layout (../layout.py) and decodes it into MMA fragments. Uses N and K.
//
// Weights are the MMA's first operand, so a warp's fragment of y is 16 columns x 8 tokens. Lane 4g + t holds
// block t of weight rows 2g and 2g + 1, and a float4 of results: x and y are row 2g for tokens 2t and 2t + 1,
// z and w the same for row 2g + 1.
#pragma once
#include "rounding.cuh"

constexpr int STEP = 128, STEPS = ceil_div(K, STEP);
constexpr int STRIP_ROWS = 32, STRIPS = ceil_div(N, STRIP_ROWS);
constexpr int PIECE_CODE_BYTES = 2048, PIECE_BYTES = 2176;
constexpr int TOP_EXPONENT = 27, LOWEST_TOP = 14;

// Where a lane's bytes lie in a piece. Each half of a strip belongs to one warp.
DEVICE int codes_offset(int half, int row) { return half * 1024 + row * 512 + lane_id() * 16; }
DEVICE int exponents_offset(int half) { return PIECE_CODE_BYTES + half * 64 + lane_id() * 2; }

// What undoes the normalising of a top scale to 2^13.
constexpr int NORMAL_ROW_POWER = 13;
DEVICE float row_factor(u32 top) { return __uint_as_float((top - NORMAL_ROW_POWER) << 23); }

// The top scales and wide flags of a lane's two rows.
struct RowInfo {
  u32 bytes;

  DEVICE u32 top(int row) const { return bytes >> 16 * row & 255; }
  DEVICE bool has_wide() const { return bytes & 0xff00ff00; }
  DEVICE float2 factors() const { return {row_factor(top(0)), row_factor(top(1))}; }
  // A block's true scale, from the stored exponents of both rows.
  DEVICE u32 scale(int row, u32 exponents) const {
    return ((exponents >> 8 * row) + top(row) - TOP_EXPONENT) & 255;
  }
};

struct Weights {
  const u8* pieces;
  const u16* rows;

  // `strip` counts through all the matrices of a bank.
  DEVICE const u8* piece(i64 strip, int step) const { return pieces + (strip * STEPS + step) * PIECE_BYTES; }
  DEVICE Weights of_expert(i64 expert) const {
    return {piece(expert * STRIPS, 0), rows + expert * STRIPS * STRIP_ROWS};
  }
  DEVICE RowInfo row_info(i64 strip, int half) const {
    return {load_u32(rows + strip * STRIP_ROWS + half * 16 + lane_id() / 4 * 2)};
  }
};

// One step of a lane's two rows.
struct WeightStep {
  Octet codes[2] = {};
  u32 exponents = TOP_EXPONENT * 0x101;
};

template <bool EVICT_FIRST>
DEVICE WeightStep load_weight_step(const u8* piece, int half) {
  WeightStep w;
  w.exponents = load_u16(piece + exponents_offset(half));
  UNROLL for (int row = 0; row < 2; row++) w.codes[row] =
      as_octet(load_once<EVICT_FIRST>(piece + codes_offset(half, row)));
  return w;
}

// The same by plain loads, from any memory.
DEVICE WeightStep read_weight_step(const u8* piece, int half) {
  return {{*(const Octet*)(piece + codes_offset(half, 0)), *(const Octet*)(piece + codes_offset(half, 1))},
          *(const u16*)(piece + exponents_offset(half))};
}

// Eight bytes, one for each e2m1 magnitude.
struct ByteTable {
  u32 low, high;

  // Bytes for codes 0 to 3 or 4 to 7 of a word.
  DEVICE u32 magnitudes(u32 word, int part) const {
    // In assembly, or the compiler masks each part on its own.
    u32 indices;
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(indices) : "r"(word));
    // This dot product is the word's high half. A shift would use the ALU, which bounds decoding.
    return permute_bytes(low, high, part == 0 ? indices : __dp2a_lo(indices, 0x100u, 0u));
  }
  DEVICE u32 signed_bytes(u32 word, int part) const {
    return magnitudes(word, part) | (word << 4 * part & 0x80808080);
  }
};

// The magnitudes times 2^(exponent - 14) in e5m2, which is also fp16's high byte. Zero stays zero.
DEVICE ByteTable e5m2_table(u32 exponent) {
  return {exponent * 0x04040400 + 0x06040000, exponent * 0x04040404 + 0x0e0c0a08};
}

// The same in bf16.
struct Bf16Table {
  ByteTable high_bytes, low_bytes;

  DEVICE explicit Bf16Table(u32 exponent) {
    const u32 a = exponent * 0x00800000 + 0x38000000, b = exponent * 0x00800080 + 0x38c03880;
    const u32 c = b + 0x00800080, d = b + 0x01000100;
    high_bytes = {permute_bytes(a, b, 0x7531), permute_bytes(c, d, 0x7531)};
    low_bytes = {permute_bytes(a, b, 0x6420), permute_bytes(c, d, 0x6420)};
  }
};

DEVICE Octet decode_bf16(u32 word, const Bf16Table& table) {
  Octet values;
  UNROLL for (int part = 0; part < 2; part++) {
    const u32 high = table.high_bytes.signed_bytes(word, part), low = table.low_bytes.magnitudes(word, part);
    values.pair[2 * part] = permute_bytes(low, high, 0x5140);
    values.pair[2 * part + 1] = permute_bytes(low, high, 0x7362);
  }
  return values;
}

// Lane 4g + t's codes 2t and 2t + 1 of each of two words, as unscaled bf16 pairs. That is k's own order.
DEVICE uint2 decode_in_order(u32 first_word, u32 second_word) {
  const Bf16Table table(14);
  const u32 t = lane_id() % 4;
  const u32 codes = permute_bytes(first_word, second_word, 0x40 + 0x11 * t);
  const u32 signs = permute_bytes(first_word, second_word, t % 2 ? 0x7632 : 0x5410) * (t < 2 ? 1 : 16);
  const u32 high = table.high_bytes.magnitudes(codes, 0) | (signs & 0x80808080),
            low = table.low_bytes.magnitudes(codes, 0);
  return {permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)};
}

DEVICE Octet e5m2_to_fp16(u32 first_four, u32 last_four) {
  return {{permute_bytes(0, first_four, 0x5040), permute_bytes(0, first_four, 0x7060),
           permute_bytes(0, last_four, 0x5040), permute_bytes(0, last_four, 0x7060)}};
}

DEVICE Octet e4m3_to_fp16(u32 first_four, u32 last_four) {
  Octet x;
  UNROLL for (int i = 0; i < 4; i++) {
    const u16 two = (i < 2 ? first_four : last_four) >> i % 2 * 16;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x.pair[i]) : "h"(two));
  }
  return x;
}

// Eight k of a lane's two rows at their true scale, which bf16 holds whatever the row's range.
struct ExactWeights {
  Octet rows[2];

  DEVICE ExactWeights(const WeightStep& w, RowInfo info, int word) {
    const Bf16Table unscaled(14);
    UNROLL for (int row = 0; row < 2; row++) {
      rows[row] =
          times(decode_bf16(w.codes[row].pair[word], unscaled), scale_pair(info.scale(row, w.exponents)));
    }
  }

  // Adds the product with the same eight k of token `lane / 4`.
  template <Type TYPE>
  DEVICE void multiply(float4& sum, const Octet& x) const {
    if constexpr (TYPE == Type::fp16) {
      // An fp16 value is exactly the sum of two bf16 ones.
      Octet high, low;
      UNROLL for (int i = 0; i < 4; i++) {
        const float a = to_float<TYPE>(x.pair[i]), b = to_float<TYPE>(x.pair[i] >> 16);
        high.pair[i] = pack_pair<Type::bf16>(a, b);
        low.pair[i] = pack_pair<Type::bf16>(a - to_float<Type::bf16>(high.pair[i]),
                                            b - to_float<Type::bf16>(high.pair[i] >> 16));
      }
      multiply<Type::bf16>(sum, low);
      multiply<Type::bf16>(sum, high);
    } else {
      UNROLL for (int i = 0; i < 4; i += 2) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, "
            "%9}, {%0, %1, %2, %3};"
            : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
            : "r"(rows[0].pair[i]), "r"(rows[1].pair[i]), "r"(rows[0].pair[i + 1]), "r"(rows[1].pair[i + 1]),
              "r"(x.pair[i]), "r"(x.pair[i + 1]));
      }
    }
  }
};
