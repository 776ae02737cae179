// What the two down kernels share: an expert tile x 64 * GROUPS_N columns, up to its unweighted results.
#pragma once
#include "schedule.cuh"
#include "tile.cuh"

struct DownInputs {
  Weights weights;
  PreparedTokens prepared;
  Schedule schedule;
  const void* bias;
};

// What a tile's epilogue needs. A tile can be over sooner than a load, so this arrives with its first stage.
struct alignas(16) EpilogueMetadata {
  float factors[BLOCK_M];
  float weights[BLOCK_M];
  int tokens[BLOCK_M];
  RowInfo rows[TEAM_WARPS][8];
  ExpertTile tile;
  int column_tile;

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

// The metadata of every tile that the ring can touch, and of those whose epilogues may still be running.
constexpr int METADATA_SLOTS = ceil_div(STAGES, TILE_STAGES) + TEAMS;
constexpr int METADATA_END = RING_BYTES + METADATA_SLOTS * sizeof(EpilogueMetadata);

struct MetadataRing {
  const Ring& ring;
  int slot;

  DEVICE EpilogueMetadata& next(int stride) {
    EpilogueMetadata& metadata = shared_pointer<EpilogueMetadata>(ring.base + RING_BYTES)[slot];
    slot += slot + stride < METADATA_SLOTS ? stride : stride - METADATA_SLOTS;
    return metadata;
  }
};

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int column_tile, int i) {
  return i64(expert) * STRIPS + min(column_tile * 2 * GROUPS_N + i, STRIPS - 1);
}

// One thread loads it with the tile's first stage, whose barrier that is.
DEVICE void load_metadata(const DownInputs& in, ExpertTile tile, int rows, int column_tile,
                          EpilogueMetadata& metadata, u32 full_barrier) {
  const int info_bytes = min(STRIPS - column_tile * 2 * GROUPS_N, 2 * GROUPS_N) * 2 * STRIP_ROWS;
  metadata.tile = tile, metadata.column_tile = column_tile;
  barrier_expect(full_barrier, (DOWN_ROWS ? 1 : 3) * 4 * rows + info_bytes);
  auto copy = [&](void* to, const void* from, int bytes) {
    tma_load<false>(shared_address(to), from, bytes, full_barrier);
  };
  copy(metadata.rows, in.weights.rows + strip_of(tile.expert, column_tile, 0) * STRIP_ROWS, info_bytes);
  copy(metadata.factors, in.prepared.factors + tile.first_row, 4 * rows);
  if (!DOWN_ROWS) {
    copy(metadata.weights, in.schedule.row_weights + tile.first_row, 4 * rows);
    copy(metadata.tokens, in.schedule.row_tokens + tile.first_row, 4 * rows);
  }
}

// One thread loads a stage of a job's tokens, and the metadata with the first.
DEVICE void load_job_tokens(const DownInputs& in, const Ring& ring, int slot, int stage, const Job& job,
                            EpilogueMetadata& metadata) {
  const int rows = max(round_up(job.tile.count, 8), 8);
  if (stage == 0) load_metadata(in, job.tile, rows, job.column_tile, metadata, ring.full_barrier(slot));
  load_token_stage(ring, slot, in.prepared, stage * STAGE_STEPS, job.tile.first_row, rows);
}

DEVICE void load_job_weights(const DownInputs& in, const Ring& ring, int slot, int stage, const Job& job) {
  auto strips = [&](int i) { return strip_of(job.tile.expert, job.column_tile, i); };
  load_weight_stage(ring, slot, in.weights, stage * STAGE_STEPS, strips);
}

// One lane calls `load(slot, stage)` for each stage of a job. The whole warp waits for the ring: if one lane
// did, the rest would run ahead, and slow every shuffle and wait.
template <typename Load>
DEVICE void fill_job(Ring& ring, Load load, Pacer* pacer = nullptr) {
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    if (pacer) pacer->wait();
    const int slot = ring.next_empty();
    if (elect_one()) load(slot, stage);
  }
}

DEVICE int warp_column(int column_tile, int team_warp) { return (column_tile * TEAM_WARPS + team_warp) * 16; }

// Multiplies a warp's columns of the ring's next tile, once its first stage is full, and calls
// `finish(count, fragment_of)` with the results, unless `is_done(tile)` has made do with the normalised
// products.
template <typename IsDone, typename Finish>
DEVICE void multiply_job(const DownInputs& in, Ring& ring, int warp, int column_tile,
                         const EpilogueMetadata& metadata, IsDone is_done, Finish finish) {
  const int team_warp = u32(warp) % TEAM_WARPS;
  const int count = __shfl_sync(ALL_LANES, metadata.tile.count, 0);
  const i64 strip = strip_of(metadata.tile.expert, column_tile, team_warp / 2);
  const BiasPair<BIAS> bias(in.bias, strip * STRIP_ROWS, team_warp % 2 * 16 + lane_id() / 4 * 2, STRIP_ROWS);
  auto row_info = [&](int team_warp, int pair) {
    return warp_column(column_tile, team_warp) < N ? metadata.rows[team_warp][pair] : RowInfo{};
  };
  const RowInfo rows = row_info(team_warp, lane_id() / 4);
  // Each warp reads the whole warpgroup's flags, since tiles are too short to afford a barrier.
  const bool has_wide_rows =
      __any_sync(ALL_LANES, row_info(team_warp / 4 * 4 + lane_id() / 8, lane_id() % 8).has_wide());
  auto row_of = [&](int token) { return metadata.tile.first_row + token; };
  WarpTile tile{{}, in.weights, in.prepared, strip, rows, {u32(warp), 0}, count, row_of};
  if (tile.template compute<true>(ring, metadata, has_wide_rows, is_done)) return;
  finish(count, [&](int i) { return bias.added_to(tile.fragment(i)); });
}
