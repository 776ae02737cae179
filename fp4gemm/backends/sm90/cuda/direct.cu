// The `direct` route: one launch that quantises x as it goes, on the bf16 tensor cores.
//
// A block computes BLOCK_M tokens x 16 * WARPS_N columns, with K divided among WARPS_K teams of warps. In a
// round, a team issues all its loads for ROUND_STEPS steps of 128, rounds that slice of x together, passes it
// through shared memory, and multiplies.
#include "output.cuh"
#include "weights.cuh"

constexpr int WARPS = WARPS_N * WARPS_K, TOKEN_GROUPS = BLOCK_M / 8;
constexpr int COLUMN_TILES = ceil_div(N, 16 * WARPS_N);
constexpr int STEPS_AT_ONCE = WARPS_K * ROUND_STEPS, ROUNDS = ceil_div(STEPS, STEPS_AT_ONCE);
constexpr bool RAGGED_K = K % (STEPS_AT_ONCE * STEP) != 0;
// A warp's load of x is one step of two tokens. These are whole cache lines, which L2 serves fastest.
constexpr int TEAM_LOADS = ROUND_STEPS * BLOCK_M / 2, LOADS = ceil_div(TEAM_LOADS, WARPS_N);

using Reduction = SplitKReduction<TOKEN_GROUPS, WARPS_N, WARPS_K>;

struct Arguments {
  Weights weights;
  const u16* x;
  const void* bias;
  u16* y;
  i64 tokens;
};

// An octet's place in a team's slice: [step][token group][word][reading lane], free of bank conflicts.
DEVICE int slice_index(int step_and_group, int word, int reader) {
  return (step_and_group * 4 + word) * 32 + (reader ^ 2 * word);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) fp4gemm_direct(const Arguments args) {
  extern __shared__ Octet slices[];
  const int lane = lane_id(), warp = threadIdx.x / 32, column_warp = warp % WARPS_N, team = warp / WARPS_N;
  const u32 tile = blockIdx.x;
  const int tokens = args.tokens, first_token = tile / COLUMN_TILES * BLOCK_M;
  const int first_column = tile % COLUMN_TILES * 16 * WARPS_N, column = first_column + 16 * column_warp;
  const int strip = min(column / STRIP_ROWS, STRIPS - 1), half = column / 16 % 2;
  Octet* slice = slices + team * TEAM_LOADS * 32;
  const Reduction reduction{(u8*)(slices + WARPS_K * TEAM_LOADS * 32)};

  Octet x[LOADS];
  WeightStep w[ROUND_STEPS];
  auto load_round = [&](int round) {
    const int first_step = round * STEPS_AT_ONCE + team * ROUND_STEPS;
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int load = min(i * WARPS_N + column_warp, TEAM_LOADS - 1);
      const int token = min(first_token + load % (BLOCK_M / 2) * 2 + lane / 16, tokens - 1);
      const int k = (first_step + load / (BLOCK_M / 2)) * STEP + lane % 16 * 8;
      x[i] = RAGGED_K && k >= K ? Octet{} : as_octet(load_once<false>(args.x + i64(token) * K + k));
    }
    UNROLL for (int i = 0; i < ROUND_STEPS; i++) {
      const int step = first_step + i;
      w[i] = RAGGED_K && step >= STEPS ? WeightStep{}
                                       : load_weight_step<EVICT>(args.weights.piece(strip, step), half);
    }
  };
  auto sync_team = [] { WARPS_N > 1 ? __syncthreads() : __syncwarp(); };

  pdl_wait();
  load_round(0);
  const RowInfo rows = args.weights.row_info(strip, half);
  const BiasPair<BIAS> bias(args.bias, 0, column + lane / 4 * 2, N);
  __syncwarp();

  float4 results[TOKEN_GROUPS] = {};
  ROLLED for (int round = 0; round < ROUNDS; round++) {
    UNROLL for (int i = 0; i < LOADS; i++) {
      const int load = i * WARPS_N + column_warp;
      if (TEAM_LOADS % WARPS_N != 0 && load >= TEAM_LOADS) break;
      slice[slice_index(load / 4, lane % 4, load % 4 * 8 + lane / 4)] =
          QUANTIZE ? round_activations(x[i]).true_values() : rotated(x[i]);
    }
    sync_team();
    WeightStep current[ROUND_STEPS];
    UNROLL for (int i = 0; i < ROUND_STEPS; i++) current[i] = w[i];
    if (round + 1 < ROUNDS) load_round(round + 1);
    UNROLL for (int i = 0; i < ROUND_STEPS; i++) {
      UNROLL for (int word = 0; word < 4; word++) {
        const ExactWeights weights(current[i], rows, word);
        UNROLL for (int group = 0; group < TOKEN_GROUPS; group++) {
          const Octet octet = slice[slice_index(i * TOKEN_GROUPS + group, word, lane)];
          weights.multiply<QUANTIZE ? Type::bf16 : DTYPE>(results[group], octet);
        }
      }
    }
    if (round + 1 < ROUNDS) sync_team();
  }

  reduction.sum(
      column_warp, team,
      [&](int group) { return team == 0 ? bias.added_to(results[group]) : results[group]; },
      [&](int group, float4 total) {
        store_fragment(args.y, tokens, first_token + 8 * group, column, total);
      });
}
