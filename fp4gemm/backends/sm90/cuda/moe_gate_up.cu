// The second MoE launch: the gate/up GEMM, with the activation and requantisation in its epilogue.
//
// A job is one expert tile x 32 * GROUPS_N intermediate columns. In each warpgroup two warps multiply a strip
// of gate rows and two the matching strip of up rows, so a group ends with one block for each token.
// Without a gate both strips are up rows, and a group ends with two.
#include "activation.cuh"
#include "intermediate.cuh"
#include "routing.cuh"
#include "schedule.cuh"
#include "tile.cuh"

constexpr int INTERMEDIATE = GATED ? N / 2 : N, INTERMEDIATE_BLOCKS = INTERMEDIATE / STRIP_ROWS;
constexpr int GROUP_BLOCKS = GATED ? 1 : 2;
constexpr int COLUMN_TILES = ceil_div(INTERMEDIATE_BLOCKS, GROUPS_N* GROUP_BLOCKS);
// Gate and up values meet in shared memory, EXCHANGE_TOKENS at a time. The padding avoids bank conflicts.
using Exchange = float[EXCHANGE_TOKENS][64 + 4];

static_assert(RING_BYTES + GROUPS_N * GROUPS_K * sizeof(Exchange) == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  Weights weights;
  PreparedTokens prepared;
  Schedule schedule;
  Intermediate<INTERMEDIATE> intermediate;
  PreparedTokens down_tokens;  // written in its place, with PREPARES
  const void* bias;
  Routing routing;
  i64 late_blocks;
};

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int column_tile, int i) {
  const int block = column_tile * GROUPS_N * GROUP_BLOCKS + (GATED ? i / 2 : i);
  return i64(expert) * STRIPS + GATED * i % 2 * INTERMEDIATE_BLOCKS + min(block, INTERMEDIATE_BLOCKS - 1);
}

// Memory would idle while the sort runs, so a warp asks L2 for the start of the likely first job. The ids
// that it reads before its wait steer nothing else.
DEVICE void prefetch_first_job(const Arguments& args) {
  constexpr int BYTES = 96 * 1024, BYTES_PER_CLOCK = 1500, STEP_BYTES = 2 * GROUPS_N * PIECE_BYTES;
  const int expert = args.routing.likely_expert(blockIdx.x / COLUMN_TILES);
  if (expert >= 0 && elect_one()) {
    Metronome metronome;
    ROLLED for (int step = 0; step < min(BYTES / RESIDENT_BLOCKS / STEP_BYTES, STEPS); step++) {
      metronome.wait(STEP_BYTES, BYTES_PER_CLOCK);
      UNROLL for (int i = 0; i < 2 * GROUPS_N; i++) {
        prefetch_to_l2(args.weights.piece(strip_of(expert, blockIdx.x % COLUMN_TILES, i), step), PIECE_BYTES);
      }
    }
  }
  __syncwarp();
}

// Four values of an exchange, summed over the groups that divide K.
DEVICE float4 summed(const Exchange* parts, int token, int column) {
  float4 sum = *(const float4*)&parts[0][token][column];
  UNROLL for (int part = 1; part < GROUPS_K; part++) sum = sum + *(const float4*)&parts[part][token][column];
  return sum;
}

DEVICE Octet activate(const Exchange* parts, int token, int column) {
  return activate([&](int at) { return summed(parts, token, column + at); }, STRIP_ROWS);
}

// Four lanes activate a group's blocks of one token of the exchange.
DEVICE void store_token(const Arguments& args, const Exchange* parts, int token, int row, int first_block,
                        bool has_row) {
  UNROLL for (int i = 0; i < GROUP_BLOCKS; i++) {
    const bool wanted = has_row && first_block + i < INTERMEDIATE_BLOCKS;
    const Octet values = activate(parts, token, i * STRIP_ROWS + lane_id() % 4 * 8);
    if constexpr (PREPARES) {
      store_prepared<INTERMEDIATE>(args.down_tokens, row, first_block + i, values, wanted);
    } else {
      args.intermediate.store(row, first_block + i, values, wanted);
    }
  }
}

DEVICE i64 warp_strip(const Job& job, int warp) {
  return strip_of(job.tile.expert, job.column_tile, warp / 2 % (2 * GROUPS_N));
}

// A job's tokens, spread over a warp's lanes.
struct LaneTokens {
  int of[ceil_div(BLOCK_M, 32)];

  DEVICE void load(const Schedule& schedule, ExpertTile tile) {
    UNROLL for (int i = 0; i < ceil_div(BLOCK_M, 32); i++) {
      of[i] = 32 * i + lane_id() < tile.count
                  ? load_u32(schedule.row_tokens + tile.first_row + 32 * i + lane_id())
                  : 0;
    }
  }
};

