// The second launch of `two_pass`: y = prepared tokens x weights, on wgmma.
//
// A tile is BLOCK_M tokens x 64 * GROUPS_N columns. Weights start loading while the first launch still runs.
// With K whole, a block works through many tiles. With K split, among GROUPS_K warpgroups or the SPLITS
// blocks of a cluster, it has one.
#include "dense_tile.cuh"

static_assert(RING_BYTES + Reduction::BYTES == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  Weights weights;
  PreparedTokens prepared;
  const void* bias;
  u16* y;
  i64 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_gemm(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  Ring ring(warp);
  tile_reduction().open();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    if (warp == CONSUMER_WARPS && elect_one()) {
      Pacer pacer;
      TileWalk<BLOCK_M>{tokens}.for_each(
          [&](Corner corner) { load_tile_weights(ring, pacer, args.weights, corner.column); });
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      pdl_wait();
      TileWalk<BLOCK_M>{tokens}.for_each([&](Corner corner) {
        load_tokens(ring, args.prepared, block_first_step(), corner.token, BLOCK_M);
      });
    }
  } else {
    consumer_setmaxnreg();
    const TileWalk<BLOCK_M> walk{tokens};
    compute_tiles(args.weights, args.bias, args.y, walk, warp, first_row_info(args.weights, warp, walk),
                  [&](const WarpColumns& columns, RowInfo rows, int first_token) {
                    const int count = min(tokens - first_token, BLOCK_M);
                    auto row_of = [=](int token) { return first_token + token; };
                    pdl_wait();
                    const LaneFactors factors(args.prepared, count, row_of);
                    WarpTile tile{{},   args.weights,    args.prepared, columns.strip,
                                  rows, columns.steps(), count,         row_of};
                    tile.compute<false>(ring, factors);
                    return Accumulators(tile);
                  });
  }
}
