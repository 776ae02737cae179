// The second launch of `two_pass`: y = staged tokens x weights, on wgmma.
//
// A tile is BLOCK_M tokens x 64 * GROUPS_N columns. Weights start loading while the first launch still runs.
// With K whole, a block works through many tiles, and a pair of blocks can share its tokens (MULTICAST).
// With K split, among GROUPS_K warpgroups or the SPLITS blocks of a cluster, a block has one tile.
#include "output.cuh"
#include "tile.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_WARPS = 4 * GROUPS_N, CLUSTER_BLOCKS = SPLITS * MULTICAST;
constexpr int COLUMN_TILES = ceil_div(N, BLOCK_N* MULTICAST);
// Tiles are walked in bands of this many token tiles, so that the blocks running together share data in L2.
constexpr int BAND = 8;

using Sum = SplitSum<COLUMN_WARPS * FRAGMENTS, GROUPS_K, MULTIPLYING_WARPS>;

struct Arguments {
  Weights weights;
  StagedTokens staged;
  const void* bias;
  u16* y;
  i64 tokens;
};

// Calls `use(first token, first column)` for each tile of this block.
template <typename Use>
DEVICE void for_each_tile(int tokens, Use use) {
  const u32 token_tiles = ceil_div(tokens, BLOCK_M), first = blockIdx.x / CLUSTER_BLOCKS;
  if constexpr (Sum::PARTS > 1) {
    use(first / COLUMN_TILES * BLOCK_M, first % COLUMN_TILES * BLOCK_N);
  } else {
    ROLLED for (u32 tile = first; tile < token_tiles * COLUMN_TILES; tile += gridDim.x / CLUSTER_BLOCKS) {
      const u32 band = tile / (BAND * COLUMN_TILES), rest = tile % (BAND * COLUMN_TILES);
      const u32 height = min(BAND, token_tiles - band * BAND);
      use((band * BAND + rest % height) * BLOCK_M,
          (rest / height * MULTICAST + blockIdx.x % MULTICAST) * BLOCK_N);
    }
  }
}

// Columns past N multiply the last strip again, and are not stored.
DEVICE int strip_at(int column) {
  return N % (BLOCK_N * MULTICAST) ? min(column / STRIP_ROWS, STRIPS - 1) : column / STRIP_ROWS;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    gemm(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens, first_step = Sum::rank() * TILE_STAGES * STAGE_STEPS;
  const Sum sum{(float4*)(shared_memory + RING_BYTES)};
  Ring ring;
  Ring::open();
  sum.open();
  if (MULTICAST > 1) cluster_arrive_relaxed(), cluster_wait();

  if (warp >= MULTIPLYING_WARPS) {
    become_loader();
    if (warp == MULTIPLYING_WARPS && lane_id() == 0) {
      for_each_tile(tokens, [&](int, int column) {
        load_weights(ring, args.weights, first_step,
                     [&](int i) { return strip_at(column + i * STRIP_ROWS); });
      });
    } else if (warp == MULTIPLYING_WARPS + 1 && lane_id() == 0) {
      wait_for_previous_kernel();
      for_each_tile(tokens,
                    [&](int token, int) { load_tokens(ring, args.staged, first_step, token, BLOCK_M); });
    }
    __syncwarp();
    // Neither block of a pair may end while the other still writes to it.
    if (MULTICAST > 1) cluster_arrive_relaxed(), cluster_wait();
  } else {
    become_multiplier();
    const int column_warp = warp % COLUMN_WARPS, local_part = warp / COLUMN_WARPS;
    const bool first_part = Sum::rank() == 0 && local_part == 0;
    wait_for_previous_kernel();
    for_each_tile(tokens, [&](int first_token, int first_column) {
      const int column = first_column + 16 * column_warp;
      const BiasPair<BIAS> bias(args.bias, 0, column + lane_id() / 4 * 2, N);
      WarpTile tile(args.weights, args.staged, strip_at(column), warp, min(tokens - first_token, BLOCK_M),
                    [=](int token) { return first_token + token; });
      tile.multiply(ring, first_step);
      tile.template to_true_values<false>(first_part);

      sum.wait_until_open();
      UNROLL for (int i = 0; i < FRAGMENTS; i++) {
        if (Sum::PARTS == 1) {
          store_fragment(args.y, tokens, first_token + 8 * i, column, bias.added_to(tile.fragment(i)));
        } else {
          sum.put(i * COLUMN_WARPS + column_warp, local_part,
                  first_part ? bias.added_to(tile.fragment(i)) : tile.fragment(i));
        }
      }
      if (Sum::PARTS > 1) {
        sum.finish(warp, [&](int i, float4 f) {
          store_fragment(args.y, tokens, first_token + i / COLUMN_WARPS * 8,
                         first_column + i % COLUMN_WARPS * 16, f);
        });
      }
    });
    if (MULTICAST > 1) cluster_arrive_relaxed(), cluster_wait();
  }
}
