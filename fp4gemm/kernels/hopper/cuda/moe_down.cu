// The fourth MoE launch: the down GEMM and the weighted sum over each token's experts.
//
// A cluster owns 64 * GROUPS_N columns of the output, for all tokens, and its TURNS blocks take turns at the
// expert tiles, as do the TEAMS within a block. Each block adds its results into fp32 sums of its own, tile
// after tile, so their order is fixed and no [tokens x top_k, H] partials are written. At the end the cluster
// adds up its blocks' sums.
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

// What a tile's epilogue needs. A tile can be over sooner than a load, so this arrives with its first stage.
struct alignas(16) TileNotes {
  float factors[BLOCK_M];
  float weights[BLOCK_M];
  int tokens[BLOCK_M];
  RowInfo rows[TEAM_WARPS][8];
  ExpertTile tile;

  DEVICE static int first_token(int fragment) { return 8 * fragment + lane_id() % 4 * 2; }
  DEVICE float2 of(int fragment) const { return *(const float2*)(factors + first_token(fragment)); }

  DEVICE bool lane_has_wide() const {
    bool wide = false;
    UNROLL for (int first = 0; first < BLOCK_M; first += 32) {
      wide |= (first + lane_id() < tile.count) & (factors[min(first + lane_id(), BLOCK_M - 1)] < 0);
    }
    return wide;
  }
};

// The notes of every tile that the ring can touch, and of those whose epilogues may still be running.
constexpr int NOTES = ceil_div(STAGES, TILE_STAGES) + TEAMS;

static_assert(RING_BYTES + NOTES * sizeof(TileNotes) + 8 * MULTIPLYING_WARPS == SHARED_BYTES,
              "geometry.py must agree");

struct NotesRing {
  const Ring& ring;
  int slot;

  DEVICE TileNotes& next(int stride) {
    TileNotes& notes = shared_pointer<TileNotes>(ring.base + RING_BYTES)[slot];
    slot += slot + stride < NOTES ? stride : stride - NOTES;
    return notes;
  }
};

// Passes the right to add to 16 columns of the sums from team to team, in the order of their tiles.
struct Baton {
  const u32 barriers;
  const int warp;
  u32 phase = warp < TEAM_WARPS;

  DEVICE Baton(int warp)
      : barriers(shared_address(shared_memory) + RING_BYTES + NOTES * sizeof(TileNotes)), warp(warp) {
    if (TEAMS > 1 && warp < MULTIPLYING_WARPS && elect_one()) barrier_init(barriers + 8 * warp, 1);
  }

  DEVICE void take() {
    if (TEAMS > 1) barrier_wait(barriers + 8 * warp, phase);
    phase ^= 1;
  }

  DEVICE void pass() const {
    // Another lane may add to the same token next.
    __syncwarp();
    if (TEAMS > 1 && lane_id() == 0) barrier_arrive(barriers + 8 * ((warp + TEAM_WARPS) % MULTIPLYING_WARPS));
  }
};

DEVICE int turn() { return blockIdx.x % TURNS; }
DEVICE int first_strip() { return blockIdx.x / TURNS * 2 * GROUPS_N; }

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int i) { return i64(expert) * STRIPS + min(first_strip() + i, STRIPS - 1); }

DEVICE void load_tile_tokens(const Arguments& args, Ring& ring, ExpertTile tile, TileNotes& notes) {
  const int rows = max(round_up(tile.count, 8), 8), strip_bytes = 2 * STRIP_ROWS;
  const int info_bytes = min(STRIPS - first_strip(), 2 * GROUPS_N) * strip_bytes;
  const u32 filled = ring.filled(ring.slot);
  ring.wait_until_empty();
  notes.tile = tile;
  barrier_expect(filled, 3 * 4 * rows + info_bytes);
  auto copy = [&](void* to, const void* from, int bytes) {
    bulk_copy<false>(shared_address(to), from, bytes, filled);
  };
  copy(notes.rows, args.weights.rows + strip_of(tile.expert, 0) * STRIP_ROWS, info_bytes);
  copy(notes.factors, args.staged.factors + tile.first_row, 4 * rows);
  copy(notes.weights, args.schedule.row_weights + tile.first_row, 4 * rows);
  copy(notes.tokens, args.schedule.row_tokens + tile.first_row, 4 * rows);
  load_tokens(ring, args.staged, 0, tile.first_row, rows);
}

