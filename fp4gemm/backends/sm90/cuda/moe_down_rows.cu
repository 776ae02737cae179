// The down GEMM for many tokens: it stores each sorted row's results, for moe_sum_rows to add up.
//
// A job is one expert tile x 64 * GROUPS_N columns of one slab. Blocks take jobs from one queue, and none
// waits for another. One producer warp loads, and one stores what the consumers have staged.
#include "down_tile.cuh"
#include "partials.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N;
constexpr int NO_JOB = -1;  // as a column tile, after a block's last job

// A job's results on their way out.
struct alignas(16) Staging {
  PlaneRow values[GROUPS_N][BLOCK_M];
  uchar4 scales[GROUPS_N][BLOCK_M];
  int first_row, count, column_tile, padding;
  u64 filled, emptied;  // barriers
};

constexpr int STAGING_START = round_up(METADATA_END, 128);

static_assert(STAGING_START + sizeof(Staging) == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  DownInputs inputs;
  Partials partials;
  u32* taken_jobs;  // beyond each block's first
};

DEVICE Staging& staging() { return *(Staging*)(shared_memory + STAGING_START); }

DEVICE u8& staged_scale(u32 warp, int token) { return ((u8*)&staging().scales[warp / 4][token])[warp % 4]; }

// The scales of a lane's two tokens, one in each half of the word.
DEVICE u32 partial_scales(float4 f) {
  const float first = fmaxf(fabsf(f.x), fabsf(f.z)), second = fmaxf(fabsf(f.y), fabsf(f.w));
  u32 largest = permute_bytes(__float_as_uint(first), __float_as_uint(second), 0x7632);
  UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) {
    largest = pair_max(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
  }
  return (pair_max(largest, twice((PARTIAL_POWER + 1) << 7)) >> 7 & twice(255)) - twice(PARTIAL_POWER);
}

DEVICE void stage_fragment(u32 warp, int fragment, float4 f) {
  const u32 token = EpilogueMetadata::first_token(fragment), column = warp % 4 * 16 + lane_id() / 4 * 2;
  PlaneRow& first = staging().values[warp / 4][token];
  uint4* chunk = first.chunks + swizzled(column / CHUNK_COLUMNS, EpilogueMetadata::first_token(0));
  if constexpr (FP32_PARTIALS) {
    ((float2*)chunk)[column / 2 % 2] = {f.x, f.z};
    ((float2*)(chunk + PLANE_CHUNKS))[column / 2 % 2] = {f.y, f.w};
  } else {
    ((u32*)chunk)[column / 2 % 4] = pack_pair<Type::fp16>(f.x, f.z);
    ((u32*)(chunk + PLANE_CHUNKS))[column / 2 % 4] = pack_pair<Type::fp16>(f.y, f.w);
  }
}

// In fp16, scales each token's 16 columns by their own largest magnitude.
template <typename FragmentOf>
DEVICE void stage_true_values(u32 warp, int count, FragmentOf fragment_of) {
  const u32 which = lane_id() / 4 % 2;
  for_each_run(count, [&](int first, int end) {
    UNROLL for (int i = first; i < end; i++) {
      float4 f = fragment_of(i);
      if (!FP32_PARTIALS) {
        const u32 scales = partial_scales(f), inverses = (twice(254) - scales) << 7;
        const float even = to_float<Type::bf16>(inverses), odd = to_float<Type::bf16>(inverses >> 16);
        f = {f.x * even, f.y * odd, f.z * even, f.w * odd};
        staged_scale(warp, EpilogueMetadata::first_token(i) + which) = scales >> 16 * which;
      }
      stage_fragment(warp, i, f);
    }
  });
}

// Orders values by magnitude, but with zero last. Doubling drops the sign. ptxas cannot know that z is 1, so
// it multiplies, which spares the busier ALU.
DEVICE u32 magnitude_key(float value) { return __float_as_uint(value) * (2 * gridDim.z) - 1; }

// Finding those magnitudes takes longer than a short K loop. But normalised FP8 products have a bound, which
// gives a scale without looking. If no result is subnormal under it, fp16 keeps the same bits of each, and
// this is true.
template <typename Tile>
DEVICE bool stage_by_bound(u32 warp, const Tile& tile, const EpilogueMetadata& metadata) {
  constexpr int BOUND_POWER = 16 + (E4M3 ? 9 : 16) + log2_above(K), SHIFT = BOUND_POWER - (PARTIAL_POWER + 1);
  const int top = __reduce_max_sync(ALL_LANES, max(tile.rows.top(0), tile.rows.top(1)));
  // A row far below the rest must stay above zero, to be caught.
  auto factor = [&](int row) {
    return __uint_as_float((127 - SHIFT + max(int(tile.rows.top(row)) - top, -50)) << 23);
  };
  const float first_row = factor(0), second_row = factor(1);

  bool fits = true;
  UNROLL for (int first = 0; first < BLOCK_M; first += 32) {
    const int token = min(first + lane_id(), BLOCK_M - 1);
    // From 255 up, the token has a NaN or is wide.
    const int field = __float_as_uint(metadata.factors[token]) >> 23,
              scale = field + top - (127 + NORMAL_ROW_POWER) + SHIFT;
    fits &= (token >= tile.count) | ((field < 255) & (scale > 16) & (scale < 238));
    staged_scale(warp, token) = scale;
  }
  u32 least = magnitude_key(0);
  for_each_run(tile.count, [&](int first, int end) {
    UNROLL for (int i = first; i < end; i++) {
      float4 f = tile.fragment(i);
      f = {f.x * first_row, f.y * first_row, f.z * second_row, f.w * second_row};
      stage_fragment(warp, i, f);
      least = __vimin3_u32(least, magnitude_key(f.x), magnitude_key(f.y));
      least = __vimin3_u32(least, magnitude_key(f.z), magnitude_key(f.w));
    }
  });
  return __all_sync(ALL_LANES, fits & (least >= magnitude_key(0x1p-14f)));
}