// `tokens` are this job's, and become the next one's once the K loop has freed its registers.
DEVICE void compute_job(const Arguments& args, Ring& ring, int warp, const Job& whole_job, RowInfo rows,
                        LaneTokens& tokens, ExpertTile next) {
  const ExpertTile job = whole_job.tile;
  const int column_tile = whole_job.column_tile;
  const int group = u32(warp) / 4 % GROUPS_N, part = GROUPS_K > 1 ? warp / 4 / GROUPS_N : 0;
  const int first_block = (column_tile * GROUPS_N + group) * GROUP_BLOCKS, lane = lane_id();
  const i64 strip = warp_strip(whole_job, warp);
  const BiasPair<BIAS> bias(args.bias, strip * STRIP_ROWS, warp % 2 * 16 + lane / 4 * 2, STRIP_ROWS);
  auto row_of = [&](int token) { return args.schedule.row_tokens[job.first_row + token]; };
  WarpTile tile{{}, args.weights, args.prepared, strip, rows, {u32(warp), 0}, job.count, row_of};
  tile.compute<true>(ring, LaneFactors(args.prepared, job.count, tokens.of));
  tokens.load(args.schedule, next);

  Exchange* parts = (Exchange*)(shared_memory + RING_BYTES) + group * GROUPS_K;
  UNROLL for (int first = 0; first < BLOCK_M; first += EXCHANGE_TOKENS) {
    if (first >= job.count) break;
    UNROLL for (int i = 0; i < EXCHANGE_TOKENS / 8 && first / 8 + i < FRAGMENTS; i++) {
      const float4 f = part == 0 ? bias.added_to(tile.fragment(first / 8 + i)) : tile.fragment(first / 8 + i);
      const int token = 8 * i + lane % 4 * 2, column = warp % 4 * 16 + lane / 4 * 2;
      *(float2*)&parts[part][token][column] = {f.x, f.z};
      *(float2*)&parts[part][token + 1][column] = {f.y, f.w};
    }
    sync_threads(1 + group, 128 * GROUPS_K);
    if (part == 0 && first + warp % 4 * 8 < job.count) {
      UNROLL for (int run = 0; run < EXCHANGE_TOKENS && first + run < BLOCK_M; run += 32) {
        // The rows that pad a fragment are stored too, or reading them would miss L2.
        const int token = run + warp % 4 * 8 + lane / 4;
        store_token(args, parts, token, job.first_row + first + token, first_block,
                    (first + token & ~7) < job.count);
      }
    }
    sync_threads(1 + group, 128 * GROUPS_K);
  }
  if (OVERLAP && part == GROUPS_K - 1 && warp % 4 == 3 && 8 * lane < job.count) {
    const int blocks = min(max(INTERMEDIATE_BLOCKS - first_block, 0), GROUP_BLOCKS);
    count_with_release(args.schedule.progress.of(job.first_row) + lane, blocks);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTER
    fp4gemm_moe_gate_up(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  Ring ring(warp);
  if (warp == 0) prefetch_first_job(args);
  pdl_wait();
  // The later launches read the schedule as soon as they start. One fence serves them, and it takes several
  // microseconds, so it falls to the block with the fewest jobs.
  if (warp == 0 && blockIdx.x + args.late_blocks + 1 == gridDim.x) fence_before_dependents();
  if (warp == 0) pdl_launch_dependents();
  auto own_jobs = [&] {
    using Jobs = JobWalk<ceil_div(BLOCK_M, 16), true, LATE_PERCENT>;
    return Jobs(args.schedule, args.schedule.tile_count(), COLUMN_TILES, blockIdx.x, gridDim.x,
                args.late_blocks);
  };

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    own_jobs().for_each([&](ExpertTile job, int column_tile) {
      gather_tile(
          ring, args.weights, [&](int i) { return strip_of(job.expert, column_tile, i); }, args.prepared,
          args.schedule.row_tokens + job.first_row, job.count);
    });
    cp_async_wait_all();
  } else {
    consumer_setmaxnreg();
    // A job cannot start without its rows' flags, so they are loaded during the job before.
    auto jobs = own_jobs();
    Job job{}, next;  // only the first `job` is empty
    RowInfo rows, next_rows;
    LaneTokens tokens;
    bool has_next;
    ROLLED do {
      if ((has_next = jobs.next(next))) next_rows = args.weights.row_info(warp_strip(next, warp), warp % 2);
      if (!has_next) next.tile.count = 0;
      if (job.tile.count > 0) {
        compute_job(args, ring, warp, job, rows, tokens, next.tile);
      } else {
        tokens.load(args.schedule, next.tile);
      }
      job = next, rows = next_rows;
    }
    while (has_next);
  }
}
