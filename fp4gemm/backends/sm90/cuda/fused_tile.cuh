// A block that prepares its own TILE_TOKENS tokens in shared memory while its weights load. Each is
// normalised by the top scale of the block's own slice of K.
#pragma once
#include "dense_tile.cuh"

// A warp prepares a run of 32 octets, two steps of one token, at a time.
constexpr int TOKEN_RUNS = ceil_div(TOKEN_STEPS, 2), RUNS = TILE_TOKENS * TOKEN_RUNS;
constexpr int WARP_RUNS = ceil_div(RUNS, CONSUMER_WARPS);
// Then each token belongs to one warp, which can find its range alone.
constexpr bool WARPS_OWN_TOKENS = WARP_RUNS % TOKEN_RUNS == 0;

struct TokenMetadata {
  ScaleRange ranges[BLOCK_M];
  float factors[BLOCK_M];
  u8 lifts[BLOCK_M * BLOCKS];
};

static_assert(RING_BYTES + Reduction::BYTES + sizeof(TokenMetadata) == SHARED_BYTES, "geometry/ must agree");

DEVICE TokenMetadata& token_metadata() {
  return *(TokenMetadata*)(shared_memory + RING_BYTES + Reduction::BYTES);
}

DEVICE PreparedTokens own_tokens() {
  return {shared_memory, token_metadata().factors, token_metadata().lifts, BLOCK_M};
}

// Every thread calls this before the ring is made, whose barrier publishes it.
DEVICE void clear_token_ranges() {
  if (!WARPS_OWN_TOKENS && threadIdx.x < BLOCK_M) token_metadata().ranges[threadIdx.x] = {};
}

// One warp's share of the block's slice of its tokens.
struct WarpRuns {
  const u32 first_run;
  Octet loaded[WARP_RUNS] = {};

  DEVICE int token(int i) const {
    return WARPS_OWN_TOKENS ? first_run / TOKEN_RUNS + i / TOKEN_RUNS : (first_run + i) / TOKEN_RUNS;
  }
  DEVICE int octet(int i) const {
    return (WARPS_OWN_TOKENS ? i : first_run + i) % TOKEN_RUNS * 32 + lane_id();
  }
  DEVICE bool exists(int i) const { return RUNS % CONSUMER_WARPS == 0 || first_run + i < RUNS; }

  // `octet_at(token, k)` gives eight values. Tokens past the last repeat it, and k past the slice or K is
  // zero.
  template <typename OctetAt>
  DEVICE void load(int count, OctetAt octet_at) {
    UNROLL for (int i = 0; i < WARP_RUNS; i++) {
      const int k = block_first_step() * STEP + 8 * octet(i);
      const bool in_slice = TOKEN_STEPS % 2 == 0 || octet(i) < TOKEN_STEPS * 16;
      if (in_slice && (K == K_SPLITS * TOKEN_STEPS * STEP || k < K))
        loaded[i] = octet_at(min(token(i), count - 1), k);
    }
  }

  DEVICE void load(const u16* x, int count) {
    load(count, [&](i64 token, int k) { return as_octet(load_once<false>(x + token * K + k)); });
  }

  DEVICE void prepare() const {
    const PreparedTokens prepared = own_tokens();
    constexpr int TOGETHER = WARPS_OWN_TOKENS ? TOKEN_RUNS : 1;
    RoundedOctet x[WARP_RUNS];
    ScaleRange ranges[WARP_RUNS / TOGETHER];
    UNROLL for (int i = 0; i < WARP_RUNS; i++) ranges[i / TOGETHER].include(x[i] =
                                                                                round_activations(loaded[i]));
    UNROLL for (ScaleRange& range : ranges) range = range.across_warp();
    if constexpr (!WARPS_OWN_TOKENS) {
      UNROLL for (int i = 0; i < WARP_RUNS; i++) {
        if (!exists(i) || lane_id() != 0) continue;
        atomicMax(&token_metadata().ranges[token(i)].top, ranges[i].top);
        atomicMin(&token_metadata().ranges[token(i)].bottom, ranges[i].bottom);
      }
      sync_threads(1, 32 * CONSUMER_WARPS);
      UNROLL for (int i = 0; i < WARP_RUNS; i++) ranges[i] =
          token_metadata().ranges[min(token(i), BLOCK_M - 1)];
    }
    UNROLL for (int i = 0; i < WARP_RUNS; i++) {
      if (!exists(i)) break;
      if (octet(i) == 0) prepared.factors[token(i)] = ranges[i / TOGETHER].factor();
      prepared.write(token(i), octet(i), x[i], ranges[i / TOGETHER]);
    }
    bool any_wide = false;
    UNROLL for (const ScaleRange& range : ranges) any_wide |= range.is_wide();
    if (any_wide) {
      UNROLL for (int i = 0; i < WARP_RUNS; i++) {
        if (exists(i)) prepared.write_lift(token(i), octet(i), x[i], ranges[i / TOGETHER]);
      }
    }
    fence_async_proxy();
    sync_threads(1, 32 * CONSUMER_WARPS);
  }
};

// Multiplies the ring's next tile by the block's `count` tokens.
DEVICE Accumulators multiply_own_tokens(Ring& ring, const Weights& weights, const WarpColumns& columns,
                                        RowInfo rows, int count) {
  const PreparedTokens prepared = own_tokens();
  auto row_of = [](int token) { return token; };
  WarpTile tile{{}, weights, prepared, columns.strip, rows, columns.steps(), count, row_of};
  tile.compute<false>(ring, LaneFactors(prepared, count, row_of));
  return tile;
}
