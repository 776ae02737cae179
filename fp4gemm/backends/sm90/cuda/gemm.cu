// The second launch of `two_pass`: y = prepared tokens x weights, on wgmma.
//
// A tile is BLOCK_M tokens x 64 * GROUPS_N columns. Weights start loading while the first launch still runs.
// With K whole, a block works through many tiles. With K split, among GROUPS_K warpgroups or the SPLITS
// blocks of a cluster, it has one.
#include "dense_tile.cuh"

// Tiles are walked in bands of this many token tiles, so that the blocks running together share data in L2.
constexpr int BAND = 8;

static_assert(RING_BYTES + Reduction::BYTES == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  Weights weights;
  PreparedTokens prepared;
  const void* bias;
  u16* y;
  i64 tokens;
};

// Calls `use(first token, first column)` for each tile of this block.
template <typename Use>
DEVICE void for_each_tile(int tokens, Use use) {
  const u32 token_tiles = ceil_div(tokens, BLOCK_M), first = blockIdx.x / SPLITS;
  if constexpr (Reduction::PARTS > 1) {
    use(first / COLUMN_TILES * BLOCK_M, first % COLUMN_TILES * BLOCK_N);
  } else {
    ROLLED for (u32 tile = first; tile < token_tiles * COLUMN_TILES; tile += gridDim.x) {
      const u32 band = tile / (BAND * COLUMN_TILES), rest = tile % (BAND * COLUMN_TILES);
      const u32 height = min(BAND, token_tiles - band * BAND);
      use((band * BAND + rest % height) * BLOCK_M, rest / height * BLOCK_N);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_gemm(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  Ring ring(warp);
  tile_reduction().open();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    if (warp == CONSUMER_WARPS && elect_one()) {
      Pacer pacer;
      for_each_tile(tokens, [&](int, int column) { load_tile_weights(ring, pacer, args.weights, column); });
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      pdl_wait();
      for_each_tile(tokens, [&](int token, int) {
        load_tokens(ring, args.prepared, block_first_step(), token, BLOCK_M);
      });
    }
  } else {
    consumer_setmaxnreg();
    for_each_tile(tokens, [&](int first_token, int first_column) {
      const WarpColumns columns(args.weights, args.bias, warp, first_column);
      const int count = min(tokens - first_token, BLOCK_M);
      auto row_of = [=](int token) { return first_token + token; };
      pdl_wait();
      const LaneFactors factors(args.prepared, count, row_of);
      WarpTile tile{args.weights, args.prepared, columns.strip, columns.rows,
                    warp,         count,         row_of,        block_first_step()};
      tile.multiply(ring);
      tile.to_true_values(factors, BLOCK_M, columns.is_first_part());
      columns.store(tile, args.y, first_token, tokens);
    });
  }
}
