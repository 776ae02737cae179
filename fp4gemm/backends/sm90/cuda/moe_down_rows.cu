// The fourth MoE launch for many tokens: the down GEMM stores an fp32 row for each sorted row, and then the
// whole grid weights and sums each token's rows, in the order of its slots.
//
// A job is one expert tile x 64 * GROUPS_N columns, and any block can take any job, so every SM has work
// whatever H is. The columns are worked in SLABS slabs, which reuse one buffer. The launch is cooperative,
// since blocks wait for one another before and after they sum a slab.
#include "down_tile.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N, COLUMN_TILES = ceil_div(N, BLOCK_N);
constexpr int SLAB_COLUMNS = ceil_div(COLUMN_TILES, SLABS) * BLOCK_N, SUMMING_THREADS = 32 * CONSUMER_WARPS;

static_assert(METADATA_END == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  DownInputs in;
  float* results;  // [rows][SLAB_COLUMNS]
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
    const i64 row = metadata.tile.first_row + EpilogueMetadata::first_token(0);
    float* corner = args.results + row * SLAB_COLUMNS + warp_column(tile_in_slab, warp) + lane_id() / 4 * 2;
    for_each_fragment(count, count, [&](int i, bool whole) {
      const float4 f = fragment_of(i);
      if (whole || EpilogueMetadata::first_token(i) < count)
        __stcg((float2*)(corner + 8 * i * SLAB_COLUMNS), {f.x, f.z});
      if (whole || EpilogueMetadata::first_token(i) + 1 < count)
        __stcg((float2*)(corner + (8 * i + 1) * SLAB_COLUMNS), {f.y, f.w});
    });
  });
}

// A thread takes four columns of a token at a time, with as many loads in flight as its registers hold.
DEVICE void sum_rows(const Arguments& args, Slab slab) {
  constexpr int LOADS = CONSUMER_WARPS * RESIDENT_BLOCKS > 8 ? 10 : 20;
  constexpr int SLOTS_AT_ONCE = ceil_div(TOP_K, ceil_div(TOP_K, 10)), AT_ONCE = LOADS / SLOTS_AT_ONCE;
  constexpr u32 ROW_QUADS = SLAB_COLUMNS / 4;
  const u32 quads = u32(args.tokens) * ROW_QUADS, stride = gridDim.x * SUMMING_THREADS;
  const u32 wanted_quads = min(slab.tiles * BLOCK_N, N - slab.first * BLOCK_N) / 4;
  ROLLED for (u32 first = blockIdx.x * SUMMING_THREADS + threadIdx.x; first < quads;
              first += AT_ONCE * stride) {
    auto token = [&](int i) { return (first + i * stride) / ROW_QUADS; };
    auto quad = [&](int i) { return (first + i * stride) % ROW_QUADS; };
    auto is_wanted = [&](int i) { return first + i * stride < quads && quad(i) < wanted_quads; };
    float4 totals[AT_ONCE] = {};
    ROLLED for (int first_slot = 0; first_slot < TOP_K; first_slot += SLOTS_AT_ONCE) {
      SlotRow slots[AT_ONCE][SLOTS_AT_ONCE];
      float4 values[AT_ONCE][SLOTS_AT_ONCE] = {};
      auto for_each_load = [&](auto use) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
          UNROLL for (int j = 0; j < SLOTS_AT_ONCE; j++) use(i, first_slot + j, slots[i][j], values[i][j]);
        }
      };
      for_each_load([&](int i, int choice, SlotRow& slot, float4&) {
        if (is_wanted(i) && choice < TOP_K) slot = args.in.schedule.slot_rows[token(i) * TOP_K + choice];
      });
      for_each_load([&](int i, int, SlotRow& slot, float4& value) {
        if (slot.row >= 0) value = __ldcg((const float4*)args.results + i64(slot.row) * ROW_QUADS + quad(i));
      });
      for_each_load(
          [&](int i, int, SlotRow& slot, float4& value) { totals[i] = totals[i] + slot.weight * value; });
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      u16* row = args.y + i64(token(i)) * N + slab.first * BLOCK_N;
      if (is_wanted(i)) ((uint2*)row)[quad(i)] = pack_four<DTYPE>(totals[i]);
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
        schedule.for_each_job<1>(slab.tiles, blockIdx.x, gridDim.x, [&](ExpertTile tile, int tile_in_slab) {
          use(tile, slab.first + tile_in_slab);
        });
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
