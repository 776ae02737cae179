// The ring of shared-memory stages between a GEMM's loading warps and its multiplying warpgroups.
//
// A block is TEAMS teams of GROUPS_N x GROUPS_K multiplying warpgroups, then the loading warps. Teams take
// turns at tiles. A stage holds GROUP_STEPS steps for each of the GROUPS_K groups: of BLOCK_M tokens, and of
// two strips of weights for each of the GROUPS_N. Stages past the end of K hold zero weights.
#pragma once
#include "staged.cuh"

constexpr int TEAM_WARPS = 4 * GROUPS_N * GROUPS_K, MULTIPLYING_WARPS = TEAMS * TEAM_WARPS;
constexpr int STAGE_STEPS = GROUP_STEPS * GROUPS_K, STAGE_PANELS = STAGE_STEPS * PANELS_PER_STEP;
constexpr int TILE_STAGES = round_up(ceil_div(STEPS, (STAGE_STEPS * SPLITS)), BATCH);
constexpr bool RAGGED_STEPS = TILE_STAGES * STAGE_STEPS * SPLITS != STEPS;
constexpr int PANEL_BYTES = BLOCK_M * 128, TOKEN_STAGE_BYTES = STAGE_PANELS * PANEL_BYTES;
constexpr int STRIP_STAGE_BYTES = STAGE_STEPS * PIECE_BYTES,
              WEIGHT_STAGE_BYTES = 2 * GROUPS_N * STRIP_STAGE_BYTES;
// A FUSED block stages its own tokens, all at the start, so only weights go round the ring.
constexpr int TOKEN_BYTES = (FUSED ? TILE_STAGES : STAGES) * TOKEN_STAGE_BYTES;
constexpr int RING_BYTES = TOKEN_BYTES + STAGES * (WEIGHT_STAGE_BYTES + 16);
constexpr int GATHERING_THREADS = 128, MULTIPROCESSORS = 132;

extern __shared__ __align__(1024) u8 shared_memory[];

// One thread's place in the ring.
struct Ring {
  // The shuffle keeps this in a register. Otherwise it is worked out again, slowly, in every turn of a loop.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(shared_memory), 0);
  int slot = 0;
  u32 phase = 0;

  DEVICE u32 tokens(int slot) const { return base + slot * TOKEN_STAGE_BYTES; }
  DEVICE u32 weights(int slot) const { return base + TOKEN_BYTES + slot * WEIGHT_STAGE_BYTES; }
  DEVICE u32 filled(int slot) const { return weights(STAGES) + 8 * slot; }
  DEVICE u32 emptied(int slot) const { return filled(STAGES + slot); }

  DEVICE explicit Ring(int warp) {
    // A warp can set up only one barrier at a time, so all the warps share the work.
    if (elect_one()) {
      UNROLL for (int first = 0; first < STAGES; first += THREADS / 32) {
        if (first + warp >= STAGES) break;
        barrier_init(filled(first + warp), 1 + (GATHER ? GATHERING_THREADS : FUSED ? 0 : 1));
        barrier_init(emptied(first + warp), TEAM_WARPS);
      }
    }
    publish_barriers();
    __syncthreads();
  }

  // Passes over tiles that other teams multiply.
  DEVICE void skip_tiles(int tiles) {
    slot += tiles * TILE_STAGES;
    if (slot >= STAGES) slot -= STAGES, phase ^= 1;
  }

  DEVICE int next() {
    const int taken = slot;
    if (++slot == STAGES) slot = 0, phase ^= 1;
    return taken;
  }

  DEVICE void wait_until_empty() const { barrier_wait(emptied(slot), phase ^ 1); }
  DEVICE void wait_until_filled() const { barrier_wait(filled(slot), phase); }

  DEVICE int next_empty() {
    wait_until_empty();
    return next();
  }

  DEVICE int next_filled() {
    wait_until_filled();
    return next();
  }

  // Each multiplying warp of a team calls this.
  DEVICE void release(int slot) const {
    if (lane_id() == 0) barrier_arrive(emptied(slot));
  }
};

// Wide tiles need more registers than an even share, and the loading warps need few.
DEVICE void become_loader() {
  if constexpr (MULTIPLIER_REGISTERS != 0) give_up_registers<LOADER_REGISTERS>();
}

