// The fourth MoE launch: the down GEMM and the weighted sum over each token's experts.
//
// A cluster owns 64 * GROUPS_N columns of the output, for all tokens, and its TURNS blocks take turns at the
// expert tiles, as do the TEAMS within a block. Each block adds its results into fp32 sums of its own, tile
// after tile, so their order is fixed and no [tokens x top_k, H] partials are written. At the end the cluster
// adds up its blocks' sums. With JOINT_SUMS they take turns at one set instead, which takes less of L2.
#include "add_order.cuh"

struct Arguments {
  DownInputs inputs;
  float* sums;  // [N / 16][COPIES][tokens][16], unless they are in shared memory
  u16* y;
  i64 tokens;
};

constexpr int SUMS_END = ORDER_END + (SHARED_TOKENS ? TEAM_WARPS * SharedSums::QUADS * sizeof(float4) : 0);

static_assert(SUMS_END == SHARED_BYTES, "geometry/ must agree");

DEVICE int column_tile() { return blockIdx.x / TURNS; }

DEVICE auto warp_sums(const Arguments& args, int team_warp) {
  if constexpr (SHARED_TOKENS > 0) {
    return SharedSums{(float4*)(shared_memory + ORDER_END) + team_warp * SharedSums::QUADS};
  } else {
    return GlobalSums(args.sums, warp_column(column_tile(), team_warp), args.tokens);
  }
}

template <typename Order, typename Sums>
DEVICE void add_tile(const DownInputs& in, Ring& ring, Order& order, const EpilogueMetadata& metadata,
                     const Sums& sums, bool in_range) {
  ring.wait_until_full();
  multiply_job(
      in, ring, order.warp, column_tile(), metadata, [](const auto&) { return false; },
      [&](int count, auto fragment_of) {
        const int wanted = in_range ? count : 0;
        auto addends_of = [&](int i) { return Addends(metadata, i, fragment_of(i)); };
        order.wait();
        for_each_run(count, [&](int first, int end) {
          if (8 * end <= wanted) {
            sums.add(first, end, addends_of, [](int, int) { return true; });
          } else {
            sums.add(first, end, addends_of,
                     [&](int i, int j) { return metadata.first_token(i) + j < wanted; });
          }
        });
        order.arrive();
      });
}

// The cluster's consumers write its columns of y, eight to a thread, so that a warp writes whole cache lines.
DEVICE void store_totals(const Arguments& args) {
  constexpr int OCTETS = 2 * TEAM_WARPS, AT_ONCE = SHARED_TOKENS ? ceil_div(4, COPIES) : ceil_div(8, COPIES);
  constexpr int BLOCK_TOKENS = 32 * CONSUMER_WARPS / OCTETS, STRIDE = TURNS * BLOCK_TOKENS;
  const int octet = threadIdx.x % OCTETS, column = warp_column(column_tile(), 0) + 8 * octet,
            tokens = args.tokens;
  if (column >= N) return;
  const auto sums = warp_sums(args, octet / 2);
  ROLLED for (int first = turn() * BLOCK_TOKENS + threadIdx.x / OCTETS; first < tokens;
              first += AT_ONCE * STRIDE) {
    float4 totals[AT_ONCE][2] = {};
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int quad = 4 * min(first + i * STRIDE, tokens - 1) + octet % 2 * 2;
      UNROLL for (int j = 0; j < 2 * COPIES; j++) totals[i][j % 2] =
          totals[i][j % 2] + sums.load(j / 2, quad + j % 2);
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const int token = first + i * STRIDE;
      const uint2 low = pack_four<DTYPE>(totals[i][0]), high = pack_four<DTYPE>(totals[i][1]);
      if (token < tokens) *(uint4*)(args.y + i64(token) * N + column) = {low.x, low.y, high.x, high.y};
    }
  }
}

DEVICE void produce(const DownInputs& in, Ring& ring, int warp, int tiles) {
  JobWalk<1> jobs(in.schedule, tiles, 1, turn(), TURNS);
  if (warp == CONSUMER_WARPS) {
    Pacer pacer;
    jobs.for_each([&](ExpertTile tile, int) {
      const Job job{tile, u32(column_tile())};
      fill_job(ring, [&](int slot, int stage) { load_job_weights(in, ring, slot, stage, job); }, &pacer);
    });
  } else if (warp == CONSUMER_WARPS + 1) {
    MetadataRing metadata{ring, 0};
    ReadyRows ready{in.schedule.progress, K / 32 + (PREPARES ? 0 : 8)};
    if (!OVERLAP) pdl_wait();
    jobs.for_each([&](ExpertTile tile, int) {
      if (OVERLAP) ready.wait(tile.first_row, tile.count);
      EpilogueMetadata& own = metadata.next(1);
      const Job job{tile, u32(column_tile())};
      fill_job(ring, [&](int slot, int stage) { load_job_tokens(in, ring, slot, stage, job, own); });
    });
  } else if (JOINT_SUMS && warp == CONSUMER_WARPS + 2 && elect_one()) {
    BlockOrder::relay(tiles);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_moe_down(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  auto order = add_order(warp);
  Ring ring(warp);
  if (JOINT_SUMS) cluster_arrive_relaxed(), cluster_wait();
  const int tiles = args.inputs.schedule.tile_count();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    produce(args.inputs, ring, warp, tiles);
    __syncwarp();
    if (TURNS > 1) cluster_arrive_relaxed();
    if (OVERLAP) pdl_wait();  // so that the call ends with its last launch
  } else {
    consumer_setmaxnreg();
    const int team = u32(warp) / TEAM_WARPS, team_warp = u32(warp) % TEAM_WARPS;
    const bool in_range = warp_column(column_tile(), team_warp) < N;
    const auto sums = warp_sums(args, team_warp);
    if (in_range && turn() < COPIES) {
      for (int quad = team * 32 + lane_id(); quad < 4 * tokens; quad += 32 * TEAMS) sums.clear(quad);
    }
    sync_threads(1, 32 * CONSUMER_WARPS);

    MetadataRing metadata{ring, team};
    ring.skip_tiles(team);
    if (!OVERLAP) pdl_wait();
    ROLLED for (int tile = turn() + team * TURNS; tile < tiles; tile += TURNS * TEAMS) {
      add_tile(args.inputs, ring, order, metadata.next(TEAMS), sums, in_range);
      // After this every stage up to here is released, so the next wait is under two laps early.
      if (TEAMS_LAP) sync_threads(2 + team, 32 * TEAM_WARPS);
      ring.skip_tiles(TEAMS - 1);
    }
    if (TURNS > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      sync_threads(1, 32 * CONSUMER_WARPS);
    }
    store_totals(args);
    // A block's shared memory must outlast the others' loads from it.
    if (SHARED_TOKENS > 0 && TURNS > 1) cluster_arrive(), cluster_wait();
  }
}
