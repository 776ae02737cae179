// The fourth MoE launch: the down GEMM and the weighted sum over each token's experts.
//
// A cluster owns 64 * GROUPS_N columns of the output, for all tokens, and its TURNS blocks take turns at the
// expert tiles. Each warp adds its results into fp32 sums that no other warp touches, so their order is fixed
// and no [tokens x top_k, H] partials are written. At the end the cluster adds up its blocks' sums.
#include "schedule.cuh"
#include "tile.cuh"

struct Arguments {
  Weights weights;
  StagedTokens staged;
  Schedule schedule;
  const void* bias;
  float* sums;  // [N / 16][TURNS][tokens][16]
  u16* y;
  i64 tokens;
};

DEVICE int turn() { return blockIdx.x % TURNS; }

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int i) {
  return i64(expert) * STRIPS + min(int(blockIdx.x / TURNS) * 2 * GROUPS_N + i, STRIPS - 1);
}

DEVICE void add_tile(const Arguments& args, Ring& ring, int warp, ExpertTile job, float* sums,
                     bool in_range) {
  const i64 strip = strip_of(job.expert, warp / 2);
  const BiasPair<BIAS> bias(args.bias, strip * STRIP_ROWS, warp % 2 * 16 + lane_id() / 4 * 2, STRIP_ROWS);
  const PerToken tokens(job.count,
                        [&](int i) { return load_u32(args.schedule.row_tokens + job.first_row + i); });
  const PerToken weights(job.count,
                         [&](int i) { return load_u32(args.schedule.row_weights + job.first_row + i); });
  WarpTile tile(args.weights, args.staged, strip, warp, job.count,
                [&](int token) { return job.first_row + token; });
  tile.multiply_narrowest(ring);
  tile.template to_true_values<true>(true);

  const int wanted = in_range ? job.count - lane_id() % 4 * 2 : 0;
  UNROLL for (int i = 0; i < FRAGMENTS; i++) {
    if (8 * i >= job.count) break;
    const float4 f = bias.added_to(tile.fragment(i));
    UNROLL for (int second = 0; second < 2; second++) {
      const float weight = weights.float_of(i, second);
      float* at = sums + tokens.of(i, second) * 16 + lane_id() / 4 * 2;
      if (8 * i + second < wanted)
        add_to_global(at, weight * (second ? f.y : f.x), weight * (second ? f.w : f.z));
    }
  }
  // Another lane may add to the same token next.
  __syncwarp();
}

// Writes 16 columns of y, for this block's share of the tokens.
DEVICE void store_totals(const float4* sums, u16* y, int tokens) {
  constexpr int AT_ONCE = TURNS > 2 ? 2 : 8;
  const int quads = 4 * tokens;
  ROLLED for (int first = turn() * 32 + lane_id(); first < quads; first += AT_ONCE * TURNS * 32) {
    float4 totals[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      UNROLL for (int block = 0; block < TURNS; block++) {
        const float4 f = __ldcg(sums + block * quads + min(first + i * TURNS * 32, quads - 1));
        totals[i] = {totals[i].x + f.x, totals[i].y + f.y, totals[i].z + f.z, totals[i].w + f.w};
      }
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int quad = first + i * TURNS * 32;
      const uint2 packed = {pack_pair<DTYPE>(totals[i].x, totals[i].y),
                            pack_pair<DTYPE>(totals[i].z, totals[i].w)};
      if (quad < quads) *(uint2*)(y + i64(quad / 4) * N + quad % 4 * 4) = packed;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    moe_down(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  auto for_each_tile = [&](auto use) {
    args.schedule.for_each_job<1>(turn(), TURNS, [&](ExpertTile job, int) { use(job); });
  };
  Ring ring;
  Ring::open();

  if (warp >= MULTIPLYING_WARPS) {
    become_loader();
    if (warp == MULTIPLYING_WARPS && lane_id() == 0) {
      for_each_tile([&](ExpertTile job) {
        // A tile can be over sooner than a load from memory, so its row scales are fetched well ahead.
        UNROLL for (int i = 0; i < 2 * GROUPS_N; i++)
            prefetch_to_l2(args.weights.rows + strip_of(job.expert, i) * STRIP_ROWS);
        load_weights(ring, args.weights, 0, [&](int i) { return strip_of(job.expert, i); });
      });
    } else if (warp == MULTIPLYING_WARPS + 1 && lane_id() == 0) {
      wait_for_previous_kernel();
      for_each_tile([&](ExpertTile job) {
        load_tokens(ring, args.staged, 0, job.first_row, max(round_up(job.count, 8), 8));
      });
    }
    __syncwarp();
    if (TURNS > 1) cluster_arrive_relaxed();
  } else {
    become_multiplier();
    const int column = (blockIdx.x / TURNS * MULTIPLYING_WARPS + warp) * 16;
    const bool in_range = column < N;
    float* column_sums = args.sums + i64(column) * TURNS * tokens;
    float* own_sums = column_sums + turn() * tokens * 16;
    for (int quad = lane_id(); in_range && quad < 4 * tokens; quad += 32)
      __stcg((float4*)own_sums + quad, float4{});
    __syncwarp();

    wait_for_previous_kernel();
    for_each_tile([&](ExpertTile job) { add_tile(args, ring, warp, job, own_sums, in_range); });
    if (TURNS > 1) cluster_arrive(), cluster_wait();
    if (in_range) store_totals((const float4*)column_sums, args.y + column, tokens);
  }
}
