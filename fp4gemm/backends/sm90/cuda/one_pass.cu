// The `one_pass` route: y = x * weights on wgmma, with unquantised bf16 x read by TMA where it lies.
//
// Its tiles are those of gemm.cu. Decoding weights in k's own order takes half as long again, and saves a
// copy of x.
#include "dense_tile.cuh"

static_assert(RING_BYTES + Reduction::BYTES == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  TensorMap x, narrow_x;
  Weights weights;
  const void* bias;
  u16* y;
  i64 tokens, narrow_columns;
};

template <int WIDTH>
DEVICE void load_x(const Arguments& args, Ring& ring, TileWalk<WIDTH>& walk) {
  walk.for_each([&](Corner corner) {
    load_tokens<WIDTH>(ring, WIDTH < BLOCK_M ? args.narrow_x : args.x, block_first_step(), corner.token);
  });
}

template <int WIDTH>
DEVICE void multiply(const Arguments& args, Ring& ring, TileWalk<WIDTH> walk, int warp, RowInfo first) {
  compute_tiles(args.weights, args.bias, args.y, walk, warp, first,
                [&](const WarpColumns& columns, RowInfo rows, int) {
                  Accumulators tile;
                  KLoop<WIDTH>{ring, tile.acc, columns.steps(), rows}.run();
                  return tile;
                });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_one_pass(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  Ring ring(warp);
  tile_reduction().open();
  pdl_wait();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    if (warp == CONSUMER_WARPS && elect_one()) {
      Pacer pacer;
      TwoWidths(args.tokens, args.narrow_columns).for_each_walk([&](auto& walk) {
        walk.for_each([&](Corner corner) { load_tile_weights(ring, pacer, args.weights, corner.column); });
      });
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      TwoWidths(args.tokens, args.narrow_columns).for_each_walk([&](auto& walk) {
        load_x(args, ring, walk);
      });
    }
  } else {
    consumer_setmaxnreg();
    const TwoWidths walks(args.tokens, args.narrow_columns);
    const RowInfo narrow_rows =
        walks.has_narrow() ? first_row_info(args.weights, warp, walks.narrow) : RowInfo{};
    if (walks.has_wide()) {
      multiply(args, ring, walks.wide, warp, first_row_info(args.weights, warp, walks.wide));
    }
    if (walks.has_narrow()) multiply(args, ring, walks.narrow, warp, narrow_rows);
  }
}
