// With OVERLAP, the last three MoE launches run at once, and each waits only for the rows that it needs next.
//
// A launch starts only once every block of the one before has, so whatever it waits for is already running.
#pragma once
#include "ptx.cuh"

// A counter for each run of eight sorted rows. Gate/up adds the blocks that it has stored of them, and then
// moe_prepare the rows that it has prepared.
struct Progress {
  u32* counters;  // and 32 more, which may be read

  // A warp starts an expert's counters. No gate/up job takes the rows that were reserved for repeats.
  DEVICE void start(int first_row, int rows, int reserved) const {
    for (int row = 8 * lane_id(); row < reserved; row += 8 * 32)
      *of(first_row + row) = row < rows ? 0 : 1 << 30;
  }

  DEVICE u32* of(u32 row) const { return counters + row / 8; }

  DEVICE void wait(int row, u32 count) const {
    while (load_with_acquire(of(row)) < count) continue;
  }
};

// A warp's view of the rows that TMA may load. It looks 256 rows ahead, as a tile can be shorter than a look.
struct ReadyRows {
  const Progress& progress;
  const u32 count;
  int end = 0;

  // Runs must come in the order of their rows.
  DEVICE void wait(int first_row, int rows) {
    while (rows > 0 && end < first_row + rows) {
      end = max(end, first_row);
      const u32 unready = __ballot_sync(ALL_LANES, load_with_acquire(progress.of(end) + lane_id()) < count);
      end += 8 * __clz(__brev(unready));
      __syncwarp();
      fence_async_proxy_global();
    }
  }
};
