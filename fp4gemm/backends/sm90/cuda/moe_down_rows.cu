// The fourth MoE launch for many tokens: the down GEMM stores a row for each sorted row, and then the
// whole grid weights and sums each token's rows, in the order of its slots.
//
// A job is one expert tile x 64 * GROUPS_N columns, and any block can take any job, so every SM has work
// whatever H is. The columns are worked in SLABS slabs, which reuse one buffer. The launch is cooperative,
// since blocks wait for one another before and after they sum a slab.
#include "down_tile.cuh"
#include "partials.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_TILES = ceil_div(N, BLOCK_N);
constexpr int SLAB_COLUMNS = ceil_div(COLUMN_TILES, SLABS) * BLOCK_N, SUMMING_THREADS = 32 * CONSUMER_WARPS;

static_assert(METADATA_END == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  DownInputs in;
  Partials<SLAB_COLUMNS> partials;
  u16* y;
  i64 tokens;
};

// A run of column tiles.
struct Slab {
  const int first, tiles;

  DEVICE explicit Slab(int index)
      : first(index * COLUMN_TILES / SLABS), tiles((index + 1) * COLUMN_TILES / SLABS - first) {}
};

struct GridBarrier {
  u32* arrivals;
  u32 expected = 0;

  DEVICE void wait_for_every_block() {
    expected += gridDim.x;
    sync_threads(1, SUMMING_THREADS);
    if (threadIdx.x == 0) {
      count_with_release(arrivals);
      while (load_with_acquire(arrivals) < expected) continue;
    }
    sync_threads(1, SUMMING_THREADS);
  }
};

DEVICE void store_job(const Arguments& args, Ring& ring, int warp, Slab slab, int tile_in_slab,
                      const EpilogueMetadata& metadata) {
  multiply_job(args.in, ring, warp, slab.first + tile_in_slab, metadata, [&](int count, auto fragment_of) {
    const auto corner = args.partials.corner(metadata.tile.first_row, warp_column(tile_in_slab, warp));
    // A tile owns the rows that pad its last fragment.
    for_each_run(count, [&](int first, int end) {
      UNROLL for (int i = first; i < end; i++) corner.store(i, fragment_of(i), 8 * i < count);
    });
  });
}

// A thread takes a chunk of a token at a time, with as many loads in flight as its registers hold.
DEVICE void sum_rows(const Arguments& args, Slab slab) {
  constexpr int LOADS = CONSUMER_WARPS * RESIDENT_BLOCKS > 8 ? 10 : 20, QUADS = PartialChunk::QUADS;
  constexpr int SLOTS_AT_ONCE = ceil_div(TOP_K, ceil_div(TOP_K, 10));
  constexpr int AT_ONCE = LOADS / (SLOTS_AT_ONCE > QUADS ? SLOTS_AT_ONCE : 2 * QUADS - 1);
  constexpr u32 ROW_CHUNKS = Partials<SLAB_COLUMNS>::ROW_CHUNKS;
  const u32 chunks = u32(args.tokens) * ROW_CHUNKS, stride = gridDim.x * SUMMING_THREADS;
  const u32 wanted_chunks = min(slab.tiles * BLOCK_N, N - slab.first * BLOCK_N) / (4 * QUADS);
  ROLLED for (u32 first = blockIdx.x * SUMMING_THREADS + threadIdx.x; first < chunks;
              first += AT_ONCE * stride) {
    auto token = [&](int i) { return (first + i * stride) / ROW_CHUNKS; };
    auto chunk = [&](int i) { return (first + i * stride) % ROW_CHUNKS; };
    auto is_wanted = [&](int i) { return first + i * stride < chunks && chunk(i) < wanted_chunks; };
    float4 totals[AT_ONCE][QUADS] = {};
    ROLLED for (int first_slot = 0; first_slot < TOP_K; first_slot += SLOTS_AT_ONCE) {
      SlotRow slots[AT_ONCE][SLOTS_AT_ONCE];
      PartialChunk values[AT_ONCE][SLOTS_AT_ONCE];
      auto for_each_load = [&](auto use) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          UNROLL for (int j = 0; j < SLOTS_AT_ONCE; j++) use(i, first_slot + j, slots[i][j], values[i][j]);
        }
      };
      for_each_load([&](int i, int choice, SlotRow& slot, PartialChunk&) {
        slot = SlotRow::none();
        if (is_wanted(i) && choice < TOP_K) slot = args.in.schedule.slot_rows[token(i) * TOP_K + choice];
      });
      for_each_load([&](int i, int, SlotRow& slot, PartialChunk& value) {
        value = {};
        if (slot.row >= 0) value = args.partials.load(slot.row, chunk(i));
      });
      for_each_load([&](int i, int, SlotRow& slot, PartialChunk& value) {
        UNROLL for (int j = 0; j < QUADS; j++) totals[i][j] = totals[i][j] + slot.weight * value.quad(j);
      });
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (!is_wanted(i)) continue;
      uint2* quads = (uint2*)(args.y + i64(token(i)) * N + slab.first * BLOCK_N) + chunk(i) * QUADS;
      const uint2 low = pack_four<DTYPE>(totals[i][0]), high = pack_four<DTYPE>(totals[i][QUADS - 1]);
      if (QUADS == 1)
        *quads = low;
      else
        *(uint4*)quads = {low.x, low.y, high.x, high.y};
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fp4gemm_moe_down_rows(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  const Schedule& schedule = args.in.schedule;
  Ring ring(warp);

  if (warp >= CONSUMER_WARPS) {
    load_jobs(args.in, ring, warp, [&](auto use) {
      ROLLED for (int index = 0; index < SLABS; index++) {
        const Slab slab(index);
        JobWalk<1>(schedule, slab.tiles, blockIdx.x, gridDim.x)
            .for_each([&](ExpertTile tile, int tile_in_slab) { use(tile, slab.first + tile_in_slab); });
      }
    });
  } else {
    consumer_setmaxnreg();
    MetadataRing metadata{ring, 0};
    GridBarrier barrier{&schedule.totals->arrivals};
    ROLLED for (int index = 0; index < SLABS; index++) {
      const Slab slab(index);
      const u32 jobs = schedule.tile_count() * slab.tiles;
      ROLLED for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
        store_job(args, ring, warp, slab, job % slab.tiles, metadata.next(1));
      }
      barrier.wait_for_every_block();
      sum_rows(args, slab);
      if (index + 1 < SLABS) barrier.wait_for_every_block();
    }
  }
}
