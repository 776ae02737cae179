// One warp's 16 columns of a tile, from the K loop to true values.
//
// The K loop multiplies normalised operands. Results that involve a wide weight row or a wide token are then
// computed again at their true scale, on the bf16 tensor cores, straight from global memory.
#pragma once
#include "k_loop.cuh"

constexpr int FRAGMENTS = BLOCK_M / 8;

// The wgmma widths for tiles with fewer than BLOCK_M tokens are 8, 16, 32, 64, 96, 128, 144.
__host__ __device__ constexpr int next_width(int width) {
  return width + (width < 16 ? 8 : width < 32 || width >= 128 ? 16 : 32);
}

// Calls `use(first, end)` for runs of fragments, up to the narrowest wgmma that holds `count` tokens. Work on
// a run overlaps, as it would not with a test before each fragment.
template <int FIRST = 0, typename Use>
DEVICE void for_each_run(int count, Use use) {
  constexpr int END = next_width(FIRST) < BLOCK_M ? next_width(FIRST) : BLOCK_M;
  use(FIRST / 8, END / 8);
  if constexpr (END < BLOCK_M) {
    if (count > END) for_each_run<END>(count, use);
  }
}

// A tile's token factors, spread over a warp's lanes. Load them before the K loop, which hides the wait.
struct LaneFactors {
  u32 bits[ceil_div(BLOCK_M, 32)];

  DEVICE static u32 load(const float* factor) { return FUSED ? __float_as_uint(*factor) : load_u32(factor); }

  template <typename RowOf>
  DEVICE LaneFactors(const PreparedTokens& prepared, int count, RowOf row_of) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 32); i++) {
      bits[i] = 32 * i + lane_id() < count ? load(prepared.factors + row_of(32 * i + lane_id())) : 0;
    }
  }

  // The factors of this lane's two tokens in a fragment.
  DEVICE float2 of(int fragment) const {
    const float spread = __uint_as_float(bits[fragment / 4]);
    const int source = fragment % 4 * 8 + lane_id() % 4 * 2;
    return {__shfl_sync(ALL_LANES, spread, source), __shfl_sync(ALL_LANES, spread, source + 1)};
  }

  DEVICE bool lane_has_wide() const {
    u32 all = 0;
    UNROLL for (u32 factor : bits) all |= factor;
    return all >> 31;
  }
};

// `row_of(token)` is the prepared row of one of the tile's `count` tokens.
template <typename RowOf>
struct WarpTile {
  const Weights& weights;
  const PreparedTokens& prepared;
  const i64 strip;
  const RowInfo rows;
  const int warp, count;
  const RowOf row_of;
  const int first_step = 0;
  float acc[4 * FRAGMENTS] = {};

  DEVICE float4 fragment(int i) const { return {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]}; }

  DEVICE void multiply(Ring& ring) { KLoop<BLOCK_M>{ring, acc, u32(warp), first_step}.run(); }

  // The same with the narrowest wgmma that holds the tile's tokens.
  template <int WIDTH = 8>
  DEVICE void multiply_narrowest(Ring& ring) {
    if constexpr (WIDTH >= BLOCK_M) {
      multiply(ring);
    } else if (count <= WIDTH) {
      KLoop<WIDTH>{ring, acc, u32(warp), 0}.run();
    } else {
      multiply_narrowest<next_width(WIDTH)>(ring);
    }
  }

  // Scales the first `width` tokens. Of the parts that share prepared rows, one `repairs` a result and the
  // others leave zero.
  template <typename Factors>
  DEVICE void to_true_values(const Factors& factors, int width, bool repairs = true) {
    const float2 row = {rows.factor(0), rows.factor(1)};
    for_each_run(width, [&](int first, int end) {
      UNROLL for (int i = first; i < end; i++) {
        const float2 token = FP8 ? factors.of(i) : float2{1, 1};
        // A token's factor is tame and goes first, so a row's may be any size.
        const float4 f = fragment(i);
        acc[4 * i] = f.x * token.x * row.x;
        acc[4 * i + 1] = f.y * token.y * row.x;
        acc[4 * i + 2] = f.z * token.x * row.y;
        acc[4 * i + 3] = f.w * token.y * row.y;
      }
    });
    const bool any_wide = __any_sync(ALL_LANES, rows.is_wide(0) | rows.is_wide(1) | factors.lane_has_wide());
    if (__builtin_expect(any_wide, false)) repair_wide(repairs);
  }

  DEVICE void repair_wide(bool repairs) {
    ROLLED for (int i = 0; 8 * i < count; i++) {
      const int row = row_of(min(8 * i + lane_id() / 4, count - 1));
      const u32 wide_tokens = __ballot_sync(ALL_LANES, prepared.factors[row] < 0);
      if (!wide_tokens && !__any_sync(ALL_LANES, rows.is_wide(0) || rows.is_wide(1))) continue;
      const float4 f = repairs ? exact_fragment(row) : float4{};
      const float exact[4] = {f.x, f.y, f.z, f.w};
      UNROLL for (int j = 0; j < 4; j++) {
        // Only these results change, so that no token's bits depend on its neighbours.
        const bool wide = rows.is_wide(j / 2) || wide_tokens >> 4 * (lane_id() % 4 * 2 + j % 2) & 1;
        UNROLL for (int other = 0; other < FRAGMENTS; other++) {
          if (wide && other == i) acc[4 * other + j] = exact[j];
        }
      }
    }
  }

  DEVICE float4 exact_fragment(int row) const {
    float4 sum = {};
    const int first = FUSED ? first_step : 0;
    ROLLED for (int step = first; step < min(first + TOKEN_STEPS, STEPS); step++) {
      WeightStep w = load_weight_step<false>(weights.piece(strip, step), warp % 2);
      ROLLED for (int word = 0; word < 4; word++) {
        ExactWeights(w, rows, 0)
            .multiply<FP8 ? Type::bf16 : OPERAND>(sum, prepared.read_exactly(row, step - first, word));
        // Shifting the words along keeps this rare path short, with no register indexed at run time.
        UNROLL for (Octet& codes : w.codes) codes = {{codes.pair[1], codes.pair[2], codes.pair[3]}};
      }
    }
    return sum;
  }
};

template <typename RowOf>
WarpTile(Weights, PreparedTokens, i64, RowInfo, int, int, RowOf, int = 0) -> WarpTile<RowOf>;
