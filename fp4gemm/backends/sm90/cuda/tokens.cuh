// Activations prepared as wgmma's second operand: how a token is written, and read back exactly. Uses
// OPERAND, and TOKEN_STEPS for the length of a row.
//
// A panel is 128 bytes of every token, in the K order of the weights' fragments and with wgmma's swizzle.
// Tiles therefore reach shared memory by plain copies. A step of 128 k is one panel in FP8, two in 16 bits.
//
// Times a power of two, an e2m1 value is an e5m2 value over 27 binades, and one of our e4m3 values is an e4m3
// value over 12. So in FP8 a token's top scale is normalised, and its factor undoes that. Blocks that would
// fall out of range are lifted into it.
// A token that the fast path would get wrong is wide: its factor is negative, and its lifts are recorded.
#pragma once
#include "weights.cuh"

constexpr bool E4M3 = OPERAND == Type::e4m3, FP8 = E4M3 || OPERAND == Type::e5m2;
// How many scales FP8 can hold in one token, and the power of two that the top one becomes.
constexpr int TOKEN_BINADES = E4M3 ? 12 : TOP_EXPONENT, NORMAL_POWER = E4M3 ? 11 : 13;
constexpr int PANELS_PER_STEP = FP8 ? 1 : 2, PANELS = TOKEN_STEPS * PANELS_PER_STEP;
constexpr int BLOCKS = TOKEN_STEPS * 4;
// Top scales between these cannot overflow or underflow fp32 on the fast path.
constexpr int LOWEST_TAME_SCALE = 127 - 60, HIGHEST_TAME_SCALE = 127 + 60;

// The largest and smallest scale among a token's non-zero blocks.
struct ScaleRange {
  int top = 0, bottom = 255;

  DEVICE void include(int scale) {
    top = max(top, scale);
    bottom = min(bottom, scale);
  }

  DEVICE void include(const RoundedOctet& x) {
    if (!x.is_zero) include(x.scale);
  }

  DEVICE ScaleRange across_warp() const {
    return {__reduce_max_sync(ALL_LANES, top), __reduce_min_sync(ALL_LANES, bottom)};
  }

  // Across each run of ROW_THREADS threads. If that is more than a warp, the whole block calls this.
  template <int ROW_THREADS>
  DEVICE ScaleRange across() const {
    constexpr u32 WARPS = ROW_THREADS / 32;
    const ScaleRange own = across_warp();
    if constexpr (WARPS == 1) return own;
    __shared__ int2 of_warp[32];
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = {own.top, own.bottom};
    __syncthreads();
    const int2 other = of_warp[threadIdx.x / ROW_THREADS * WARPS + min(lane_id(), WARPS - 1)];
    return ScaleRange{other.x, other.y}.across_warp();
  }

  // The scale that is normalised. It is at least 14, so that the factor is a normal number. MXFP8's scales
  // stop at 254, where its values can be 2^4 times their usual size.
  DEVICE int reference() const { return E4M3 && top == 254 ? top + 4 : max(top, 14); }

  // The binade of a block with that scale, from 1 if FP8 holds it.
  DEVICE int exponent(int scale) const { return min(scale - reference(), 0) + TOKEN_BINADES; }

  DEVICE bool is_wide() const {
    const bool empty = top < bottom, has_nan = top == 255;
    const bool too_small =
        FP8 ? top - bottom >= TOKEN_BINADES || top < LOWEST_TAME_SCALE : bottom < LOWEST_TAME_SCALE;
    return !empty && !has_nan && (too_small || top > HIGHEST_TAME_SCALE);
  }

  DEVICE float factor() const {
    const float magnitude =
        FP8 ? __uint_as_float(top == 255 ? NAN_BITS : (reference() - NORMAL_POWER) << 23) : 1;
    return is_wide() ? -magnitude : magnitude;
  }
};

// Block `lane % 4` of one step of a prepared token.
struct TokenStep {
  u32 words[8 * PANELS_PER_STEP] = {};
  int lift = 0;

  // Elements 8 * word to 8 * word + 7: bf16, or fp16 if the operand is.
  DEVICE Octet exactly(int word, float factor) const {
    if constexpr (FP8) {
      const float unlifted = ldexpf(fabsf(factor), -lift);
      const u32 first = words[2 * word], last = words[2 * word + 1];
      Octet x = E4M3 ? e4m3_to_fp16(first, last) : e5m2_to_fp16(first, last);
      UNROLL for (u32& pair : x.pair) {
        pair = pack_pair<Type::bf16>(to_float<Type::fp16>(pair) * unlifted,
                                     to_float<Type::fp16>(pair >> 16) * unlifted);
      }
      return x;
    } else {
      return {{words[4 * word], words[4 * word + 1], words[4 * word + 2], words[4 * word + 3]}};
    }
  }
};

struct PreparedTokens {
  u8* panels;      // [PANELS][rows][128]
  float* factors;  // [rows]
  u8* lifts;       // [rows][BLOCKS], in binades
  i64 rows;        // a multiple of 8

