// The first launch of `per_slot`: split_k.cu for each slot, which is one token at one expert. Nothing is
// sorted.
//
// It stores the gate and up values in fp32, so that a block need not hold both. It keeps plain stream order,
// so the second launch can read the ids and its weights as soon as it starts.
#include "fused_tile.cuh"
#include "routing.cuh"

struct Arguments {
  Weights weights;
  const u16* x;
  const u8* bias;
  Routing routing;
  float* projected;  // [slots][N]
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_slot_gate_up(const __grid_constant__ Arguments args) {
  const u32 tile_index = blockIdx.x / SPLITS, slot = tile_index / COLUMN_TILES;
  const int first_column = tile_index % COLUMN_TILES * BLOCK_N, warp = warp_id();
  WarpRuns runs{u32(warp) * WARP_RUNS};
  const i64 id = args.routing.id_of(slot);
  if (warp < CONSUMER_WARPS) runs.load(args.x + i64(slot / TOP_K) * K, 1);
  clear_token_ranges();
  Ring ring(warp);
  const int expert = __shfl_sync(ALL_LANES, args.routing.expert_with(id), 0);
  if (expert < 0) return;
  const Weights weights = args.weights.of_expert(expert);
  tile_reduction().open();

  if (warp >= CONSUMER_WARPS) {
    Pacer pacer;
    if (elect_one()) load_tile_weights(ring, pacer, weights, first_column);
    __syncwarp();
    // Only now, so that the second launch's weights queue behind these.
    pdl_launch_dependents();
  } else {
    const RowInfo rows = warp_row_info(weights, warp, first_column);
    const WarpColumns columns(args.bias + i64(expert) * N * (BIAS == Type::fp32 ? 4 : 2), warp, first_column);
    runs.prepare();
    columns.store(multiply_own_tokens(ring, weights, columns, rows, 1), args.projected, slot, slot + 1);
  }
}
