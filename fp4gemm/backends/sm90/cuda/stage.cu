// The first launch of `two_pass`: each block quantises one token and stages it for the GEMM.
#include "staged.cuh"

struct Arguments {
  DenseTokens x;
  StagedTokens staged;
};

extern "C" __global__ void __launch_bounds__(THREADS) stage(const Arguments args) {
  let_next_kernel_start();
  stage_token<THREADS>(args.x, args.staged, blockIdx.x);
}
