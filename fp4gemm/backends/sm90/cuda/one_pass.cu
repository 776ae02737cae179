// The `one_pass` route: y = x * weights on wgmma, with unquantised bf16 x read by TMA where it lies.
//
// Its tiles are those of gemm.cu. Decoding weights in k's own order takes half as long again, and saves a
// copy of x.
#include "dense_tile.cuh"

static_assert(RING_BYTES + Reduction::BYTES == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  TensorMap x;
  Weights weights;
  const void* bias;
  u16* y;
  i64 tokens;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_one_pass(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  Ring ring(warp);
  tile_reduction().open();
  pdl_wait();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    if (warp == CONSUMER_WARPS && elect_one()) {
      Pacer pacer;
      for_each_tile(tokens,
                    [&](Corner corner) { load_tile_weights(ring, pacer, args.weights, corner.column); });
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      for_each_tile(tokens,
                    [&](Corner corner) { load_tokens(ring, args.x, block_first_step(), corner.token); });
    }
  } else {
    consumer_setmaxnreg();
    compute_tiles(args.weights, args.bias, args.y, tokens, warp,
                  [&](const WarpColumns& columns, RowInfo rows, int) {
                    Accumulators tile;
                    KLoop<BLOCK_M>{ring, tile.acc, columns.steps(), rows}.run();
                    return tile;
                  });
  }
}
