// The first MoE launch. Its first blocks sort slots by expert; each of the others prepares a few tokens.
//
// A sorting block counts every expert's slots, and lays out the rows of OWN_EXPERTS from a bitmap of
// their tokens. The bitmap fixes their order, and merges a token's repeats of an expert into one row.
// The last experts come first: shared experts are numbered last, and their long tiles should start early.
#include "routing.cuh"
#include "row_order.cuh"
#include "schedule.cuh"
#include "tokens.cuh"

constexpr int SORTING_BLOCKS = ceil_div(EXPERTS, OWN_EXPERTS);
// With many slots, few are a block's own. It lists up to this many, to save a second look at them all.
constexpr u32 LISTED = DOWN_ROWS ? 4096 : 1;

struct Arguments {
  DenseTokens x;
  PreparedTokens prepared;
  Schedule schedule;
  float* down_factors;
  Routing routing;
  u32* taken_jobs;  // moe_down_rows' counter for each slab
  i64 tokens, slabs;
};

DEVICE float weight_of(const Arguments& args, int slot) {
  return to_float<WEIGHTS>(load_bits<WEIGHTS>(args.routing.weights, slot));
}

__device__ __noinline__ float summed_weight(const Arguments& args, int token, int expert) {
  float sum = 0;
  ROLLED for (int slot = token * TOP_K; slot < (token + 1) * TOP_K; slot++) {
    if (args.routing.expert_of(slot) == expert) sum += weight_of(args, slot);
  }
  return sum;
}

// 32 tokens of one expert, and the tally of those before them.
struct TokenWord {
  u32 mask, earlier;
};

struct ExpertRows {
  int first;
  u32 tally;
};

// One warp gives an expert its rows and tiles. `counts` includes repeats, so it only reserves room.
DEVICE ExpertRows lay_out_expert(const Schedule& schedule, int expert, const int* counts, TokenWord* words,
                                 int word_count) {
  const int lane = lane_id();
  int first_row = 0, first_tile = 0;
  for (int later = expert + 1 + lane; later < EXPERTS; later += 32) {
    first_row += round_up(counts[later], 8);
    first_tile += ceil_div(counts[later], BLOCK_M);
  }
  first_row = __reduce_add_sync(ALL_LANES, first_row);
  first_tile = __reduce_add_sync(ALL_LANES, first_tile);

  u32 all = 0;
  for (int first = 0; first < word_count; first += 32) {
    const u32 own = first + lane < word_count ? tally(words[first + lane].mask) : 0;
    u32 through_own = own;
    UNROLL for (int distance = 1; distance < 32; distance *= 2) {
      const u32 before = __shfl_up_sync(ALL_LANES, through_own, distance);
      if (lane >= distance) through_own += before;
    }
    if (first + lane < word_count) words[first + lane].earlier = all + through_own - own;
    all += __shfl_sync(ALL_LANES, through_own, 31);
  }

  const int rows = tallied(all), tiles = ceil_div(counts[expert], BLOCK_M);
  if (OVERLAP) schedule.progress.start(first_row, rows, counts[expert]);
  for (int tile = lane; tile < tiles; tile += 32) {
    schedule.tiles[first_tile + tile] =
        ExpertTile{expert, rows, first_row}.cut(tile, tiles, counts[expert]).packed();
  }
  if (expert == 0 && lane == 0) *schedule.totals = {first_tile + tiles, first_row + round_up(counts[0], 8)};
  return {first_row, all};
}

