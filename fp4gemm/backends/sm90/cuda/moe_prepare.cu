// The third MoE launch: prepares the intermediate for the down GEMM, ROW_THREADS threads to a row.
//
// It has to wait for the whole gate/up launch, since a row is normalised by its top scale.
#include "intermediate.cuh"
#include "schedule.cuh"

struct Arguments {
  Intermediate<K> intermediate;
  PreparedTokens prepared;
  Schedule schedule;
};

// What one 16-byte chunk of a prepared row is made from: a word of each of a step's four blocks.
struct ChunkCodes {
  Octet words = {};
  u32 scales = 0;

  DEVICE int scale(int block) const { return scales >> 8 * block & 255; }
};

DEVICE void prepare_codes(const Intermediate<K>& source, const PreparedTokens& prepared, int row) {
  constexpr int CHUNKS = 8 * STEPS, ROUNDS = ceil_div(CHUNKS, ROW_THREADS);
  const u32 thread = threadIdx.x % ROW_THREADS;
  ChunkCodes codes[ROUNDS];
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    const u32 chunk = i * ROW_THREADS + thread;
    const i64 index = i64(row) * (CHUNKS / 2) + chunk / 2;
    if (chunk < CHUNKS) codes[i] = {source.values[index], ((const u32*)source.scales)[index / 4]};
  }

  ScaleRange range;
  UNROLL for (int i = 0; i < ROUNDS; i++) {
    UNROLL for (int block = 0; block < 4; block++) {
      u32& word = codes[i].words.pair[block];
      // Nothing has written the blocks past K.
      if (K % STEP && (i * ROW_THREADS + thread) / 8 * 4 + block >= K / 32) {
        word = 0;
      } else if (word & 0x77777777 || codes[i].scale(block) == 255) {
        range.include(codes[i].scale(block));
      }
    }
  }
  range = range.across<ROW_THREADS>();
  if (thread == 0) prepared.factors[row] = range.factor();

  UNROLL for (int i = 0; i < ROUNDS; i++) {
    const u32 chunk = i * ROW_THREADS + thread;
    if (chunk >= CHUNKS) break;
    Octet bytes;
    UNROLL for (int block = 0; block < 4; block++) {
      const ByteTable table = e5m2_table(max(range.exponent(codes[i].scale(block)), 1));
      bytes.pair[block] = table.signed_bytes(codes[i].words.pair[block], thread % 2);
    }
    *(Octet*)prepared.chunk(row, chunk / 8, chunk % 8) = bytes;
    if (range.is_wide() && chunk % 2 == 0)
      prepared.write_block_lift(row, chunk / 2, codes[i].scale(chunk / 2 % 4), range);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    fp4gemm_moe_prepare(const __grid_constant__ Arguments args) {
  constexpr int BLOCK_ROWS = THREADS / ROW_THREADS;
  // A run shares one wait and one release, each of which takes as long as a row.
  constexpr int RUN = OVERLAP ? 2 : 1;
  pdl_launch_dependents();
  const int rows = args.schedule.row_count();
  if (!OVERLAP) pdl_wait();
  // Rows that only pad a tile hold any bytes. They are prepared too, and their results are never used.
  ROLLED for (int first = (blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS) * RUN; first < rows;
              first += gridDim.x * BLOCK_ROWS * RUN) {
    if (OVERLAP) args.schedule.progress.wait(first, K / 32);
    ROLLED for (int row = first; row < first + RUN; row++) {
      if constexpr (OPERAND == Type::e5m2) {
        prepare_codes(args.intermediate, args.prepared, row);
      } else {
        prepare_token<ROW_THREADS>(DenseTokens{(const u16*)args.intermediate.values}, args.prepared, row);
      }
      ROW_THREADS > 32 ? __syncthreads() : __syncwarp();
    }
    if (OVERLAP && threadIdx.x % ROW_THREADS == 0) count_with_release(args.schedule.progress.of(first), RUN);
  }
  if (OVERLAP) pdl_wait();  // so that the call ends with its last launch
}
