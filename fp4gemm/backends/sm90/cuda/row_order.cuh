// The order of an expert's rows. Uses INTERLEAVES.
//
// It is that of the tokens, unless the down kernel has its sums in shared memory. There a token's number
// modulo 4 picks its banks, and rows 0, 2, 4 and 6 of a fragment are added at once. So those four classes
// take turns, two rows at a time.
#pragma once
#include "config.h"

// How many tokens a mask has. With INTERLEAVES, a byte for each class: under 1,024 tokens' sums fit.
DEVICE u32 tally(u32 mask) {
  if (!INTERLEAVES) return __popc(mask);
  u32 bytes = 0;
  UNROLL for (int i = 0; i < 4; i++) bytes += __popc(mask & 0x11111111 << i) << 8 * i;
  return bytes;
}

DEVICE int tallied(u32 tally) { return INTERLEAVES ? __dp4a(tally, 0x01010101u, 0u) : tally; }

// A token's place, from the tallies of the expert's earlier tokens and of all of them.
DEVICE int place_of(u32 token, u32 earlier, u32 all) {
  if (!INTERLEAVES) return earlier;
  const u32 shift = token % 4 * 8, rank = earlier >> shift & 255;
  const u32 turns_taken = (rank & ~1) * 0x01010101 + (0x02020202 & (1 << shift) - 1) + (rank % 2 << shift);
  return tallied(__vminu4(turns_taken, all));
}