DEVICE void become_multiplier() {
  if constexpr (MULTIPLIER_REGISTERS != 0) take_registers<MULTIPLIER_REGISTERS>();
}

// One thread loads a stage's weights. `strip_of(i)` is the strip for warps 2i and 2i + 1.
template <typename StripOf>
DEVICE void load_weight_stage(const Ring& ring, int slot, const Weights& weights, int step,
                              StripOf strip_of) {
  const int bytes = RAGGED_STEPS ? min(max(STEPS - step, 0), STAGE_STEPS) * PIECE_BYTES : STRIP_STAGE_BYTES;
  barrier_arrive_expecting(ring.filled(slot), 2 * GROUPS_N * bytes);
  if (bytes == 0) return;
  UNROLL for (int i = 0; i < 2 * GROUPS_N; i++) {
    const u32 to = ring.weights(slot) + i * STRIP_STAGE_BYTES;
    bulk_copy<EVICT>(to, weights.piece(strip_of(i), step), bytes, ring.filled(slot));
  }
}

// Spaces out the first filling of the ring at PACE bytes a clock for the whole GPU, or not at all for 0.
// Asked for at once, those weights make every other request queue for microseconds, the tokens' included.
struct Pacer {
  int paced = PACE ? 0 : STAGES;
  u32 due = clock();

  DEVICE void wait() {
    if (paced == STAGES) return;
    while (int(u32(clock()) - due) < 0) continue;
    due += WEIGHT_STAGE_BYTES * min(gridDim.x, MULTIPROCESSORS * RESIDENT_BLOCKS) / max(PACE, 1);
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

// One thread loads a tile's run of staged rows.
DEVICE void load_tokens(Ring& ring, const StagedTokens& staged, int first_step, int first_row, int rows) {
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty(), first_panel = first_step * PANELS_PER_STEP + stage * STAGE_PANELS;
    barrier_arrive_expecting(ring.filled(slot), STAGE_PANELS * rows * 128);
    UNROLL for (int i = 0; i < STAGE_PANELS; i++) {
      const u8* from = staged.panel(panel_in_range(first_panel + i)) + i64(first_row) * 128;
      bulk_copy<false>(ring.tokens(slot) + i * PANEL_BYTES, from, rows * 128, ring.filled(slot));
    }
  }
}

// A warpgroup loads a tile whose `count` staged rows are listed in `rows`, eight threads to a row and sixteen
// rows to a pass. Each number of passes has its own loop, since tests between the copies slow them.
template <int PASSES = 1, typename StripOf>
DEVICE void gather_tile(Ring& ring, const Weights& weights, StripOf strip_of, const StagedTokens& staged,
                        const int* rows, int count) {
  if constexpr (16 * PASSES < BLOCK_M) {
    if (count > 16 * PASSES) return gather_tile<PASSES + 1>(ring, weights, strip_of, staged, rows, count);
  }
  const int thread = threadIdx.x % GATHERING_THREADS, chunk = thread % 8, first = thread / 8;
  const bool in_last_pass = 16 * (PASSES - 1) + first < count;
  u32 offsets[PASSES];
  UNROLL for (int i = 0; i < PASSES; i++) {
    const u32 row = i < PASSES - 1 || in_last_pass ? rows[16 * i + first] : 0;
    offsets[i] = row * 128 + (chunk ^ row % 8) * 16;
  }
  const u8* from = staged.panels;
  const bool loads_weights = warp_id() == MULTIPLYING_WARPS;
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty();
    if (loads_weights && elect_one()) load_weight_stage(ring, slot, weights, stage * STAGE_STEPS, strip_of);
    UNROLL for (int panel = 0; panel < STAGE_PANELS; panel++) {
      const u32 to = ring.tokens(slot) + panel * PANEL_BYTES + first * 128 + (chunk ^ first % 8) * 16;
      UNROLL for (int i = 0; i < PASSES; i++) {
        if (i < PASSES - 1 || in_last_pass) copy_16_bytes(to + i * 2048, from + offsets[i]);
      }
      if (!RAGGED_STEPS || stage * STAGE_PANELS + panel + 1 < PANELS) from += staged.rows * 128;
    }
    barrier_arrive_after_copies(ring.filled(slot));
  }
}
