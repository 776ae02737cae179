// The second MoE launch: the gate/up GEMM, with SwiGLU and requantisation in its epilogue.
//
// A job is one expert tile x 32 * GROUPS_N intermediate columns. In each warpgroup two warps multiply a strip
// of gate rows and two the matching strip of up rows, so a group ends with one MXFP4 block for each token.
#include "schedule.cuh"
#include "tile.cuh"

constexpr int INTERMEDIATE = N / 2, GATE_STRIPS = STRIPS / 2, COLUMN_TILES = ceil_div(GATE_STRIPS, GROUPS_N);
// Gate and up values meet in shared memory, 32 tokens at a time. The padding avoids bank conflicts.
using Exchange = float[32][64 + 4];

struct Arguments {
  Weights weights;
  StagedTokens staged;
  Schedule schedule;
  Intermediate<INTERMEDIATE> intermediate;
  const void* bias;
};

// The strip of the bank that warps 2i and 2i + 1 multiply.
DEVICE i64 strip_of(int expert, int column_tile, int i) {
  return i64(expert) * STRIPS + i % 2 * GATE_STRIPS + min(column_tile * GROUPS_N + i / 2, GATE_STRIPS - 1);
}

// Spelled operation for operation as in reference.py. The comparisons let NaN through.
DEVICE float swiglu(float gate, float up) {
  if (HAS_LIMIT) {
    gate = gate > LIMIT ? LIMIT : gate;
    up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  }
  return gate * __frcp_rn(__fadd_rn(1, expf(-ALPHA * gate))) * __fadd_rn(up, UP_OFFSET);
}

DEVICE Octet activate(const float* gate, const float* up) {
  Octet x;
  UNROLL for (int i = 0; i < 2; i++) {
    const float4 g = ((const float4*)gate)[i], u = ((const float4*)up)[i];
    x.pair[2 * i] = pack_pair<DTYPE>(swiglu(g.x, u.x), swiglu(g.y, u.y));
    x.pair[2 * i + 1] = pack_pair<DTYPE>(swiglu(g.z, u.z), swiglu(g.w, u.w));
  }
  return x;
}

DEVICE void compute_job(const Arguments& args, Ring& ring, int warp, ExpertTile job, int column_tile) {
  const int group = GROUPS_N > 1 ? warp / 4 : 0, block = column_tile * GROUPS_N + group, lane = lane_id();
  const i64 strip = strip_of(job.expert, column_tile, warp / 2);
  const BiasPair<BIAS> bias(args.bias, strip * STRIP_ROWS, warp % 2 * 16 + lane / 4 * 2, STRIP_ROWS);
  WarpTile tile(args.weights, args.staged, strip, warp, job.count,
                [&](int token) { return args.schedule.row_tokens[job.first_row + token]; });
  tile.multiply_narrowest(ring);
  tile.template to_true_values<true>(true);

  Exchange& exchange = ((Exchange*)(shared_memory + RING_BYTES))[group];
  UNROLL for (int first = 0; first < BLOCK_M; first += 32) {
    if (first >= job.count) break;
    UNROLL for (int i = 0; i < 4 && first / 8 + i < FRAGMENTS; i++) {
      const float4 f = bias.added_to(tile.fragment(first / 8 + i));
      const int token = 8 * i + lane % 4 * 2, column = warp % 4 * 16 + lane / 4 * 2;
      *(float2*)&exchange[token][column] = {f.x, f.z};
      *(float2*)&exchange[token + 1][column] = {f.y, f.w};
    }
    sync_threads(1 + group, 128);
    if (const int token = warp % 4 * 8 + lane / 4; first + warp % 4 * 8 < job.count) {
      const Octet x = activate(&exchange[token][lane % 4 * 8], &exchange[token][32 + lane % 4 * 8]);
      const bool wanted = first + token < job.count && block < GATE_STRIPS;
      args.intermediate.store(job.first_row + first + token, 4 * block + lane % 4, x, wanted);
    }
    sync_threads(1 + group, 128);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    moe_gate_up(const __grid_constant__ Arguments args) {
  const int warp = warp_id();
  auto for_each_job = [&](auto use) { args.schedule.for_each_job<COLUMN_TILES>(blockIdx.x, gridDim.x, use); };
  Ring ring;
  Ring::open();
  wait_for_previous_kernel();
  // Only now, so that the later launches can read the schedule as soon as they start.
  let_next_kernel_start();

  if (warp >= MULTIPLYING_WARPS) {
    become_loader();
    const int gatherer = threadIdx.x - 32 * (MULTIPLYING_WARPS + 1);
    if (warp == MULTIPLYING_WARPS && lane_id() == 0) {
      for_each_job([&](ExpertTile job, int column_tile) {
        load_weights(ring, args.weights, 0, [&](int i) { return strip_of(job.expert, column_tile, i); });
      });
    } else if (gatherer >= 0 && gatherer < GATHERING_THREADS) {
      for_each_job([&](ExpertTile job, int) {
        gather_tokens(ring, args.staged, gatherer, args.schedule.row_tokens + job.first_row, job.count);
      });
      wait_for_own_copies();
    }
  } else {
    become_multiplier();
    for_each_job([&](ExpertTile job, int column_tile) { compute_job(args, ring, warp, job, column_tile); });
  }
}
