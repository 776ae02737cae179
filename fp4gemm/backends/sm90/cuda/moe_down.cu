// The fourth MoE launch: the down GEMM and the weighted sum over each token's experts.
//
// A cluster owns 64 * GROUPS_N columns of the output, for all tokens, and its TURNS blocks take turns at the
// expert tiles, as do the TEAMS within a block. Each block adds its results into fp32 sums of its own, tile
// after tile, so their order is fixed and no [tokens x top_k, H] partials are written. At the end the cluster
// adds up its blocks' sums.
#include "down_tile.cuh"

struct Arguments {
  DownInputs in;
  float* sums;  // [N / 16][TURNS][tokens][16]
  u16* y;
  i64 tokens;
};

static_assert(METADATA_END + 8 * CONSUMER_WARPS == SHARED_BYTES, "geometry/ must agree");

// Passes the right to add to 16 columns of the sums from team to team, in the order of their tiles.
struct OrderedBarrier {
  const u32 barriers;
  const int warp;
  u32 phase = warp < TEAM_WARPS;

  DEVICE OrderedBarrier(int warp) : barriers(shared_address(shared_memory) + METADATA_END), warp(warp) {
    if (TEAMS > 1 && warp < CONSUMER_WARPS && elect_one()) barrier_init(barriers + 8 * warp, 1);
  }

  DEVICE void wait() {
    if (TEAMS > 1) barrier_wait(barriers + 8 * warp, phase);
    phase ^= 1;
  }

  DEVICE void arrive() const {
    // Another lane may add to the same token next.
    __syncwarp();
    if (TEAMS > 1 && lane_id() == 0) barrier_arrive(barriers + 8 * ((warp + TEAM_WARPS) % CONSUMER_WARPS));
  }
};

DEVICE int turn() { return blockIdx.x % TURNS; }
DEVICE int column_tile() { return blockIdx.x / TURNS; }

// Calls `use(fragment, whole)` for the fragments that hold `count` tokens; `whole` if all its tokens are
// wanted.
template <typename Use>
DEVICE void for_each_fragment(int count, int wanted, Use use) {
  for_each_run(count, [&](int first, int end) {
    if (8 * end <= wanted) {
      UNROLL for (int i = first; i < end; i++) use(i, true);
    } else {
      UNROLL for (int i = first; i < end; i++) use(i, false);
    }
  });
}

DEVICE void add_tile(const DownInputs& in, Ring& ring, OrderedBarrier& order,
                     const EpilogueMetadata& metadata, float* lane_sums, bool in_range) {
  multiply_job(in, ring, order.warp, column_tile(), metadata, [&](int count, auto fragment_of) {
    const int wanted = in_range ? count : 0;
    order.wait();
    for_each_fragment(count, wanted, [&](int i, bool whole) {
      const int first = EpilogueMetadata::first_token(i);
      const float2 weight = *(const float2*)(metadata.weights + first);
      const uint2 token = *(const uint2*)(metadata.tokens + first);
      const float4 f = fragment_of(i);
      if (whole || first < wanted)
        add_to_global(lane_sums + 16 * u64(token.x), weight.x * f.x, weight.x * f.z);
      if (whole || first + 1 < wanted)
        add_to_global(lane_sums + 16 * u64(token.y), weight.y * f.y, weight.y * f.w);
    });
    order.arrive();
  });
}

// Writes 16 columns of y, for one team's share of the tokens.
DEVICE void store_totals(const float4* sums, u16* y, int tokens, int team) {
  constexpr int AT_ONCE = TURNS > 2 ? 2 : 8, STRIDE = 32 * TURNS * TEAMS;
  const int quads = 4 * tokens;
  ROLLED for (int first = (turn() * TEAMS + team) * 32 + lane_id(); first < quads;
              first += AT_ONCE * STRIDE) {
    float4 totals[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      UNROLL for (int block = 0; block < TURNS; block++) {
        totals[i] = totals[i] + __ldcg(sums + block * quads + min(first + i * STRIDE, quads - 1));
      }
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int quad = first + i * STRIDE;
      if (quad < quads) *(uint2*)(y + i64(quad / 4) * N + quad % 4 * 4) = pack_four<DTYPE>(totals[i]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_moe_down(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  OrderedBarrier order(warp);
  Ring ring(warp);

  if (warp >= CONSUMER_WARPS) {
    load_jobs(args.in, ring, warp, [&](auto use) {
      JobWalk<1>(args.in.schedule, 1, turn(), TURNS).for_each([&](ExpertTile tile, int) {
        use(tile, column_tile());
      });
    });
    __syncwarp();
    if (TURNS > 1) cluster_arrive_relaxed();
  } else {
    consumer_setmaxnreg();
    const int team = u32(warp) / TEAM_WARPS, team_warp = u32(warp) % TEAM_WARPS,
              tiles = args.in.schedule.tile_count();
    const int column = warp_column(column_tile(), team_warp);
    const bool in_range = column < N;
    float* column_sums = args.sums + i64(column) * TURNS * tokens;
    float* own_sums = column_sums + turn() * tokens * 16;
    for (int quad = team * 32 + lane_id(); in_range && quad < 4 * tokens; quad += 32 * TEAMS)
      __stcg((float4*)own_sums + quad, float4{});
    sync_threads(1, 32 * CONSUMER_WARPS);

    float* lane_sums = own_sums + lane_id() / 4 * 2;
    // Hiding how the pointer was made leaves one instruction for each token's address.
    asm("" : "+l"(lane_sums));
    MetadataRing metadata{ring, team};
    ring.skip_tiles(team);
    pdl_wait();
    ROLLED for (int tile = turn() + team * TURNS; tile < tiles; tile += TURNS * TEAMS) {
      add_tile(args.in, ring, order, metadata.next(TEAMS), lane_sums, in_range);
      ring.skip_tiles(TEAMS - 1);
    }
    if (TURNS > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      sync_threads(1, 32 * CONSUMER_WARPS);
    }
    if (in_range) store_totals((const float4*)column_sums, args.y + column, tokens, team);
  }
}
