// The caller's choice of experts. Uses IDS and EXPERT_MAP, which are their types.
#pragma once
#include "config.h"

template <Type TYPE>
DEVICE i64 read_index(const void* indices, i64 at) {
  return TYPE == Type::int64 ? ((const i64*)indices)[at] : ((const int*)indices)[at];
}

struct Routing {
  const void* ids;
  const void* expert_map;
  i64 map_length, experts, slots;

  // A slot's expert in this bank, or -1.
  DEVICE int expert_of(int slot) const {
    i64 id = read_index<IDS>(ids, slot);
    if (EXPERT_MAP != Type::none) id = u64(id) < map_length ? read_index<EXPERT_MAP>(expert_map, id) : -1;
    return u64(id) < experts ? id : -1;
  }

  // The expert that the sort is likely to put `rank`th, or under 0. The whole warp calls this.
  DEVICE int likely_expert(int rank) const {
    // With this many slots nearly every expert has one. With fewer, the first slots are a sample.
    if (slots >= 4 * max(experts, map_length)) return experts - 1 - rank;
    int sample[8], found = experts;
    UNROLL for (int i = 0; i < 8; i++) sample[i] = expert_of(min(32 * i + lane_id(), int(slots) - 1));
    ROLLED for (int before = 0; before <= rank; before++) {
      int next = -1;
      UNROLL for (int expert : sample) next = max(next, expert < found ? expert : -1);
      found = __reduce_max_sync(ALL_LANES, next);
    }
    return found;
  }
};
