// The `split_k` route: one launch that quantises x and multiplies on wgmma, with K cut across a cluster.
//
// A block has TILE_TOKENS tokens, 64 * GROUPS_N columns and one of SPLITS slices of K. Many columns and short
// slices keep down the work that blocks repeat on x.
#include "fused_tile.cuh"

struct Arguments {
  Weights weights;
  const u16* x;
  const void* bias;
  u16* y;
  i64 tokens;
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
  clear_token_ranges();
  Ring ring(warp);
  tile_reduction().open();

  if (warp >= CONSUMER_WARPS) {
    Pacer pacer;
    if (warp == CONSUMER_WARPS && elect_one()) load_tile_weights(ring, pacer, args.weights, first_column);
  } else {
    const RowInfo rows = warp_row_info(args.weights, warp, first_column);
    const WarpColumns columns(args.bias, warp, first_column);
    runs.prepare();
    const Accumulators tile = multiply_own_tokens(ring, args.weights, columns, rows, count);
    columns.store(tile, args.y, first_token, first_token + count);
  }
}