DEVICE void add_tile(const Arguments& args, Ring& ring, Baton& baton, int warp, const TileNotes& notes,
                     float* lane_sums, bool in_range) {
  ring.wait_until_filled();
  const int count = __shfl_sync(ALL_LANES, notes.tile.count, 0);
  const i64 strip = strip_of(notes.tile.expert, warp / 2);
  const BiasPair<BIAS> bias(args.bias, strip * STRIP_ROWS, warp % 2 * 16 + lane_id() / 4 * 2, STRIP_ROWS);
  const RowInfo rows = in_range ? notes.rows[warp][lane_id() / 4] : RowInfo{};
  auto row_of = [&](int token) { return notes.tile.first_row + token; };
  WarpTile tile{args.weights, args.staged, strip, rows, warp, count, row_of};
  tile.multiply_narrowest(ring);
  tile.to_true_values(notes, count);

  const int wanted = in_range ? count : 0;
  auto add_fragment = [&](int i, bool whole) {
    const int first = TileNotes::first_token(i);
    const float2 weight = *(const float2*)(notes.weights + first);
    const uint2 token = *(const uint2*)(notes.tokens + first);
    const float4 f = bias.added_to(tile.fragment(i));
    if (whole || first < wanted) add_to_global(lane_sums + 16 * u64(token.x), weight.x * f.x, weight.x * f.z);
    if (whole || first + 1 < wanted)
      add_to_global(lane_sums + 16 * u64(token.y), weight.y * f.y, weight.y * f.w);
  };
  baton.take();
  for_each_run(count, [&](int first, int end) {
    if (8 * end <= wanted) {
      UNROLL for (int i = first; i < end; i++) add_fragment(i, true);
    } else {
      UNROLL for (int i = first; i < end; i++) add_fragment(i, false);
    }
  });
  baton.pass();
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
      const uint2 packed = {pack_pair<DTYPE>(totals[i].x, totals[i].y),
                            pack_pair<DTYPE>(totals[i].z, totals[i].w)};
      if (quad < quads) *(uint2*)(y + i64(quad / 4) * N + quad % 4 * 4) = packed;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    moe_down(const __grid_constant__ Arguments args) {
  const int warp = warp_id(), tokens = args.tokens;
  Baton baton(warp);
  Ring ring(warp);

  if (warp >= MULTIPLYING_WARPS) {
    become_loader();
    // The same lane is elected each time, so it keeps its place in the rings.
    if (warp == MULTIPLYING_WARPS) {
      Pacer pacer;
      args.schedule.for_each_job<1, 1>(turn(), TURNS, [&](ExpertTile tile, int) {
        if (elect_one())
          load_weights(ring, pacer, args.weights, 0, [&](int i) { return strip_of(tile.expert, i); });
      });
    } else if (warp == MULTIPLYING_WARPS + 1) {
      NotesRing notes{ring, 0};
      args.schedule.for_each_job<1, 1>(turn(), TURNS, [&](ExpertTile tile, int) {
        wait_for_previous_kernel();
        if (elect_one()) load_tile_tokens(args, ring, tile, notes.next(1));
      });
    }
    __syncwarp();
    if (TURNS > 1) cluster_arrive_relaxed();
  } else {
    become_multiplier();
    const int team = u32(warp) / TEAM_WARPS, team_warp = u32(warp) % TEAM_WARPS,
              tiles = args.schedule.tile_count();
    const int column = (blockIdx.x / TURNS * TEAM_WARPS + team_warp) * 16;
    const bool in_range = column < N;
    float* column_sums = args.sums + i64(column) * TURNS * tokens;
    float* own_sums = column_sums + turn() * tokens * 16;
    for (int quad = team * 32 + lane_id(); in_range && quad < 4 * tokens; quad += 32 * TEAMS)
      __stcg((float4*)own_sums + quad, float4{});
    sync_threads(1, 32 * MULTIPLYING_WARPS);

    float* lane_sums = own_sums + lane_id() / 4 * 2;
    // Hiding how the pointer was made leaves one instruction for each token's address.
    asm("" : "+l"(lane_sums));
    NotesRing notes{ring, team};
    ring.skip_tiles(team);
    wait_for_previous_kernel();
    ROLLED for (int tile = turn() + team * TURNS; tile < tiles; tile += TURNS * TEAMS) {
      add_tile(args, ring, baton, team_warp, notes.next(TEAMS), lane_sums, in_range);
      ring.skip_tiles(TEAMS - 1);
    }
    if (TURNS > 1) {
      cluster_arrive(), cluster_wait();
    } else {
      sync_threads(1, 32 * MULTIPLYING_WARPS);
    }
    if (in_range) store_totals((const float4*)column_sums, args.y + column, tokens, team);
  }
}