  DEVICE u8* panel(u32 index) const { return panels + u64(index * 128) * u32(rows); }
  DEVICE u8* chunk(u32 row, u32 step, u32 index) const {
    return panel(step * PANELS_PER_STEP + index / 8) + i64(row) * 128 + (index % 8 ^ row % 8) * 16;
  }

  DEVICE TokenStep read(int row, int step, float factor) const {
    TokenStep x;
    UNROLL for (int i = 0; i < 8 * PANELS_PER_STEP; i++) x.words[i] =
        ((const u32*)chunk(row, step, i))[lane_id() % 4];
    if (FP8 && factor < 0) x.lift = lifts[i64(row) * BLOCKS + step * 4 + lane_id() % 4];
    return x;
  }

  // Takes octet `index` of a row from each lane of a warp. Sixteen lanes hold a step.
  DEVICE void write(int row, u32 index, const RoundedOctet& x, ScaleRange range) const {
    if constexpr (FP8) {
      write_fp8(row, index, x.values, max(range.exponent(x.scale), 1));
    } else {
      write_16_bits(row, index, x.true_values());
    }
  }

  DEVICE void write_block_lift(int row, u32 block, int scale, ScaleRange range) const {
    lifts[i64(row) * BLOCKS + block] = max(1 - range.exponent(scale), 0);
  }

  // For a wide token, call this as well as `write`.
  DEVICE void write_lift(int row, u32 index, const RoundedOctet& x, ScaleRange range) const {
    if (FP8 && index % 4 == 0 && index / 4 < BLOCKS) write_block_lift(row, index / 4, x.scale, range);
  }

  DEVICE void write_fp8(int row, u32 index, const Octet& values, int exponent) const {
    // This product's bf16 exponent field is its FP8 one, so only that field's leading zeros have to go.
    Octet x = times(values, twice((exponent + (E4M3 ? 6 : 1)) << 7));
    UNROLL for (u32& pair : x.pair) pair = pair << (E4M3 ? 4 : 3) | (pair & 0x80008000);
    const u32 first = permute_bytes(x.pair[0], x.pair[1], 0x7531),
              last = permute_bytes(x.pair[2], x.pair[3], 0x7531);
    const u32 word = index % 4, block = index / 4 % 4, odd = block % 2;
    const u32 swapped = __shfl_xor_sync(ALL_LANES, odd ? first : last, 4);
    if (index / 16 >= TOKEN_STEPS) return;
    *(uint2*)(chunk(row, index / 16, 2 * word + odd) + block / 2 * 8) =
        odd ? uint2{swapped, last} : uint2{first, swapped};
  }

  // One word of a block, where the step's other blocks are not at hand to fill its chunks.
  DEVICE void scatter_16_bits(int row, u32 block, u32 word, const Octet& x) const {
    UNROLL for (int i = 0; i < 4; i++)((u32*)chunk(row, block / 4, 4 * word + i))[block % 4] = x.pair[i];
  }

  DEVICE void write_16_bits(int row, u32 index, Octet x) const {
    // A chunk takes one pair from each of the step's four blocks, which is a transpose among four lanes.
    const u32 word = index % 4, block = index / 4 % 4;
    UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
      UNROLL for (int i = 0; i < 4; i++) {
        if (i & bit) continue;
        const u32 swapped = __shfl_xor_sync(ALL_LANES, block & bit ? x.pair[i] : x.pair[i + bit], 4 * bit);
        x.pair[i] = block & bit ? swapped : x.pair[i];
        x.pair[i + bit] = block & bit ? x.pair[i + bit] : swapped;
      }
    }
    if (index / 16 < TOKEN_STEPS) *(Octet*)chunk(row, index / 16, 4 * word + block) = x;
  }
};

struct DenseTokens {
  const u16* values;

  DEVICE Octet load(int row, int octet) const {
    return as_octet(__ldcs((const uint4*)(values + i64(row) * K) + octet));
  }
};

// ROW_THREADS threads prepare a token. They hold all of it while they find its range.
template <int ROW_THREADS>
DEVICE void prepare_token(const DenseTokens& source, const PreparedTokens& prepared, int row) {
  constexpr int OCTETS = ceil_div(STEPS * 16, ROW_THREADS);
  const u32 thread = threadIdx.x % ROW_THREADS;
  Octet loaded[OCTETS] = {};
  UNROLL for (int i = 0; i < OCTETS; i++) {
    if ((i + 1) * ROW_THREADS <= K / 8 || i * ROW_THREADS + thread < K / 8)
      loaded[i] = source.load(row, i * ROW_THREADS + thread);
  }
  RoundedOctet x[OCTETS];
  ScaleRange range;
  UNROLL for (int i = 0; i < OCTETS; i++) range.include(x[i] = round_activations(loaded[i]));
  range = range.across<ROW_THREADS>();
  if (thread == 0) prepared.factors[row] = range.factor();
  UNROLL for (int i = 0; i < OCTETS; i++) prepared.write(row, i * ROW_THREADS + thread, x[i], range);
  if (range.is_wide()) {
    UNROLL for (int i = 0; i < OCTETS; i++) prepared.write_lift(row, i * ROW_THREADS + thread, x[i], range);
  }
}
