// What the two down kernels share: an expert tile x 64 * GROUPS_N columns, up to its unweighted results.
#pragma once
#include "schedule.cuh"
#include "tile.cuh"

struct DownInputs {
  Weights weights;
  StagedTokens staged;
  Schedule schedule;
  const void* bias;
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
constexpr int NOTES_END = RING_BYTES + NOTES * sizeof(TileNotes);

struct NotesRing {
  const Ring& ring;
  int slot;

  DEVICE TileNotes& next(int stride) {
    TileNotes& notes = shared_pointer<TileNotes>(ring.base + RING_BYTES)[slot];
    slot += slot + stride < NOTES ? stride : stride - NOTES;
    return notes;
  }
};

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int column_tile, int i) {
  return i64(expert) * STRIPS + min(column_tile * 2 * GROUPS_N + i, STRIPS - 1);
}

DEVICE void load_tile_tokens(const DownInputs& in, Ring& ring, ExpertTile tile, int column_tile,
                             TileNotes& notes) {
  const int rows = max(round_up(tile.count, 8), 8), strip_bytes = 2 * STRIP_ROWS;
  const int info_bytes = min(STRIPS - column_tile * 2 * GROUPS_N, 2 * GROUPS_N) * strip_bytes;
  const u32 filled = ring.filled(ring.slot);
  ring.wait_until_empty();
  notes.tile = tile;
  barrier_expect(filled, 3 * 4 * rows + info_bytes);
  auto copy = [&](void* to, const void* from, int bytes) {
    bulk_copy<false>(shared_address(to), from, bytes, filled);
  };
  copy(notes.rows, in.weights.rows + strip_of(tile.expert, column_tile, 0) * STRIP_ROWS, info_bytes);
  copy(notes.factors, in.staged.factors + tile.first_row, 4 * rows);
  copy(notes.weights, in.schedule.row_weights + tile.first_row, 4 * rows);
  copy(notes.tokens, in.schedule.row_tokens + tile.first_row, 4 * rows);
  load_tokens(ring, in.staged, 0, tile.first_row, rows);
}

// The loading warps' work. `for_each_job(use)` calls `use(tile, column tile)` for each job of the block.
template <typename ForEachJob>
DEVICE void load_jobs(const DownInputs& in, Ring& ring, int warp, ForEachJob for_each_job) {
  become_loader();
  // The same lane is elected each time, so it keeps its place in the rings.
  if (warp == MULTIPLYING_WARPS) {
    Pacer pacer;
    for_each_job([&](ExpertTile tile, int column_tile) {
      if (elect_one())
        load_weights(ring, pacer, in.weights, 0,
                     [&](int i) { return strip_of(tile.expert, column_tile, i); });
    });
  } else if (warp == MULTIPLYING_WARPS + 1) {
    NotesRing notes{ring, 0};
    for_each_job([&](ExpertTile tile, int column_tile) {
      wait_for_previous_kernel();
      if (elect_one()) load_tile_tokens(in, ring, tile, column_tile, notes.next(1));
    });
  }
}

DEVICE int warp_column(int column_tile, int team_warp) { return (column_tile * TEAM_WARPS + team_warp) * 16; }

// Multiplies a warp's columns of the ring's next tile, and calls `finish(count, fragment_of)` with the
// results.
template <typename Finish>
DEVICE void multiply_job(const DownInputs& in, Ring& ring, int team_warp, int column_tile,
                         const TileNotes& notes, Finish finish) {
  ring.wait_until_filled();
  const int count = __shfl_sync(ALL_LANES, notes.tile.count, 0);
  const i64 strip = strip_of(notes.tile.expert, column_tile, team_warp / 2);
  const BiasPair<BIAS> bias(in.bias, strip * STRIP_ROWS, team_warp % 2 * 16 + lane_id() / 4 * 2, STRIP_ROWS);
  const RowInfo rows =
      warp_column(column_tile, team_warp) < N ? notes.rows[team_warp][lane_id() / 4] : RowInfo{};
  auto row_of = [&](int token) { return notes.tile.first_row + token; };
  WarpTile tile{in.weights, in.staged, strip, rows, team_warp, count, row_of};
  tile.multiply_narrowest(ring);
  tile.to_true_values(notes, count);
  finish(count, [&](int i) { return bias.added_to(tile.fragment(i)); });
}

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
