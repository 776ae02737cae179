// The third MoE launch: stages the intermediate for the down GEMM, ROW_THREADS threads to a row.
//
// It has to wait for the whole gate/up launch, since a row is normalised by its top scale.
#include "schedule.cuh"
#include "staged.cuh"

struct Arguments {
  Intermediate<K> intermediate;
  StagedTokens staged;
  Schedule schedule;
};

extern "C" __global__ void __launch_bounds__(THREADS) moe_stage(const __grid_constant__ Arguments args) {
  constexpr int BLOCK_ROWS = THREADS / ROW_THREADS;
  let_next_kernel_start();
  const int rows = args.schedule.row_count();
  wait_for_previous_kernel();
  // Rows that only pad a tile hold any bytes. They are staged too, and their results are never used.
  ROLLED for (int row = blockIdx.x * BLOCK_ROWS + threadIdx.x / ROW_THREADS; row < rows;
              row += gridDim.x * BLOCK_ROWS) {
    if constexpr (QUANTIZE) {
      stage_token<ROW_THREADS>(args.intermediate, args.staged, row);
    } else {
      stage_token<ROW_THREADS>(DenseTokens{(const u16*)args.intermediate.values}, args.staged, row);
    }
    if (ROW_THREADS > 32) __syncthreads();
  }
}
