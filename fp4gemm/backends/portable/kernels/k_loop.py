"""The K loop of a whole tile. Weights are the MMA's first operand, so tokens can come eight at a time."""

import triton
import triton.language as tl

from fp4gemm.backends.portable.kernels.decode import decode_tile, to_decode_order
from fp4gemm.backends.portable.kernels.rounding import seen_tile
from fp4gemm.format.kernels.reader import read_blocks


@triton.jit
def multiply_tile(
    x_rows: tl.tensor,
    x_mask: tl.tensor,
    w: tl.tuple,
    w_rows: tl.tensor,
    first_step: tl.tensor,
    last_step: tl.tensor,
    gemm: tl.constexpr,
    quantizer: tl.constexpr,
) -> tl.tensor:
    """The fp32 [block_m, block_n] product over some steps of K. `x_rows` points at each row of x.

    With a `quantizer` x is rounded here. Without one it has been prepared.
    """
    block_m: tl.constexpr = gemm.block_m
    block_n: tl.constexpr = gemm.block_n
    block_k: tl.constexpr = gemm.block_k
    total = tl.zeros((block_n, block_m), tl.float32)
    for step in range(first_step, last_step):
        words, scales = read_blocks(
            w, w_rows, step * (block_k // 32), block_k // 32, tl.constexpr(gemm.addressing)
        )
        columns, mask = tl.arange(0, block_k), x_mask[:, None]
        if gemm.k % block_k:
            mask &= columns < gemm.k - step * block_k
        values = tl.load(x_rows[:, None] + (step * block_k + columns), mask, other=0.0)
        if quantizer is not None:
            values = to_decode_order(seen_tile(values, quantizer), tl.constexpr(gemm.wgmma))
        total = add_product(total, decode_tile(words, scales, tl.constexpr(gemm.wgmma)), values.T)
        if gemm.wgmma:
            # Triton 3.6 would let this wgmma run on into the next step, whose decoding overwrites its operand
            # registers. Any use of the result makes it wait.
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)
    return total.T


@triton.jit
def add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """fp16 lacks the range of the weights' scales, so an fp16 operand goes in as two of bf16."""
    if left.dtype == tl.float16:
        leading, rest = _split_into_bf16(left)
        total = tl.dot(leading, right, tl.dot(rest, right, total))
    elif right.dtype == tl.float16:
        leading, rest = _split_into_bf16(right)
        total = tl.dot(left, leading, tl.dot(left, rest, total))
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def _split_into_bf16(values: tl.tensor) -> tl.tuple:
    leading = values.to(tl.float32).to(tl.bfloat16)
    return leading, (values.to(tl.float32) - leading.to(tl.float32)).to(tl.bfloat16)
