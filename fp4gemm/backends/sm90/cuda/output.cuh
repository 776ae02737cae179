// The end of a dense GEMM: summing the parts of a split K, and storing y. Uses N, DTYPE and SPLITS.
#pragma once
#include "config.h"

// Stores the fragment whose corner is y[first_token, first_column].
DEVICE void store_fragment(u16* y, int tokens, int first_token, int first_column, float4 f) {
  const int token = first_token + lane_id() % 4 * 2, column = first_column + lane_id() / 4 * 2;
  const u32 pairs[2] = {pack_pair<DTYPE>(f.x, f.z), pack_pair<DTYPE>(f.y, f.w)};
  UNROLL for (int i = 0; i < 2; i++) {
    if (token + i >= tokens || column >= N) continue;
    u16* at = y + i64(token + i) * N + column;
    if (N % 2 == 0) {
      *(u32*)at = pairs[i];
    } else {
      at[0] = pairs[i];
      if (column + 1 < N) at[1] = pairs[i] >> 16;
    }
  }
}

// The same in fp32, for an even N.
DEVICE void store_fragment(float* y, int tokens, int first_token, int first_column, float4 f) {
  const int token = first_token + lane_id() % 4 * 2, column = first_column + lane_id() / 4 * 2;
  if (token < tokens && column < N) *(float2*)(y + i64(token) * N + column) = {f.x, f.z};
  if (token + 1 < tokens && column < N) *(float2*)(y + i64(token + 1) * N + column) = {f.y, f.w};
}

// Sums a tile's fragments over the SPLITS blocks of a cluster and LOCAL_PARTS parts of each, in a fixed
// order. Each fragment belongs to one of the warps that hold a part of it. That warp keeps its part in
// registers, and the others send theirs to its block's split-K buffer, through distributed shared memory.
// A BORROWED buffer is memory that the block needs until its own part is done.
template <int WARP_FRAGMENTS, int COLUMN_WARPS, int LOCAL_PARTS, bool BORROWED = false>
struct SplitKReduction {
  static constexpr int FRAGMENTS = WARP_FRAGMENTS * COLUMN_WARPS, WARPS = COLUMN_WARPS * LOCAL_PARTS;
  static constexpr int PARTS = SPLITS * LOCAL_PARTS, OWNED = ceil_div(FRAGMENTS, SPLITS);
  static constexpr int BUFFER_BYTES = BORROWED ? 0 : (PARTS - 1) * OWNED * 512,
                       BYTES = PARTS > 1 ? BUFFER_BYTES + 16 : 0;

  u8* memory;                        // the buffer if it is not borrowed, then two barriers
  float4* buffer = (float4*)memory;  // [PARTS - 1][OWNED][32]

  DEVICE static int rank() { return blockIdx.x % SPLITS; }
  // Counts the bytes that reach the buffer.
  DEVICE u32 arrived() const { return shared_address(memory) + BUFFER_BYTES; }
  // Counts the cluster's warps that are done with what was borrowed.
  DEVICE u32 vacated() const { return arrived() + 8; }

  // Every thread of the block calls this, before any calls `sum`.
  DEVICE void open() const {
    if (SPLITS == 1) return;
    if (threadIdx.x == 0) {
      barrier_init(arrived(), 1);
      if (BORROWED) barrier_init(vacated(), SPLITS * WARPS);
      barrier_arrive_expecting(arrived(), ceil_div(FRAGMENTS - rank(), SPLITS) * (PARTS - 1) * 512);
      publish_barriers();
    }
    cluster_arrive_relaxed();
  }

  // Takes a warp's part of its first COUNT fragments, and calls `use(i, total)` for those that it owns.
  template <int COUNT = WARP_FRAGMENTS, typename PartOf, typename Use>
  DEVICE void sum(u32 column_warp, u32 local_part, PartOf part_of, Use use) const {
    const u32 part = rank() * LOCAL_PARTS + local_part;
    auto block_of = [&](int i) { return (column_warp * WARP_FRAGMENTS + i) % SPLITS; };
    auto index_of = [&](int i) { return (column_warp * WARP_FRAGMENTS + i) / SPLITS; };
    auto owner_of = [&](int i) { return block_of(i) * LOCAL_PARTS + index_of(i) % LOCAL_PARTS; };
    auto slot_of = [&](int i, u32 other) { return buffer + (other * OWNED + index_of(i)) * 32 + lane_id(); };

    if constexpr (PARTS > 1) {
      wait_until_open();
      UNROLL for (int i = 0; i < COUNT; i++) {
        if (part != owner_of(i)) send(slot_of(i, part - (part > owner_of(i))), block_of(i), part_of(i));
      }
      SPLITS > 1 ? barrier_wait(arrived(), 0) : sync_threads(1, 32 * WARPS);
      if (SPLITS > 1) cluster_arrive_relaxed();
    }
    UNROLL for (int i = 0; i < COUNT; i++) {
      if (PARTS > 1 && part != owner_of(i)) continue;
      // The owner's part joins the others at its own place, so the order is the same for every fragment.
      const float4 own = part_of(i);
      float4 total = own;
      if constexpr (PARTS == 2) {
        total = total + *slot_of(i, 0);
      } else if constexpr (PARTS > 2) {
        UNROLL for (u32 j = 0; j < PARTS; j++) {
          const float4 next = j == part ? own : *slot_of(i, j - (j > part));
          total = j == 0 ? next : total + next;
        }
      }
      use(i, total);
    }
    // A block must not end while its own sends are on their way.
    if (SPLITS > 1) cluster_wait();
  }

  DEVICE void wait_until_open() const {
    if (SPLITS > 1) cluster_wait();
    if (BORROWED) {
      if (lane_id() < SPLITS) barrier_arrive_in_block(vacated(), lane_id());
      barrier_wait(vacated(), 0);
    }
  }

  DEVICE void send(float4* slot, u32 block, float4 f) const {
    if (SPLITS > 1) {
      send_to_block(shared_address(slot), arrived(), block, f);
    } else {
      *slot = f;
    }
  }
};
