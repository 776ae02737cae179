// The caller's choice of experts. Uses IDS, WEIGHTS and EXPERT_MAP, which are their types.
#pragma once
#include "config.h"

template <Type TYPE>
DEVICE i64 read_index(const void* indices, i64 at) {
  return TYPE == Type::int64 ? ((const i64*)indices)[at] : ((const int*)indices)[at];
}

struct Routing {
  const void* ids;
  const void* weights;
  const void* expert_map;
  i64 map_length, experts, slots;

  DEVICE i64 id_of(int slot) const { return read_index<IDS>(ids, slot); }

  // A slot's expert in this bank, or -1.
  DEVICE int expert_of(int slot) const { return expert_with(id_of(slot)); }

  DEVICE int expert_with(i64 id) const {
    if (EXPERT_MAP != Type::none) id = u64(id) < map_length ? read_index<EXPERT_MAP>(expert_map, id) : -1;
    return u64(id) < experts ? id : -1;
  }

  // Calls `use(slot, expert, weight)` for this thread's share of `count` slots, with LOADS of them in flight.
  // The weight is 0 unless WEIGHED.
  template <int LOADS, bool WEIGHED, typename SlotAt, typename Use>
  DEVICE void for_each_slot(int count, SlotAt slot_at, Use use) const {
    ROLLED for (int first = threadIdx.x; first < count; first += LOADS * THREADS) {
      int slots[LOADS], experts[LOADS];
      u32 bits[LOADS];
      UNROLL for (int i = 0; i < LOADS; i++) {
        slots[i] = slot_at(min(first + i * THREADS, count - 1));
        bits[i] = WEIGHED ? load_bits<WEIGHTS>(weights, slots[i]) : 0;
        experts[i] = expert_of(slots[i]);
      }
      UNROLL for (int i = 0; i < LOADS; i++) {
        if (first + i * THREADS < count) use(slots[i], experts[i], to_float<WEIGHTS>(bits[i]));
      }
    }
  }

  // The same for every slot, without its weight.
  template <int LOADS, typename Use>
  DEVICE void for_each_slot(Use use) const {
    for_each_slot<LOADS, false>(
        slots, [](int slot) { return slot; }, [&](int slot, int expert, float) { use(slot, expert); });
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