// Each consumer warp calls this once it has staged its columns.
DEVICE void hand_to_storer(const EpilogueMetadata& metadata, u32 warp) {
  if (warp == 0) {  // With a test for one thread here, ptxas uses no uniform registers.
    staging().first_row = metadata.tile.first_row, staging().count = metadata.tile.count;
    staging().column_tile = metadata.column_tile;
  }
  fence_async_proxy();
  __syncwarp();
  if (lane_id() == 0) barrier_arrive(shared_address(&staging().filled));
}

DEVICE void compute_jobs(const DownInputs& in, Ring& ring, u32 warp) {
  MetadataRing metadata_ring{ring, 0};
  u32 phase = 1;
  auto wait_for_room = [&] { barrier_wait(shared_address(&staging().emptied), phase); };
  const EpilogueMetadata* metadata;
  auto next_job = [&] {
    metadata = &metadata_ring.next(1);
    ring.wait_until_full();
    return __shfl_sync(ALL_LANES, metadata->column_tile, 0);
  };
  ROLLED for (int column_tile; (column_tile = next_job()) != NO_JOB; phase ^= 1) {
    auto by_bound = [&](const auto& tile) {
      wait_for_room();
      return FP8 && BIAS == Type::none && !FP32_PARTIALS && stage_by_bound(warp, tile, *metadata);
    };
    multiply_job(in, ring, warp, column_tile, *metadata, by_bound, [&](int count, auto fragment_of) {
      wait_for_room();
      stage_true_values(warp, count, fragment_of);
    });
    hand_to_storer(*metadata, warp);
  }
  wait_for_room();
  hand_to_storer(*metadata, warp);
}

// A job's number is asked for two jobs ahead and its tile one ahead, so that neither is waited for.
DEVICE void load_jobs(const Arguments& args, Ring& ring) {
  const DownInputs& in = args.inputs;
  const u32 first_tile = u32(args.partials.first_column) / BLOCK_N,
            column_tiles = u32(args.partials.columns) / BLOCK_N,
            jobs = in.schedule.tile_count() * column_tiles;
  uint2 next_tile;
  int next_column_tile;
  auto look_up = [&](u32 number) {
    next_column_tile = number < jobs ? first_tile + number % column_tiles : NO_JOB;
    if (number < jobs) next_tile = in.schedule.tiles[number / column_tiles];
  };
  auto next_job = [&] { return Job{ExpertTile::unpacked(next_tile), u32(next_column_tile)}; };
  look_up(blockIdx.x);
  u32 taken = fetch_and_count(args.taken_jobs);
  // The first weights need not wait for the launch ahead.
  int early_stages = min(STAGES, TILE_STAGES);
  if (next_column_tile != NO_JOB && elect_one()) {
    ROLLED for (int stage = 0; stage < early_stages; stage++) {
      load_job_weights(in, ring, stage, stage, next_job());
    }
  }
  pdl_wait();

  MetadataRing metadata_ring{ring, 0};
  ROLLED for (; next_column_tile != NO_JOB; early_stages = 0) {
    const Job job = next_job();
    look_up(gridDim.x + __shfl_sync(ALL_LANES, taken, 0));
    taken = fetch_and_count(args.taken_jobs);
    EpilogueMetadata& metadata = metadata_ring.next(1);
    fill_job(ring, [&](int slot, int stage) {
      if (stage >= early_stages) load_job_weights(in, ring, slot, stage, job);
      load_job_tokens(in, ring, slot, stage, job, metadata);
    });
  }
  const u32 full = ring.full_barrier(ring.next_empty());
  if (elect_one()) {
    metadata_ring.next(1).column_tile = NO_JOB;
    barrier_arrive(full), barrier_arrive(full);  // for the weights, and for the tokens
  }
}

// One thread does this.
DEVICE void store_jobs(const Partials& partials) {
  const Staging& job = staging();
  ROLLED for (u32 phase = 0;; phase ^= 1) {
    barrier_wait(shared_address(&job.filled), phase);
    if (job.column_tile == NO_JOB) return tma_wait_until_stored();
    const u32 first_plane = job.column_tile * GROUPS_N - u32(partials.first_column) / PLANE_COLUMNS;
    UNROLL for (int group = 0; group < GROUPS_N && job.count > 0; group++) {
      const u64 at = partials.index(first_plane + group, job.first_row);
      tma_store(partials.values + at, job.values[group], job.count * sizeof(PlaneRow));
      if (!FP32_PARTIALS) tma_store(partials.scales + at, job.scales[group], 4 * round_up(job.count, 8));
    }
    tma_commit();
    tma_wait_until_read();
    barrier_arrive(shared_address(&job.emptied));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fp4gemm_moe_down_rows(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  if (warp == CONSUMER_WARPS + 1 && elect_one()) {
    barrier_init(shared_address(&staging().filled), CONSUMER_WARPS);
    barrier_init(shared_address(&staging().emptied), 1);
  }
  Ring ring(warp);

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    if (warp == CONSUMER_WARPS) {
      load_jobs(args, ring);
    } else if (warp == CONSUMER_WARPS + 1 && elect_one()) {
      pdl_wait();
      store_jobs(args.partials);
    }
  } else {
    consumer_setmaxnreg();
    pdl_wait();
    compute_jobs(args.inputs, ring, warp);
  }
}
