// The `split_k` route: one launch that quantises x and multiplies on wgmma, with K cut across a cluster.
//
// A block has TILE_TOKENS tokens, 64 * GROUPS_N columns and one of SPLITS slices of K. While its weights
// load, its consumer warps prepare their slice of x in shared memory, normalised by that slice's own top
// scale. Many columns and short slices keep down the work that blocks repeat on x.
#include "dense_tile.cuh"

// A warp prepares a run of 32 octets, two steps of one token, at a time.
constexpr int TOKEN_RUNS = ceil_div(TOKEN_STEPS, 2), RUNS = TILE_TOKENS * TOKEN_RUNS;
constexpr int WARP_RUNS = ceil_div(RUNS, CONSUMER_WARPS);
// Then each token belongs to one warp, which can find its range alone.
constexpr bool WARPS_OWN_TOKENS = WARP_RUNS % TOKEN_RUNS == 0;

struct Arguments {
  Weights weights;
  const u16* x;
  const void* bias;
  u16* y;
  i64 tokens;
};

struct TokenMetadata {
  ScaleRange ranges[BLOCK_M];
  float factors[BLOCK_M];
  u8 lifts[BLOCK_M * BLOCKS];
};

static_assert(RING_BYTES + Reduction::BYTES + sizeof(TokenMetadata) == SHARED_BYTES, "geometry/ must agree");

DEVICE TokenMetadata& token_metadata() {
  return *(TokenMetadata*)(shared_memory + RING_BYTES + Reduction::BYTES);
}

// One warp's share of the block's slice of x.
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

  // Tokens past the last repeat it, and k past the slice or past K is zero.
  DEVICE void load(const u16* x, int count) {
    UNROLL for (int i = 0; i < WARP_RUNS; i++) {
      const int k = block_first_step() * STEP + 8 * octet(i);
      const bool in_slice = TOKEN_STEPS % 2 == 0 || octet(i) < TOKEN_STEPS * 16;
      if (in_slice && (K == SPLITS * TOKEN_STEPS * STEP || k < K)) {
        loaded[i] = as_octet(load_once<false>(x + i64(min(token(i), count - 1)) * K + k));
      }
    }
  }

  DEVICE void prepare(const PreparedTokens& prepared) const {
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

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_split_k(const __grid_constant__ Arguments args) {
  const u32 tile_index = blockIdx.x / SPLITS;
  const int first_token = tile_index / COLUMN_TILES * TILE_TOKENS,
            first_column = tile_index % COLUMN_TILES * BLOCK_N;
  const int warp = warp_id(), count = min(int(args.tokens) - first_token, TILE_TOKENS);
  WarpRuns runs{u32(warp) * WARP_RUNS};
  pdl_wait();
  if (warp < CONSUMER_WARPS) runs.load(args.x + i64(first_token) * K, count);
  if (!WARPS_OWN_TOKENS && threadIdx.x < BLOCK_M) token_metadata().ranges[threadIdx.x] = {};
  Ring ring(warp);
  tile_reduction().open();

  if (warp >= CONSUMER_WARPS) {
    Pacer pacer;
    if (warp == CONSUMER_WARPS && elect_one()) load_tile_weights(ring, pacer, args.weights, first_column);
  } else {
    const RowInfo rows = warp_row_info(args.weights, warp, first_column);
    const WarpColumns columns(args.bias, warp, first_column);
    const PreparedTokens prepared{shared_memory, token_metadata().factors, token_metadata().lifts, BLOCK_M};
    runs.prepare(prepared);
    auto row_of = [](int token) { return token; };
    WarpTile tile{{}, args.weights, prepared, columns.strip, rows, columns.steps(), count, row_of};
    tile.compute<false>(ring, LaneFactors(prepared, count, row_of));
    columns.store(tile, args.y, first_token, first_token + count);
  }
}
