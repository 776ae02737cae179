// The caller's choice of experts. Uses IDS and EXPERT_MAP, which are their types.
#pragma once
#include "config.h"

template <Type TYPE>
DEVICE i64 read_index(const void* indices, i64 at) {
  return TYPE == Type::int64 ? __ldg((const i64*)indices + at) : __ldg((const int*)indices + at);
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

  // Among the first slots' experts, the one that the sort puts `rank`th, or -1. The whole warp calls this.
  DEVICE int sampled_expert(int rank) const {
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
