// The ring of shared-memory stages between a GEMM's loading warps and its multiplying warpgroups.
//
// A block is GROUPS_N x GROUPS_K multiplying warpgroups, then a warp that loads weights, then the warps that
// load tokens. A stage holds GROUP_STEPS steps for each of the GROUPS_K groups: of BLOCK_M tokens, and of two
// strips of weights for each of the GROUPS_N. A K that does not fill its last stages meets zero weights
// there.
#pragma once
#include "staged.cuh"

constexpr int MULTIPLYING_WARPS = 4 * GROUPS_N * GROUPS_K;
constexpr int STAGE_STEPS = GROUP_STEPS * GROUPS_K, STAGE_PANELS = STAGE_STEPS * PANELS_PER_STEP;
constexpr int TILE_STAGES = round_up(ceil_div(STEPS, STAGE_STEPS* SPLITS), BATCH);
constexpr bool RAGGED_STEPS = TILE_STAGES * STAGE_STEPS * SPLITS != STEPS;
constexpr int PANEL_BYTES = BLOCK_M * 128, TOKEN_STAGE_BYTES = STAGE_PANELS * PANEL_BYTES;
constexpr int STRIP_STAGE_BYTES = STAGE_STEPS * PIECE_BYTES,
              WEIGHT_STAGE_BYTES = 2 * GROUPS_N * STRIP_STAGE_BYTES;
constexpr int RING_BYTES = STAGES * (TOKEN_STAGE_BYTES + WEIGHT_STAGE_BYTES + 16);
constexpr int GATHERING_THREADS = 64;

extern __shared__ __align__(1024) u8 shared_memory[];

// One thread's place in the ring.
struct Ring {
  int slot = 0;
  u32 phase = 0;

  DEVICE static u32 tokens(int slot) { return shared_address(shared_memory) + slot * TOKEN_STAGE_BYTES; }
  DEVICE static u8* weights(int slot) {
    return shared_memory + STAGES * TOKEN_STAGE_BYTES + slot * WEIGHT_STAGE_BYTES;
  }
  DEVICE static u32 filled(int slot) { return shared_address(weights(STAGES)) + 8 * slot; }
  DEVICE static u32 emptied(int slot) { return filled(STAGES + slot); }

  DEVICE static void open() {
    if (threadIdx.x < STAGES) {
      barrier_init(filled(threadIdx.x), 1 + (GATHER ? GATHERING_THREADS : 1));
      barrier_init(emptied(threadIdx.x), MULTIPLYING_WARPS * MULTICAST);
      publish_barriers();
    }
    __syncthreads();
  }

  DEVICE int next() {
    const int taken = slot;
    if (++slot == STAGES) slot = 0, phase ^= 1;
    return taken;
  }

  DEVICE int next_empty() {
    barrier_wait(emptied(slot), phase ^ 1);
    return next();
  }

  DEVICE int next_filled() {
    barrier_wait(filled(slot), phase);
    if (GATHER) fence_async_proxy();
    return next();
  }

  // Each multiplying warp calls this. Blocks that share tokens refill a slot only when both are done with it.
  DEVICE static void release(int slot) {
    if (lane_id() >= MULTICAST) return;
    MULTICAST > 1 ? barrier_arrive_in_block(emptied(slot), lane_id()) : barrier_arrive(emptied(slot));
  }
};

// Wide tiles need more registers than an even share, and the loading warps need few.
DEVICE void become_loader() {
  if constexpr (MULTIPLIER_REGISTERS != 0) give_up_registers<LOADER_REGISTERS>();
}

DEVICE void become_multiplier() {
  if constexpr (MULTIPLIER_REGISTERS != 0) take_registers<MULTIPLIER_REGISTERS>();
}

// One thread loads a tile's weights. `strip_of(i)` is the strip for warps 2i and 2i + 1.
template <typename StripOf>
DEVICE void load_weights(Ring& ring, const Weights& weights, int first_step, StripOf strip_of) {
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int step = first_step + stage * STAGE_STEPS, slot = ring.next_empty();
    const int bytes = RAGGED_STEPS ? min(max(STEPS - step, 0), STAGE_STEPS) * PIECE_BYTES : STRIP_STAGE_BYTES;
    barrier_arrive_expecting(Ring::filled(slot), 2 * GROUPS_N * bytes);
    if (bytes == 0) continue;
    UNROLL for (int i = 0; i < 2 * GROUPS_N; i++) {
      const u32 to = shared_address(Ring::weights(slot)) + i * STRIP_STAGE_BYTES;
      bulk_copy<EVICT>(to, weights.piece(strip_of(i), step), bytes, Ring::filled(slot));
    }
  }
}

// Past the end of K any finite panel will do.
DEVICE int panel_in_range(int panel) { return RAGGED_STEPS ? min(panel, PANELS - 1) : panel; }

// One thread loads a tile's run of staged rows. With MULTICAST, each block of the pair loads half for both.
DEVICE void load_tokens(Ring& ring, const StagedTokens& staged, int first_step, int first_row, int rows) {
  const int bytes = rows * 128 / MULTICAST, offset = blockIdx.x % MULTICAST * bytes;
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty(), first_panel = first_step * PANELS_PER_STEP + stage * STAGE_PANELS;
    barrier_arrive_expecting(Ring::filled(slot), STAGE_PANELS * rows * 128);
    UNROLL for (int i = 0; i < STAGE_PANELS; i++) {
      const u32 to = Ring::tokens(slot) + i * PANEL_BYTES + offset;
      const u8* from = staged.panel(panel_in_range(first_panel + i)) + i64(first_row) * 128 + offset;
      if (MULTICAST > 1) {
        bulk_copy_to_blocks(to, from, bytes, Ring::filled(slot), (1 << MULTICAST) - 1);
      } else {
        bulk_copy<false>(to, from, bytes, Ring::filled(slot));
      }
    }
  }
}

// GATHERING_THREADS threads load the `count` staged rows that `rows` lists, eight threads to a row.
DEVICE void gather_tokens(Ring& ring, const StagedTokens& staged, int thread, const int* rows, int count) {
  const int chunk = thread % 8, first = thread / 8;
  u32 offsets[BLOCK_M / 8];
  UNROLL for (int i = 0; i < BLOCK_M / 8; i++) {
    const u32 row = 8 * i + first < count ? rows[8 * i + first] : 0;
    offsets[i] = row * 128 + (chunk ^ row % 8) * 16;
  }
  ROLLED for (int stage = 0; stage < TILE_STAGES; stage++) {
    const int slot = ring.next_empty();
    ROLLED for (int panel = 0; panel < STAGE_PANELS; panel++) {
      const u32 to = Ring::tokens(slot) + panel * PANEL_BYTES + first * 128 + (chunk ^ first) * 16;
      const u8* from = staged.panel(panel_in_range(stage * STAGE_PANELS + panel));
      UNROLL for (int i = 0; i < BLOCK_M / 8; i++) {
        if (i % 2 == 0 && 8 * i >= count) break;
        if (8 * i + first < count) copy_16_bytes(to + i * 1024, from + offsets[i]);
      }
    }
    barrier_arrive_after_copies(Ring::filled(slot));
  }
}
