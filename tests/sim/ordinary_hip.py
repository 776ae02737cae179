"""HIP as people write it for hiprtc. Each case launches its kernel and checks the result."""

import torch

SOURCE = r"""
#include <hip/hip_bf16.h>
#include <hip/hip_fp16.h>

extern "C" __global__ void __launch_bounds__(256, 2)
transpose(const float* in, float* out, int rows, int columns) {
  __shared__ float tile[16][17];
  int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  if (row < rows && column < columns) tile[threadIdx.y][threadIdx.x] = in[row * columns + column];
  __syncthreads();
  row = blockIdx.y * 16 + threadIdx.x, column = blockIdx.x * 16 + threadIdx.y;
  if (row < rows && column < columns) out[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}

__device__ float wave_sum(float value) {
  for (int by = warpSize / 2; by; by /= 2) value += __shfl_down(value, by);
  return value;
}

__global__ void total(const float4* in, float* sum, int* positives, int count) {
  extern __shared__ float partial[];
  float4 own = make_float4(0, 0, 0, 0);
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
    own += in[at];
    if (in[at].x > 0) atomicAdd(positives, 1);
  }
  const float value = wave_sum(own.x + own.y + own.z + own.w);
  if (threadIdx.x % warpSize == 0) partial[threadIdx.x / warpSize] = value;
  __syncthreads();
  if (threadIdx.x < blockDim.x / warpSize) atomicAdd(sum, partial[threadIdx.x]);
}

template <typename Result, int kBlock>
__global__ void normalise(const __hip_bfloat16* in, Result* out) {
  const unsigned at = blockIdx.x * blockDim.x + threadIdx.x;
  const float x = __bfloat162float(in[at]), silu = x / (1 + expf(-x));
  float largest = fabsf(silu);
  for (int mask = 1; mask < kBlock; mask *= 2) largest = fmaxf(largest, __shfl_xor(largest, mask, kBlock));
  out[at] = __float2half(silu / __uint_as_float(__float_as_uint(largest) & 0x7F800000));
}

extern "C" __global__ void votes(const int* in, long long* out) {
  const int own = in[threadIdx.x];
  long long* row = out + 5 * threadIdx.x;
  row[0] = __popcll(__ballot(own > 0)), row[1] = __any(own == 7) + 2 * __all(own < 99);
  row[2] = __shfl(own, 3, 16), row[3] = __shfl_up(own, 2, 8), row[4] = max(min(own, 5), -__clz(own));
}
"""


def transposes_through_shared_memory(compile_kernel):
    x, out = torch.randn(40, 23), torch.zeros(23, 40)
    compile_kernel(SOURCE, "transpose")((2, 3, 1), (16, 16, 1), [x, out, 40, 23])
    assert torch.equal(out, x.T)


def sums_in_a_grid_stride_loop(compile_kernel):
    x, total, positives = torch.randint(-9, 9, (1000, 4)).float(), torch.zeros(1), torch.zeros(1).int()
    compile_kernel(SOURCE, "total")((3, 1, 1), (128, 1, 1), [x, total, positives, 1000], shared_mem=8)
    assert (total, positives) == (x.sum(), (x[:, 0] > 0).sum())


def instantiates_a_template(compile_kernel):
    x, out = torch.randn(8, 32).bfloat16(), torch.zeros(8, 32).half()
    compile_kernel(SOURCE, "normalise<__half, 32>")((2, 1, 1), (128, 1, 1), [x, out])
    silu = torch.nn.functional.silu(x.float())
    torch.testing.assert_close(out, (silu / silu.abs().amax(1, keepdim=True).log2().floor().exp2()).half())


def votes_and_shuffles(compile_kernel):
    x, out = torch.arange(-20, 44).int(), torch.zeros(64, 5, dtype=torch.int64)
    compile_kernel(SOURCE, "votes")((1, 1, 1), (64, 1, 1), [x, out])
    assert out.tolist() == [
        [43, 3, lane // 16 * 16 - 17, own - 2 * (lane % 8 >= 2), max(min(own, 5), 0)]
        for lane, own in enumerate(x.tolist())
    ]


CASES = (
    transposes_through_shared_memory,
    sums_in_a_grid_stride_loop,
    instantiates_a_template,
    votes_and_shuffles,
)