DEVICE void sort_slots(const Arguments& args) {
  extern __shared__ int counts[];  // [EXPERTS], then the bitmap, [OWN_EXPERTS][word_count]
  __shared__ ExpertRows own_rows[OWN_EXPERTS];
  __shared__ u32 own_count, own_slots[LISTED];
  TokenWord* bitmap = (TokenWord*)(counts + EXPERTS);
  const int word_count = ceil_div(args.tokens, 32), first_expert = blockIdx.x * OWN_EXPERTS,
            slots = args.tokens * TOP_K;
  auto is_own = [&](int expert) { return u32(expert - first_expert) < OWN_EXPERTS; };
  auto words_of = [&](int expert) { return bitmap + (expert - first_expert) * word_count; };

  for (int slot = 8 * threadIdx.x; slot < slots; slot += 8 * THREADS) {
    prefetch_to_l2((const u8*)args.routing.ids + slot * (IDS == Type::int64 ? 8 : 4));
    prefetch_to_l2((const u8*)args.routing.weights + slot * (WEIGHTS == Type::fp32 ? 4 : 2));
  }
  for (int i = threadIdx.x; i < EXPERTS + 2 * OWN_EXPERTS * word_count; i += THREADS) counts[i] = 0;
  if (DOWN_ROWS && threadIdx.x == 0) own_count = 0;
  if (DOWN_ROWS && blockIdx.x == 0 && threadIdx.x < args.slabs) args.taken_jobs[threadIdx.x] = 0;
  __syncthreads();
  bool has_repeats = false;
  args.routing.for_each_slot<DOWN_ROWS ? 16 : 5>([&](u32 slot, int expert) {
    if (DOWN_ROWS && expert < 0 && blockIdx.x == 0) args.schedule.slot_rows[slot] = SlotRow::none();
    if (expert < 0) return;
    const u32 token = slot / TOP_K;
    atomicAdd(counts + expert, 1);
    if (!is_own(expert)) return;
    const u32 before = atomicOr(&words_of(expert)[token / 32].mask, 1u << token % 32);
    if (!DOWN_ROWS) has_repeats |= before >> token % 32 & 1;
    if (DOWN_ROWS) own_slots[atomicAdd(&own_count, 1) % LISTED] = slot;
  });
  has_repeats = __syncthreads_or(has_repeats);
  if (const int expert = first_expert + threadIdx.x / 32; is_own(expert) && expert < EXPERTS) {
    own_rows[expert - first_expert] =
        lay_out_expert(args.schedule, expert, counts, words_of(expert), word_count);
  }
  __syncthreads();
  const bool is_listed = DOWN_ROWS && own_count <= LISTED;
  auto slot_at = [&](int index) { return is_listed ? own_slots[index] : index; };
  args.routing.for_each_slot<5, true>(
      is_listed ? own_count : slots, slot_at, [&](u32 slot, int expert, float weight) {
        if (!is_own(expert)) return;
        const u32 token = slot / TOP_K;
        const TokenWord word = words_of(expert)[token / 32];
        const ExpertRows rows = own_rows[expert - first_expert];
        const u32 earlier = word.earlier + tally(word.mask & ((1u << token % 32) - 1));
        const int row = rows.first + place_of(token, earlier, rows.tally);
        args.schedule.row_tokens[row] = token;
        if (PREPARES) args.down_factors[row] = 1;  // until the gate/up launch finds the row wide
        if (DOWN_ROWS) {
          args.schedule.slot_rows[slot] = {row, weight};
        } else {
          args.schedule.row_weights[row] = has_repeats ? summed_weight(args, token, expert) : weight;
        }
      });
}

// Whether any of these tokens has an expert here. The whole block calls this.
DEVICE bool is_routed(const Arguments& args, int first_token, int tokens) {
  const int end = min(first_token + tokens, int(args.tokens)) * TOP_K;
  bool found = false;
  ROLLED for (int slot = first_token * TOP_K + threadIdx.x; slot < end; slot += THREADS) {
    found |= args.routing.expert_of(slot) >= 0;
  }
  return __syncthreads_or(found);
}

extern "C" __global__ void __launch_bounds__(THREADS, DOWN_ROWS ? 1024 / THREADS : 0)
    fp4gemm_moe_sort(const __grid_constant__ Arguments args) {
  pdl_wait();
  pdl_launch_dependents();
  if (blockIdx.x < SORTING_BLOCKS) {
    sort_slots(args);
  } else {
    const int first_token = (blockIdx.x - SORTING_BLOCKS) * (THREADS / ROW_THREADS);
    if (SPARSE && !is_routed(args, first_token, THREADS / ROW_THREADS)) return;
    // Threads past the last token write it again, with the same bytes.
    const int token = first_token + threadIdx.x / ROW_THREADS;
    prepare_token<ROW_THREADS>(args.x, args.prepared, min(token, int(args.tokens) - 1));
  }
}
