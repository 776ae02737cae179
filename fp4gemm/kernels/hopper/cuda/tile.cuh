// One warp's 16 columns of a tile, from the K loop to true values.
//
// The K loop multiplies normalised operands. Results that involve a wide weight row or a wide token are then
// computed again at their true scale, on the bf16 tensor cores, straight from global memory.
#pragma once
#include "k_loop.cuh"

constexpr int FRAGMENTS = BLOCK_M / 8;

// One word for each token of a tile, spread over a warp's lanes.
struct PerToken {
  u32 words[ceil_div(BLOCK_M, 32)];

  // `word_of(token)` for the first `count` tokens, and zero for the rest.
  template <typename WordOf>
  DEVICE PerToken(int count, WordOf word_of) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 32); i++) {
      words[i] = 32 * i + lane_id() < count ? word_of(32 * i + lane_id()) : 0;
    }
  }

  // The word of the first or second of this lane's tokens in a fragment.
  DEVICE u32 of(int fragment, int second) const {
    return __shfl_sync(ALL_LANES, words[fragment / 4], fragment % 4 * 8 + lane_id() % 4 * 2 + second);
  }
  DEVICE float float_of(int fragment, int second) const { return __uint_as_float(of(fragment, second)); }
};

// `row_of(token)` is the staged row of one of the tile's `count` tokens.
template <typename RowOf>
struct WarpTile {
  const Weights& weights;
  const StagedTokens& staged;
  const i64 strip;
  const int warp, count;
  const RowOf row_of;
  const RowInfo rows;
  const PerToken factors;
  float sums[4 * FRAGMENTS] = {};

  // Starts the loads that `to_true_values` needs, so that the K loop hides them.
  DEVICE WarpTile(const Weights& weights, const StagedTokens& staged, i64 strip, int warp, int count,
                  RowOf row_of)
      : weights(weights),
        staged(staged),
        strip(strip),
        warp(warp),
        count(count),
        row_of(row_of),
        rows(weights.row_info(strip, warp % 2)),
        factors(count, [&](int token) { return load_u32(staged.factors + row_of(token)); }) {}

  DEVICE float4 fragment(int i) const {
    return {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
  }

  DEVICE void multiply(Ring& ring, int first_step) { KLoop<BLOCK_M>{ring, sums, warp, first_step}.run(); }

  // The same with the narrowest wgmma that holds the tile's tokens.
  template <int WIDTH = 8>
  DEVICE void multiply_narrowest(Ring& ring) {
    if constexpr (WIDTH >= BLOCK_M) {
      multiply(ring, 0);
    } else if (count <= WIDTH) {
      KLoop<WIDTH>{ring, sums, warp, 0}.run();
    } else {
      multiply_narrowest<WIDTH + (WIDTH < 16 ? 8 : WIDTH < 32 || WIDTH >= 128 ? 16 : 32)>(ring);
    }
  }

  // Where K is split, one part `repairs` a result and the others leave zero in its place.
  template <bool SKIP_UNUSED>
  DEVICE void to_true_values(bool repairs) {
    UNROLL for (int i = 0; i < FRAGMENTS; i++) {
      if (SKIP_UNUSED && i % 2 == 0 && 8 * i >= count) break;
      UNROLL for (int second = 0; second < 2; second++) {
        const float factor = FP8 ? factors.float_of(i, second) : 1;
        UNROLL for (int row = 0; row < 2; row++) {
          float& sum = sums[4 * i + 2 * row + second];
          sum = sum * rows.factor(row) * factor;
        }
      }
    }
    bool any_wide = rows.is_wide(0) || rows.is_wide(1);
    UNROLL for (u32 factor : factors.words) any_wide |= int(factor) < 0;
    if (__builtin_expect(__any_sync(ALL_LANES, any_wide), false)) repair_wide(repairs);
  }

  DEVICE void repair_wide(bool repairs) {
    ROLLED for (int i = 0; 8 * i < count; i++) {
      const int row = row_of(min(8 * i + lane_id() / 4, count - 1));
      const u32 wide_tokens = __ballot_sync(ALL_LANES, staged.factors[row] < 0);
      if (!wide_tokens && !__any_sync(ALL_LANES, rows.is_wide(0) || rows.is_wide(1))) continue;
      const float4 f = repairs ? exact_fragment(row) : float4{};
      const float exact[4] = {f.x, f.y, f.z, f.w};
      UNROLL for (int j = 0; j < 4; j++) {
        // Only these results change, so that no token's bits depend on its neighbours.
        const bool wide = rows.is_wide(j / 2) || wide_tokens >> 4 * (lane_id() % 4 * 2 + j % 2) & 1;
        UNROLL for (int other = 0; other < FRAGMENTS; other++) {
          if (wide && other == i) sums[4 * other + j] = exact[j];
        }
      }
    }
  }

  DEVICE float4 exact_fragment(int row) const {
    float4 sum = {};
    ROLLED for (int step = 0; step < STEPS; step++) {
      WeightStep w = load_weight_step<false>(weights.piece(strip, step), warp % 2);
      ROLLED for (int word = 0; word < 4; word++) {
        ExactWeights(w, rows, 0)
            .multiply<FP8 ? Type::bf16 : OPERAND>(sum, staged.read_exactly(row, step, word));
        // Shifting the words along keeps this rare path short, with no register indexed at run time.
        UNROLL for (Octet& codes : w.codes) codes = {{codes.pair[1], codes.pair[2], codes.pair[3]}};
      }
    }
    return sum;
  }
};
