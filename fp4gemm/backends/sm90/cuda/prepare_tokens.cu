// The first launch of `two_pass`: each block quantises one token and prepares it for the GEMM.
#include "tokens.cuh"

struct Arguments {
  DenseTokens x;
  PreparedTokens prepared;
};

extern "C" __global__ void __launch_bounds__(THREADS) fp4gemm_prepare_tokens(const Arguments args) {
  pdl_wait();
  pdl_launch_dependents();
  prepare_token<THREADS>(args.x, args.prepared, blockIdx.x);
}
