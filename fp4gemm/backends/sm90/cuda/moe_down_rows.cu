// The down GEMM for many tokens: it stores each sorted row's results, for moe_sum_rows to add up.
//
// A job is one expert tile x 64 * GROUPS_N columns of one slab. No block waits for another.
#include "down_tile.cuh"
#include "partials.cuh"

constexpr int BLOCK_N = 64 * GROUPS_N;

// A warpgroup's 64 columns of a token, on their way to a whole cache line. Its size avoids bank conflicts.
struct alignas(16) StagedRow {
  u32 pairs[4][8];
  u8 scales[16];
};

static_assert(METADATA_END + !FP32_PARTIALS * GROUPS_N * BLOCK_M * sizeof(StagedRow) == SHARED_BYTES,
              "geometry/ must agree");

struct Arguments {
  DownInputs inputs;
  Partials partials;
};

// The scales of a lane's two tokens, one in each half of the word.
DEVICE u32 partial_scales(float4 f) {
  const float first = fmaxf(fabsf(f.x), fabsf(f.z)), second = fmaxf(fabsf(f.y), fabsf(f.w));
  u32 largest = permute_bytes(__float_as_uint(first), __float_as_uint(second), 0x7632);
  UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) {
    largest = pair_max(largest, __shfl_xor_sync(ALL_LANES, largest, lanes));
  }
  return (pair_max(largest, twice((PARTIAL_POWER + 1) << 7)) >> 7 & twice(255)) - twice(PARTIAL_POWER);
}

DEVICE void stage_fragment(StagedRow* rows, u32 warp, int fragment, float4 f) {
  StagedRow* two = rows + EpilogueMetadata::first_token(fragment);
  two[0].pairs[warp % 4][lane_id() / 4] = pack_pair<Type::fp16>(f.x, f.z);
  two[1].pairs[warp % 4][lane_id() / 4] = pack_pair<Type::fp16>(f.y, f.w);
}

// Scales each token's 16 columns by their own largest magnitude.
template <typename FragmentOf>
DEVICE void stage_true_values(StagedRow* rows, u32 warp, int count, FragmentOf fragment_of) {
  const u32 which = lane_id() / 4 % 2;
  for_each_run(count, [&](int first, int end) {
    UNROLL for (int i = first; i < end; i++) {
      const float4 f = fragment_of(i);
      const u32 scales = partial_scales(f), inverses = (twice(254) - scales) << 7;
      const float even = to_float<Type::bf16>(inverses), odd = to_float<Type::bf16>(inverses >> 16);
      stage_fragment(rows, warp, i, {f.x * even, f.y * odd, f.z * even, f.w * odd});
      rows[EpilogueMetadata::first_token(i) + which].scales[warp % 4] = scales >> 16 * which;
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
DEVICE bool stage_by_bound(StagedRow* rows, u32 warp, const Tile& tile, const EpilogueMetadata& metadata) {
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
    rows[token].scales[warp % 4] = scale;
  }
  u32 least = magnitude_key(0);
  for_each_run(tile.count, [&](int first, int end) {
    UNROLL for (int i = first; i < end; i++) {
      float4 f = tile.fragment(i);
      f = {f.x * first_row, f.y * first_row, f.z * second_row, f.w * second_row};
      stage_fragment(rows, warp, i, f);
      least = __vimin3_u32(least, magnitude_key(f.x), magnitude_key(f.y));
      least = __vimin3_u32(least, magnitude_key(f.z), magnitude_key(f.w));
    }
  });
  return __all_sync(ALL_LANES, fits & (least >= magnitude_key(0x1p-14f)));
}

// `column` is the warpgroup's first.
DEVICE void store_staged(const Partials& partials, const StagedRow* rows, int first_row, int column,
                         int count) {
  const u32 thread = threadIdx.x % 128;
  uint4 chunks[ceil_div(BLOCK_M, 16)];
  UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 16); i++) {
    chunks[i] = ((const uint4*)rows[16 * i + thread / 8 % BLOCK_M].pairs)[thread % 8];
  }
  uint4* to = partials.chunk(first_row + thread / 8, column + thread % 8 * 8);
  UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 16); i++, to += 16 / CHUNK_COLUMNS * partials.columns) {
    store_if(16 * i + thread / 8 < count, to, chunks[i]);
  }
  UNROLL for (int first = 0; first < BLOCK_M; first += 128) {
    const int row = first + thread;
    if (row < count) *partials.four_scales(first_row + row, column) = *(const u32*)rows[row].scales;
  }
}

