// What the producer warps do: fill the ring with weights and tokens.
#pragma once
#include "ring.cuh"

// One thread loads a stage's weights. `strip_of(i)` is the strip for warps 2i and 2i + 1.
template <typename StripOf>
DEVICE void load_weight_stage(const Ring& ring, int slot, const Weights& weights, int step,
                              StripOf strip_of) {
  const int bytes = RAGGED_STEPS ? min(max(STEPS - step, 0), STAGE_STEPS) * PIECE_BYTES : STRIP_STAGE_BYTES;
  barrier_arrive_expecting(ring.full_barrier(slot), 2 * GROUPS_N * bytes);
  if (bytes == 0) return;
  UNROLL for (int i = 0; i < 2 * GROUPS_N; i++) {
    const u32 to = ring.weights(slot) + i * STRIP_STAGE_BYTES;
    tma_load<EVICT>(to, weights.piece(strip_of(i), step), bytes, ring.full_barrier(slot));
  }
}

// Spaces out every block's loads. Asked for at once, weights make all other requests queue for microseconds.
struct Metronome {
  u32 due = clock();

  DEVICE void wait(int block_bytes, int gpu_bytes_per_clock) {
    while (int(u32(clock()) - due) < 0) continue;
    due += block_bytes * min(gridDim.x, MULTIPROCESSORS * RESIDENT_BLOCKS) / gpu_bytes_per_clock;
  }
};

// Holds the first filling of the ring to PACE bytes a clock, unless that is 0.
struct Pacer {
  int paced = PACE ? 0 : STAGES;
  Metronome metronome;

  DEVICE void wait() {
    if (paced == STAGES) return;
    metronome.wait(WEIGHT_STAGE_BYTES, max(PACE, 1));
    paced++;
  }
};

template <typename StripOf>
DEVICE void load_weights(Ring& ring, Pacer& pacer, const Weights& weights, int first_step, StripOf strip_of) {
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    pacer.wait();
    load_weight_stage(ring, ring.next_empty(), weights, first_step + stage * STAGE_STEPS, strip_of);
  }
}

// Past the end of K any finite panel will do.
DEVICE int panel_in_range(int panel) { return RAGGED_STEPS ? min(panel, PANELS - 1) : panel; }

// One thread loads a stage of a run of prepared rows.
DEVICE void load_token_stage(const Ring& ring, int slot, const PreparedTokens& prepared, int step,
                             int first_row, int rows) {
  barrier_arrive_expecting(ring.full_barrier(slot), STAGE_PANELS * rows * 128);
  UNROLL for (int i = 0; i < STAGE_PANELS; i++) {
    const u8* from = prepared.panel(panel_in_range(step * PANELS_PER_STEP + i)) + i64(first_row) * 128;
    tma_load<false>(ring.tokens(slot) + i * PANEL_BYTES, from, rows * 128, ring.full_barrier(slot));
  }
}

// One thread loads a tile's run of prepared rows.
DEVICE void load_tokens(Ring& ring, const PreparedTokens& prepared, int first_step, int first_row, int rows) {
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    load_token_stage(ring, ring.next_empty(), prepared, first_step + stage * STAGE_STEPS, first_row, rows);
  }
}

// The same for WIDTH tokens of x as the caller has it.
template <int WIDTH>
DEVICE void load_tokens(Ring& ring, const TensorMap& x, int first_step, int first_token) {
  constexpr int BOXES = ceil_div(WIDTH, 256), BOX_ROWS = WIDTH / BOXES;
  constexpr int PANEL_K = STEP / PANELS_PER_STEP;  // of a panel
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty(), first_panel = first_step * PANELS_PER_STEP + stage * STAGE_PANELS;
    const int panels =
        STOPS_AT_K ? min(max(ceil_div(K, PANEL_K) - first_panel, 0), STAGE_PANELS) : STAGE_PANELS;
    barrier_arrive_expecting(ring.full_barrier(slot), panels * WIDTH * 128);
    UNROLL for (int i = 0; i < STAGE_PANELS * BOXES; i++) {
      if (i / BOXES >= panels) break;
      const int k = (first_panel + i / BOXES) * PANEL_K, token = first_token + i % BOXES * BOX_ROWS;
      const u32 to = ring.tokens(slot) + i / BOXES * PANEL_BYTES + i % BOXES * BOX_ROWS * 128;
      tma_load_box(to, x, k, token, ring.full_barrier(slot));
    }
  }
}

// A warpgroup loads a tile whose `count` prepared rows are listed in `rows`, eight threads to a row and
// sixteen rows to a pass. Each number of passes has its own loop, since tests between the copies slow them.
template <int PASSES = 1, typename StripOf>
DEVICE void gather_tile(Ring& ring, const Weights& weights, StripOf strip_of, const PreparedTokens& prepared,
                        const int* rows, int count) {
  if constexpr (16 * PASSES < BLOCK_M) {
    if (count > 16 * PASSES) return gather_tile<PASSES + 1>(ring, weights, strip_of, prepared, rows, count);
  }
  const int thread = threadIdx.x % GATHERING_THREADS, chunk = thread % 8, first = thread / 8;
  const bool in_last_pass = 16 * (PASSES - 1) + first < count;
  u32 offsets[PASSES];
  UNROLL for (int i = 0; i < PASSES; i++) {
    const u32 row = i < PASSES - 1 || in_last_pass ? rows[16 * i + first] : 0;
    offsets[i] = row * 128 + (chunk ^ row % 8) * 16;
  }
  const u8* from = prepared.panels;
  const bool loads_weights = warp_id() == CONSUMER_WARPS;
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty();
    if (loads_weights && elect_one()) load_weight_stage(ring, slot, weights, stage * STAGE_STEPS, strip_of);
    UNROLL for (int panel = 0; panel < STAGE_PANELS; panel++) {
      const u32 to = ring.tokens(slot) + panel * PANEL_BYTES + first * 128 + (chunk ^ first % 8) * 16;
      UNROLL for (int i = 0; i < PASSES; i++) {
        if (i < PASSES - 1 || in_last_pass) cp_async_16_bytes(to + i * 2048, from + offsets[i]);
      }
      if (!RAGGED_STEPS || stage * STAGE_PANELS + panel + 1 < PANELS) from += prepared.rows * 128;
    }
    barrier_arrive_after_copies(ring.full_barrier(slot));
  }
}
