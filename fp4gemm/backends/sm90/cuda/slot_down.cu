// The second launch of `per_slot`: the activation, the down GEMM, and the weighted sum over a token's slots.
//
// A cluster has one token and 64 * GROUPS_N columns, and each of its blocks takes TILE_TOKENS of the slots.
// Their intermediates are the block's tokens. Each slot's weights multiply them all, and only its own result
// is kept.
#include "activation.cuh"
#include "fused_tile.cuh"
#include "routing.cuh"

constexpr int SLOTS = TILE_TOKENS, PROJECTED = GATED ? 2 * K : K;

struct Arguments {
  Weights weights;
  const float* projected;
  const void* bias;
  Routing routing;
  u16* y;
};

// What a warp needs of a slot besides its weights, loaded before the wait.
struct SlotColumns {
  RowInfo rows;
  BiasPair<DOWN_BIAS> bias;
};

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_slot_down(const __grid_constant__ Arguments args) {
  const u32 tile_index = blockIdx.x / SPLITS, token = tile_index / COLUMN_TILES;
  const int first_column = tile_index % COLUMN_TILES * BLOCK_N, warp = warp_id();
  const int first_choice = Reduction::rank() * SLOTS, first_slot = token * TOP_K + first_choice;
  // Lane i holds slot i.
  const bool has_slot = lane_id() < min(SLOTS, TOP_K - first_choice);
  const int lane_expert = has_slot ? args.routing.expert_of(first_slot + lane_id()) : -1;
  const u32 lane_weight = has_slot ? load_bits<WEIGHTS>(args.routing.weights, first_slot + lane_id()) : 0;
  clear_token_ranges();
  Ring ring(warp);
  tile_reduction().open();
  const u32 live = __ballot_sync(ALL_LANES, lane_expert >= 0);
  auto expert_of = [&](int slot) { return __shfl_sync(ALL_LANES, lane_expert, slot); };

  if (warp >= CONSUMER_WARPS) {
    Pacer pacer;
    ROLLED for (int slot = 0; slot < SLOTS; slot++) {
      const Weights weights = args.weights.of_expert(expert_of(slot));
      if (live >> slot & 1 && elect_one()) load_tile_weights(ring, pacer, weights, first_column);
      __syncwarp();
    }
    return;
  }
  const WarpColumns columns(nullptr, warp, first_column);
  SlotColumns queue[SLOTS];
  UNROLL for (int slot = 0; slot < SLOTS; slot++) {
    const i64 expert = max(expert_of(slot), 0);
    queue[slot] = {warp_row_info(args.weights.of_expert(expert), warp, first_column),
                   {args.bias, expert * N, columns.column + lane_id() / 4 * 2, N}};
  }
  pdl_wait();
  WarpRuns runs{u32(warp) * WARP_RUNS};
  runs.load(SLOTS, [&](int slot, int k) {
    const bool is_live = live >> slot & 1;
    const float* from = args.projected + i64(is_live ? first_slot + slot : 0) * PROJECTED + k;
    const Octet values = activate([&](int at) { return *(const float4*)(from + at); }, K);
    return is_live ? values : Octet{};
  });
  runs.prepare();

  Accumulators total;
  UNROLL for (float& value : total.acc) value = 0;
  ROLLED for (int slot = 0; slot < SLOTS; slot++) {
    if (live >> slot & 1) {
      const Weights weights = args.weights.of_expert(expert_of(slot));
      float4 f = multiply_own_tokens(ring, weights, columns, queue[0].rows, SLOTS).fragment(0);
      if (columns.local_part == 0) f = queue[0].bias.added_to(f);
      const float weight = to_float<WEIGHTS>(__shfl_sync(ALL_LANES, lane_weight, slot));
      total.acc[0] += weight * __shfl_sync(ALL_LANES, slot % 2 ? f.y : f.x, slot / 2, 4);
      total.acc[2] += weight * __shfl_sync(ALL_LANES, slot % 2 ? f.w : f.z, slot / 2, 4);
    }
    UNROLL for (int i = 0; i + 1 < SLOTS; i++) queue[i] = queue[i + 1];
  }
  columns.store(total, args.y, token, token + 1);
}