template <typename FragmentOf>
DEVICE void store_fp32(const Partials& partials, u32 warp, int first_row, int column, int count,
                       FragmentOf fragment_of) {
  UNROLL for (int i = 0; i < FRAGMENTS; i++) {
    // A tile owns the rows that pad its last fragment.
    if (8 * i >= count) break;
    const float4 f = fragment_of(i);
    const int row = first_row + 8 * i + lane_id() % 4 * 2;
    ((float2*)partials.chunk(row, column + warp % 4 * 16))[lane_id() / 4] = {f.x, f.z};
    ((float2*)partials.chunk(row + 1, column + warp % 4 * 16))[lane_id() / 4] = {f.y, f.w};
  }
}

DEVICE void compute_job(const Arguments& args, Ring& ring, u32 warp, int column_tile,
                        const EpilogueMetadata& metadata) {
  const Partials& partials = args.partials;
  const int column = warp_column(column_tile, warp & ~3) - int(partials.first_column);
  StagedRow* rows = (StagedRow*)(shared_memory + METADATA_END) + warp / 4 * BLOCK_M;
  // The warpgroup has finished storing its last job's rows.
  if (!FP32_PARTIALS) sync_threads(1 + warp / 4, 128);
  auto by_bound = [&](const auto& tile) {
    return FP8 && BIAS == Type::none && !FP32_PARTIALS && stage_by_bound(rows, warp, tile, metadata);
  };
  multiply_job(args.inputs, ring, warp, column_tile, metadata, by_bound, [&](int count, auto fragment_of) {
    if constexpr (FP32_PARTIALS) {
      store_fp32(partials, warp, metadata.tile.first_row, column, count, fragment_of);
    } else {
      stage_true_values(rows, warp, count, fragment_of);
    }
  });
  if (FP32_PARTIALS) return;
  sync_threads(1 + warp / 4, 128);
  store_staged(partials, rows, metadata.tile.first_row, column, metadata.tile.count);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fp4gemm_moe_down_rows(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  const u32 first_tile = u32(args.partials.first_column) / BLOCK_N,
            column_tiles = u32(args.partials.columns) / BLOCK_N;
  Ring ring(warp);
  MetadataRing metadata{ring, 0};
  pdl_wait();
  const u32 tiles = args.inputs.schedule.tile_count();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    JobWalk<1> jobs(args.inputs.schedule, tiles, column_tiles, blockIdx.x, gridDim.x);
    if (warp == CONSUMER_WARPS) {
      Pacer pacer;
      jobs.for_each([&](ExpertTile tile, int column_tile) {
        load_job_weights(args.inputs, ring, pacer, tile.expert, first_tile + column_tile);
      });
    } else if (warp == CONSUMER_WARPS + 1) {
      jobs.for_each([&](ExpertTile tile, int column_tile) {
        load_job_tokens(args.inputs, ring, tile, first_tile + column_tile, metadata.next(1));
      });
    }
  } else {
    consumer_setmaxnreg();
    const u32 jobs = tiles * column_tiles, stride = gridDim.x % column_tiles;
    u32 column_tile = blockIdx.x % column_tiles;
    ROLLED for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
      compute_job(args, ring, warp, first_tile + column_tile, metadata.next(1));
      column_tile += column_tile + stride < column_tiles ? stride : stride - column_tiles;
    }
  }
}
