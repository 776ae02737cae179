// The ring of shared-memory stages between a GEMM's producer warps and its consumer warpgroups.
//
// A block is TEAMS teams of GROUPS_N x GROUPS_K consumer warpgroups, then the producer warps. Teams take
// turns at tiles. A stage holds GROUP_STEPS steps for each of the GROUPS_K groups: of BLOCK_M tokens, and of
// two strips of weights for each of the GROUPS_N. Stages past the end of K hold zero weights.
#pragma once
#include "tokens.cuh"

constexpr int TEAM_WARPS = 4 * GROUPS_N * GROUPS_K, CONSUMER_WARPS = TEAMS * TEAM_WARPS;
constexpr int STAGE_STEPS = GROUP_STEPS * GROUPS_K, STAGE_PANELS = STAGE_STEPS * PANELS_PER_STEP;
constexpr int TILE_STAGES = round_up(ceil_div(STEPS, (STAGE_STEPS * K_SPLITS)), BATCH);
constexpr bool RAGGED_STEPS = TILE_STAGES * STAGE_STEPS * K_SPLITS != STEPS;
// Whether a team can wait for a slot that is still to be filled for another. It is never two laps early.
constexpr bool TEAMS_LAP = TEAMS > 1 && STAGES < TEAMS* TILE_STAGES;
// Whether the last batch leaves out what lies past K, which must then be the same for every warpgroup.
constexpr bool STOPS_AT_K = K_SPLITS * GROUPS_K == 1 && TILE_STAGES > BATCH;
constexpr int PANEL_BYTES = BLOCK_M * 128, TOKEN_STAGE_BYTES = STAGE_PANELS * PANEL_BYTES;
constexpr int STRIP_STAGE_BYTES = STAGE_STEPS * PIECE_BYTES,
              WEIGHT_STAGE_BYTES = 2 * GROUPS_N * STRIP_STAGE_BYTES;
// A FUSED block prepares its own tokens, all at the start, so only weights go round the ring.
constexpr int TOKEN_BYTES = (FUSED ? TILE_STAGES : STAGES) * TOKEN_STAGE_BYTES;
constexpr int RING_BYTES = TOKEN_BYTES + STAGES * (WEIGHT_STAGE_BYTES + 16);
constexpr int GATHERING_THREADS = 128, MULTIPROCESSORS = 132;

extern __shared__ __align__(1024) u8 shared_memory[];

// One thread's place in the ring. Producers wait on a slot's empty barrier, and consumers on its full one.
struct Ring {
  // The shuffle keeps this in a register. Otherwise it is worked out again, slowly, in every turn of a loop.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(shared_memory), 0);
  int slot = 0;
  u32 phase = 0;

  DEVICE u32 tokens(int slot) const { return base + slot * TOKEN_STAGE_BYTES; }
  DEVICE u32 weights(int slot) const { return base + TOKEN_BYTES + slot * WEIGHT_STAGE_BYTES; }
  DEVICE u32 full_barrier(int slot) const { return weights(STAGES) + 8 * slot; }
  DEVICE u32 empty_barrier(int slot) const { return full_barrier(STAGES + slot); }

  DEVICE explicit Ring(int warp) {
    // A warp can set up only one barrier at a time, so all the warps share the work.
    if (elect_one()) {
      UNROLL for (int first = 0; first < STAGES; first += THREADS / 32) {
        if (first + warp >= STAGES) break;
        barrier_init(full_barrier(first + warp), 1 + (GATHER ? GATHERING_THREADS : FUSED ? 0 : 1));
        barrier_init(empty_barrier(first + warp), TEAM_WARPS);
      }
    }
    publish_barriers();
    __syncthreads();
  }

  // Passes over tiles that other teams multiply.
  DEVICE void skip_tiles(int tiles) {
    slot += tiles * TILE_STAGES;
    UNROLL for (int lap = 0; lap <= TEAMS_LAP; lap++) {
      if (slot >= STAGES) slot -= STAGES, phase ^= 1;
    }
  }

  DEVICE int next() {
    const int taken = slot;
    if (++slot == STAGES) slot = 0, phase ^= 1;
    return taken;
  }

  DEVICE void wait_until_empty() const { barrier_wait(empty_barrier(slot), phase ^ 1); }
  DEVICE void wait_until_full() const {
    // A lap early, the full barrier's phase would look like the one that is wanted.
    if (TEAMS_LAP) wait_until_empty();
    barrier_wait(full_barrier(slot), phase);
  }

  DEVICE int next_empty() {
    wait_until_empty();
    return next();
  }

  DEVICE int next_full() {
    wait_until_full();
    return next();
  }

  // Each consumer warp of a team calls this.
  DEVICE void release(int slot) const {
    if (lane_id() == 0) barrier_arrive(empty_barrier(slot));
  }
};

// Large tiles need more registers than an even share, and the producer warps need few.
DEVICE void producer_setmaxnreg() {
  if constexpr (CONSUMER_REGISTERS != 0) setmaxnreg_dec<PRODUCER_REGISTERS>();
}

DEVICE void consumer_setmaxnreg() {
  if constexpr (CONSUMER_REGISTERS != 0) setmaxnreg_inc<CONSUMER_REGISTERS>();
}
