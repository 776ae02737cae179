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
// order. Fragment f belongs to block f % SPLITS, and its parts meet in that block's split-K buffer, through
// distributed shared memory. A BORROWED buffer is memory that the block needs until its own part is done.
template <int FRAGMENTS, int LOCAL_PARTS, int WARPS, bool BORROWED = false>
struct SplitKReduction {
  static constexpr int PARTS = SPLITS * LOCAL_PARTS, OWNED = ceil_div(FRAGMENTS, SPLITS);
  static constexpr int BUFFER_BYTES = PARTS > 1 && !BORROWED ? PARTS * OWNED * 512 : 0,
                       BYTES = PARTS > 1 ? BUFFER_BYTES + 16 : 0;

  u8* memory;                        // the buffer if it is not borrowed, then two barriers
  float4* buffer = (float4*)memory;  // [PARTS][OWNED][32]

  DEVICE static int rank() { return blockIdx.x % SPLITS; }
  // Counts the bytes that reach the buffer.
  DEVICE u32 arrived() const { return shared_address(memory) + BUFFER_BYTES; }
  // Counts the cluster's warps that are done with what was borrowed.
  DEVICE u32 vacated() const { return arrived() + 8; }

  // Every thread of the block calls this, and those that will `put` then call `wait_until_open`.
  DEVICE void open() const {
    if (SPLITS == 1) return;
    if (threadIdx.x == 0) {
      barrier_init(arrived(), 1);
      if (BORROWED) barrier_init(vacated(), SPLITS * WARPS);
      barrier_arrive_expecting(arrived(), ceil_div(FRAGMENTS - rank(), SPLITS) * PARTS * 512);
      publish_barriers();
    }
    cluster_arrive_relaxed();
  }

  DEVICE void wait_until_open() const {
    if (SPLITS > 1) cluster_wait();
    if (BORROWED) {
      if (lane_id() < SPLITS) barrier_arrive_in_block(vacated(), lane_id());
      barrier_wait(vacated(), 0);
    }
  }

  DEVICE void put(int fragment, int local_part, float4 f) const {
    float4* slot =
        buffer + ((rank() * LOCAL_PARTS + local_part) * OWNED + fragment / SPLITS) * 32 + lane_id();
    if (SPLITS > 1) {
      send_to_block(shared_address(slot), arrived(), fragment % SPLITS, f);
    } else {
      *slot = f;
    }
  }

  // Calls `use(fragment, sum)` for this warp's share of the block's fragments.
  template <typename Use>
  DEVICE void finish(int warp, Use use) const {
    if (SPLITS > 1) {
      barrier_wait(arrived(), 0);
    } else {
      sync_threads(1, 32 * WARPS);
    }
    _Pragma("unroll 4") for (int round = 0; round < ceil_div(OWNED, WARPS); round++) {
      const int owned = round * WARPS + warp, fragment = owned * SPLITS + rank();
      if (FRAGMENTS % (WARPS * SPLITS) != 0 && fragment >= FRAGMENTS) break;
      float4 sum = buffer[owned * 32 + lane_id()];
      UNROLL for (int part = 1; part < PARTS; part++) sum =
          sum + buffer[(part * OWNED + owned) * 32 + lane_id()];
      use(fragment, sum);
    }
  }
};
