// The fourth MoE launch: the down GEMM and the weighted sum over each token's experts.
//
// A cluster owns 64 * GROUPS_N columns of the output, for all tokens, and its TURNS blocks take turns at the
// expert tiles, as do the TEAMS within a block. Each block adds its results into fp32 sums of its own, tile
// after tile, so their order is fixed and no [tokens x top_k, H] partials are written. At the end the cluster
// adds up its blocks' sums.
#include "sums.cuh"

struct Arguments {
  DownInputs in;
  float* sums;  // [N / 16][TURNS][tokens][16], unless they are in shared memory
  u16* y;
  i64 tokens;
};

constexpr int SUMS_START = METADATA_END + 8 * CONSUMER_WARPS;
static_assert(SUMS_START + TEAM_WARPS * SharedSums::QUADS * sizeof(float4) == SHARED_BYTES,
              "geometry/ must agree");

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

DEVICE int column_tile() { return blockIdx.x / TURNS; }

DEVICE auto warp_sums(const Arguments& args, int team_warp) {
  if constexpr (SHARED_TOKENS > 0) {
    return SharedSums{(float4*)(shared_memory + SUMS_START) + team_warp * SharedSums::QUADS};
  } else {
    return GlobalSums(args.sums, warp_column(column_tile(), team_warp), args.tokens);
  }
}

template <typename Sums>
DEVICE void add_tile(const DownInputs& in, Ring& ring, OrderedBarrier& order,
                     const EpilogueMetadata& metadata, const Sums& sums, bool in_range) {
  multiply_job(in, ring, order.warp, column_tile(), metadata, [&](int count, auto fragment_of) {
    const int wanted = in_range ? count : 0;
    auto addends_of = [&](int i) { return Addends(metadata, i, fragment_of(i)); };
    order.wait();
    for_each_run(count, [&](int first, int end) {
      if (8 * end <= wanted) {
        sums.add(first, end, addends_of, [](int, int) { return true; });
      } else {
        sums.add(first, end, addends_of, [&](int i, int j) { return metadata.first_token(i) + j < wanted; });
      }
    });
    order.arrive();
  });
}

// Writes 16 columns of y, for one team's share of the tokens.
template <typename Sums>
DEVICE void store_totals(const Sums& sums, u16* y, int tokens, int team) {
  constexpr int AT_ONCE = SHARED_TOKENS ? 1 : ceil_div(16, TURNS), STRIDE = 32 * TURNS * TEAMS;
  const int quads = 4 * tokens;
  ROLLED for (int first = (turn() * TEAMS + team) * 32 + lane_id(); first < quads;
              first += AT_ONCE * STRIDE) {
    float4 totals[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      UNROLL for (int block = 0; block < TURNS; block++) {
        totals[i] = totals[i] + sums.load(block, min(first + i * STRIDE, quads - 1));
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
    const auto sums = warp_sums(args, team_warp);
    for (int quad = team * 32 + lane_id(); in_range && quad < 4 * tokens; quad += 32 * TEAMS)
      sums.clear(quad);
    sync_threads(1, 32 * CONSUMER_WARPS);

    MetadataRing metadata{ring, team};
    ring.skip_tiles(team);
    pdl_wait();
    ROLLED for (int tile = turn() + team * TURNS; tile < tiles; tile += TURNS * TEAMS) {
      add_tile(args.in, ring, order, metadata.next(TEAMS), sums, in_range);
      // After this every stage up to here is released, so the next wait is under two laps early.
      if (TEAMS_LAP) sync_threads(2 + team, 32 * TEAM_WARPS);
      ring.skip_tiles(TEAMS - 1);
    }
    if (TURNS > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      sync_threads(1, 32 * CONSUMER_WARPS);
    }
    if (in_range) store_totals(sums, args.y + column, tokens, team);
    // A block's shared memory must outlast the others' loads from it.
    if (SHARED_TOKENS > 0 && TURNS > 1) cluster_arrive(), cluster_wait();
  }
}
