// One warp's 16 columns of a tile, from the K loop to true values.
//
// The K loop multiplies normalised operands. A wide weight row makes its warpgroup take a slower loop, and
// the results of a wide token are computed again afterwards.
#pragma once
#include "wide_rows.cuh"
#include "wide_tokens.cuh"

// The wgmma widths for tiles with fewer than BLOCK_M tokens are 8, 16, 32, 64, 96, 128, 136, 144.
__host__ __device__ constexpr int next_width(int width) {
  return width + (width < 16 || width == 128 || width == 136 ? 8 : width < 32 || width > 128 ? 16 : 32);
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
  int first_token = lane_id() % 4 * 2;

  DEVICE static u32 load(const float* factor) { return FUSED ? __float_as_uint(*factor) : load_u32(factor); }

  template <typename RowOf>
  DEVICE LaneFactors(const PreparedTokens& prepared, int count, RowOf row_of) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 32); i++) {
      bits[i] = 32 * i + lane_id() < count ? load(prepared.factors + row_of(32 * i + lane_id())) : 0;
    }
  }

  // The same where each lane has its rows at hand.
  DEVICE LaneFactors(const PreparedTokens& prepared, int count, const int (&rows)[ceil_div(BLOCK_M, 32)]) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 32); i++) {
      bits[i] = 32 * i + lane_id() < count ? load(prepared.factors + rows[i]) : 0;
    }
  }

  // The factors of this lane's two tokens in a fragment.
  DEVICE float2 of(int fragment) const {
    const float spread = __uint_as_float(bits[fragment / 4]);
    const int source = fragment % 4 * 8 + first_token;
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
struct WarpTile : Accumulators {
  const Weights& weights;
  const PreparedTokens& prepared;
  const i64 strip;
  const RowInfo rows;
  const WarpSteps steps;
  const int count;
  const RowOf row_of;

  // Multiplies the ring's next tile. With NARROWEST, only as many tokens as hold its `count`.
  template <bool NARROWEST, typename Factors>
  DEVICE void compute(Ring& ring, const Factors& factors) {
    compute<NARROWEST>(ring, factors, any_in_warpgroup(rows.has_wide(), steps.warp),
                       [](const WarpTile&) { return false; });
  }

  // The same where it is known whether the warpgroup has a wide row. `is_done(tile)` is offered the
  // normalised products. If it needs no more, this stops there and returns true.
  template <bool NARROWEST, typename Factors, typename IsDone>
  DEVICE bool compute(Ring& ring, const Factors& factors, bool has_wide_rows, IsDone is_done) {
    if (!has_wide_rows) {
      multiply<NARROWEST ? 8 : BLOCK_M>(ring);
      if (is_done(*this)) return true;
      to_true_values(factors, NARROWEST ? count : BLOCK_M);
    }
    // One test for both rare paths, which also keeps their code behind the fast one's.
    if (__builtin_expect(__any_sync(ALL_LANES, has_wide_rows | factors.lane_has_wide()), false)) {
      if (has_wide_rows) multiply_wide_rows(ring);
      repair_wide_tokens();
    }
    return false;
  }

  template <int WIDTH>
  DEVICE void multiply(Ring& ring) {
    if constexpr (WIDTH >= BLOCK_M) {
      KLoop<BLOCK_M>{ring, acc, steps, rows}.run();
    } else if (count <= WIDTH) {
      KLoop<WIDTH>{ring, acc, steps, rows}.run();
    } else {
      multiply<next_width(WIDTH)>(ring);
    }
  }

  template <typename Factors>
  DEVICE void to_true_values(const Factors& factors, int width) {
    for_each_run(width, [&](int first, int end) {
      UNROLL for (int i = first; i < end; i++) {
        const float4 f = at_true_scale(acc + 4 * i, factors, i, rows.factors());
        acc[4 * i] = f.x, acc[4 * i + 1] = f.y, acc[4 * i + 2] = f.z, acc[4 * i + 3] = f.w;
      }
    });
  }

  DEVICE void multiply_wide_rows(Ring& ring) {
    LaneFactors factors(prepared, count, row_of);
    factors.first_token = unhoistable(factors.first_token);
    WideRowsLoop<LaneFactors>{ring, acc, steps.unhoistable(), rows, factors, count}.run();
  }

  DEVICE void repair_wide_tokens() {
    ROLLED for (int i = 0; 8 * i < count; i++) {
      const int row = row_of(min(8 * i + lane_id() / 4, count - 1));
      const u32 wide_tokens = __ballot_sync(ALL_LANES, prepared.factors[row] < 0);
      if (!wide_tokens) continue;
      const float4 f = exact_fragment(weights, strip, rows, steps.unhoistable(), prepared, row);
      const float exact[4] = {f.x, f.y, f.z, f.w};
      UNROLL for (int j = 0; j < 4; j++) {
        // Only these results change, so that no token's bits depend on its neighbours.
        const bool wide = wide_tokens >> 4 * (lane_id() % 4 * 2 + j % 2) & 1;
        UNROLL for (int other = 0; other < FRAGMENTS; other++) {
          if (wide && other == i) acc[4 * other + j] = exact[j];
        }
      }
    }
  }
};

template <typename RowOf>
WarpTile(Accumulators, Weights, PreparedTokens, i64, RowInfo, WarpSteps, int, RowOf) -> WarpTile<RowOf>;
