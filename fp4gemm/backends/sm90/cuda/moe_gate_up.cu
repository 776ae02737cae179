// The second MoE launch: the gate/up GEMM, with SwiGLU and requantisation in its epilogue.
//
// A job is one expert tile x 32 * GROUPS_N intermediate columns. In each warpgroup two warps multiply a strip
// of gate rows and two the matching strip of up rows, so a group ends with one MXFP4 block for each token.
#include "intermediate.cuh"
#include "schedule.cuh"
#include "tile.cuh"

constexpr int INTERMEDIATE = N / 2, GATE_STRIPS = STRIPS / 2, COLUMN_TILES = ceil_div(GATE_STRIPS, GROUPS_N);
// Gate and up values meet in shared memory, 32 tokens at a time. The padding avoids bank conflicts.
using Exchange = float[32][64 + 4];

static_assert(RING_BYTES + GROUPS_N * GROUPS_K * sizeof(Exchange) == SHARED_BYTES, "geometry/ must agree");

struct Arguments {
  Weights weights;
  PreparedTokens prepared;
  Schedule schedule;
  Intermediate<INTERMEDIATE> intermediate;
  const void* bias;
};

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int column_tile, int i) {
  return i64(expert) * STRIPS + i % 2 * GATE_STRIPS + min(column_tile * GROUPS_N + i / 2, GATE_STRIPS - 1);
}

// 1 / d for d >= 1, rounded as division rounds it, but with no branch: results under 2^-125 become zero.
DEVICE float reciprocal(float d) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(d));
  return d > 0x1p125f ? 0 : fmaf(r, fmaf(-d, r, 1), r);
}

// Spelled operation for operation as in reference.py. The comparisons let NaN through.
DEVICE float swiglu(float gate, float up) {
  if (HAS_LIMIT) {
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  }
  return gate * reciprocal(__fadd_rn(1, expf(-ALPHA * gate))) * __fadd_rn(up, UP_OFFSET);
}

// Four values of an exchange, summed over the groups that divide K.
DEVICE float4 summed(const Exchange* parts, int token, int column) {
  float4 sum = *(const float4*)&parts[0][token][column];
  UNROLL for (int part = 1; part < GROUPS_K; part++) sum = sum + *(const float4*)&parts[part][token][column];
  return sum;
}

DEVICE Octet activate(const Exchange* parts, int token, int column) {
  Octet x;
  UNROLL for (int i = 0; i < 2; i++) {
    const float4 g = summed(parts, token, column + 4 * i), u = summed(parts, token, 32 + column + 4 * i);
    x.pair[2 * i] = pack_pair<DTYPE>(swiglu(g.x, u.x), swiglu(g.y, u.y));
    x.pair[2 * i + 1] = pack_pair<DTYPE>(swiglu(g.z, u.z), swiglu(g.w, u.w));
  }
  return x;
}

DEVICE void compute_job(const Arguments& args, Ring& ring, int warp, ExpertTile job, int column_tile) {
  const int group = u32(warp) / 4 % GROUPS_N, part = GROUPS_K > 1 ? warp / 4 / GROUPS_N : 0;
  const int block = column_tile * GROUPS_N + group, lane = lane_id();
  const i64 strip = strip_of(job.expert, column_tile, warp / 2 % (2 * GROUPS_N));
  const BiasPair<BIAS> bias(args.bias, strip * STRIP_ROWS, warp % 2 * 16 + lane / 4 * 2, STRIP_ROWS);
  auto row_of = [&](int token) { return args.schedule.row_tokens[job.first_row + token]; };
  WarpTile tile{args.weights, args.prepared, strip, args.weights.row_info(strip, warp % 2),
                warp,         job.count,     row_of};
  const LaneFactors factors(args.prepared, job.count, row_of);
  tile.multiply_narrowest(ring);
  tile.to_true_values(factors, job.count, part == 0);

  Exchange* parts = (Exchange*)(shared_memory + RING_BYTES) + group * GROUPS_K;
  UNROLL for (int first = 0; first < BLOCK_M; first += 32) {
    if (first >= job.count) break;
    UNROLL for (int i = 0; i < 4 && first / 8 + i < FRAGMENTS; i++) {
      const float4 f = part == 0 ? bias.added_to(tile.fragment(first / 8 + i)) : tile.fragment(first / 8 + i);
      const int token = 8 * i + lane % 4 * 2, column = warp % 4 * 16 + lane / 4 * 2;
      *(float2*)&parts[part][token][column] = {f.x, f.z};
      *(float2*)&parts[part][token + 1][column] = {f.y, f.w};
    }
    sync_threads(1 + group, 128 * GROUPS_K);
    if (const int token = warp % 4 * 8 + lane / 4; part == 0 && first + warp % 4 * 8 < job.count) {
      const bool wanted = first + token < job.count && block < GATE_STRIPS;
      args.intermediate.store(job.first_row + first + token, block, activate(parts, token, lane % 4 * 8),
                              wanted);
    }
    sync_threads(1 + group, 128 * GROUPS_K);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fp4gemm_moe_gate_up(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  auto for_each_job = [&](auto use) {
    args.schedule.for_each_job<ceil_div(BLOCK_M, 16)>(COLUMN_TILES, blockIdx.x, gridDim.x, use);
  };
  Ring ring(warp);
  pdl_wait();
  // Only now, so that the later launches can read the schedule as soon as they start.
  pdl_launch_dependents();

  if (warp >= CONSUMER_WARPS) {
    producer_setmaxnreg();
    for_each_job([&](ExpertTile job, int column_tile) {
      gather_tile(
          ring, args.weights, [&](int i) { return strip_of(job.expert, column_tile, i); }, args.prepared,
          args.schedule.row_tokens + job.first_row, job.count);
    });
    cp_async_wait_all();
  } else {
    consumer_setmaxnreg();
    for_each_job([&](ExpertTile job, int column_tile) { compute_job(args, ring, warp, job, column_tile); });
  }
}
