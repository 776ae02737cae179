// What keeps moe_down's adds to its sums in the order of their tiles. Either kind has a barrier's room for
// each consumer warp, which calls `wait` and `arrive` round each tile's adds.
#pragma once
#include "sums.cuh"

constexpr int ORDER_END = METADATA_END + 8 * CONSUMER_WARPS;

// Passes the right to add to 16 columns of the sums from team to team.
struct TeamOrder {
  const int warp;
  const u32 barriers = shared_address(shared_memory) + METADATA_END;
  u32 phase = warp < TEAM_WARPS;

  DEVICE explicit TeamOrder(int warp) : warp(warp) {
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

// Passes the right to add to joint sums from block to block. That waits for the adds to reach L2, so a
// producer warp does it.
struct BlockOrder {
  const int warp;
  u32 phase = turn() == 0;

  DEVICE static u32 may_add() { return shared_address(shared_memory) + METADATA_END; }
  DEVICE static u32 has_added() { return may_add() + 8; }

  DEVICE explicit BlockOrder(int warp) : warp(warp) {
    if (warp == 0 && elect_one()) barrier_init(may_add(), 1), barrier_init(has_added(), CONSUMER_WARPS);
  }

  DEVICE void wait() {
    barrier_acquire_from_cluster(may_add(), phase);
    phase ^= 1;
  }

  DEVICE void arrive() const {
    __syncwarp();
    if (lane_id() == 0) barrier_arrive(has_added());
  }

  DEVICE static void relay(int tiles) {
    ROLLED for (int tile = turn(); tile + 1 < tiles; tile += TURNS) {
      barrier_wait(has_added(), tile / TURNS % 2);
      barrier_release_to_block(may_add(), (turn() + 1) % TURNS);
    }
  }
};

DEVICE auto add_order(int warp) {
  if constexpr (JOINT_SUMS) {
    return BlockOrder(warp);
  } else {
    return TeamOrder(warp);
  }
}
